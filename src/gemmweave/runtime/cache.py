"""Compiled code on disk, shared between processes.

An entry starts with its own checksum, so a damaged one is simply built again. A cache that cannot be written costs
only time. When it outgrows its bound, the entries that were used longest ago go.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from gemmweave.errors import ArgumentError
from gemmweave.files import replacing

MEGABYTES = 512
SLACK = 0.01  # of the bound. Trimming looks at every entry, so it follows a first write, and then only so many bytes
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile(r"[0-9a-f]{40}\.bin")  # the folder may hold the user's files too

_untrimmed: dict[Path, int] = {}  # the bytes that this process has written to a folder since it trimmed that


def cache_folder() -> Path:
    if chosen := os.environ.get("GEMMWEAVE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gemmweave"


def cache_megabytes() -> int:
    chosen = os.environ.get("GEMMWEAVE_CACHE_MB", "").strip() or str(MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,12}", chosen):
        raise ArgumentError(f"GEMMWEAVE_CACHE_MB is {chosen!r}; use a whole number of megabytes, such as {MEGABYTES}")
    return int(chosen)


def cached(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` is everything that it depends on."""
    path = cache_folder() / f"{hashlib.sha256(repr(list(key)).encode()).hexdigest()[:40]}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            with suppress(OSError):
                os.utime(path)
            return stored[_CHECKSUM_BYTES:]
    room, content = cache_megabytes() << 20, build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(content).digest() + content)
        _untrimmed[path.parent] = _untrimmed.get(path.parent, room) + _CHECKSUM_BYTES + len(content)
        if _untrimmed[path.parent] > SLACK * room:
            _untrimmed[path.parent] = 0
            _trim(path.parent, room)
    return content


def _trim(folder: Path, room: int) -> None:
    entries = []
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):  # another process trims too
            found = os.stat(f"{folder}/{name}")
            entries.append((found.st_mtime_ns, found.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            (folder / name).unlink(missing_ok=True)
