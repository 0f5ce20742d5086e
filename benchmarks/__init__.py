"""Checks and times gemmweave beside its peers. Run `python -m benchmarks --help` on a machine with a GPU."""
