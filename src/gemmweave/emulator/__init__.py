"""Runs the real kernels on the CPU. Only include/ptx/ and the driver's calls are replaced."""

from gemmweave.emulator.compiler import find_compiler
from gemmweave.emulator.device import Emulator, emulator

__all__ = ["Emulator", "emulator", "find_compiler"]
