"""A small chain to tune, and what its tuning leaves."""

import json

import gemmweave as gw
from tests.support.programs import chain_specs, relu_chain

WIDTHS = [32, 64, 16]


def compiled_chain(m=100, program=relu_chain, **options):
    return gw.fuse(program, **{"device": "emulator"} | options).compile(*chain_specs(m, WIDTHS))


def entries(path):
    return json.loads(path.read_text())["entries"]


def is_tuned(compiled):
    return "The plan was tuned" in compiled.explain()
