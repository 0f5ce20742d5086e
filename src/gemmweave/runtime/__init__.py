"""Compiles kernels, reads arrays and launches."""
