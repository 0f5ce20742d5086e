"""Every error that gemmweave raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """The base of all of gemmweave's errors."""


class ArgumentError(Error):
    """An argument or option has the wrong type, shape, device or value."""


class ConfigError(Error):
    """A config, a tuning file or a stored program cannot be read, or is not valid."""


class ProgramError(Error):
    """A fused function steps outside the language."""


class UnsupportedError(Error):
    """A valid program that no kernel covers, on this architecture or with these options."""


class CompileError(Error):
    """A compiler is missing, or it refused a kernel."""


class DeviceError(Error):
    """A device is missing, or it reported a fault."""


def suggest(found: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, and all of them."""
    known = list(known)
    by_case = {word.lower(): word for word in known}
    nearest = get_close_matches(str(found).lower()[:100], by_case, n=1)
    guess = f"did you mean {by_case[nearest[0]]!r}? Use" if nearest else "use"
    return f"{guess} one of {', '.join(known)}"
