"""Checks and times gemmweave beside its peers. Run `python -m benchmarks --help` on a machine with a GPU."""

import os

os.environ["GEMMWEAVE_TUNING"] = os.devnull  # the figures are those of untuned plans
