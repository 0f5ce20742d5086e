"""Chains described by a JSON file, in the format of CUTLASS example 44."""

from gemmweave.frontend.config.chain import Chain
from gemmweave.frontend.config.schema import read_config

__all__ = ["Chain", "read_config"]
