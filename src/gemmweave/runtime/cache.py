"""Compiled code on disk, shared between processes.

An entry is written under a temporary name and published by one rename, so nobody sees half of one. It starts
with its own checksum, so a damaged one is simply built again. A cache that cannot be written costs only time.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("GEMMWEAVE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gemmweave"


def cached(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` is everything that it depends on."""
    path = cache_folder() / f"{hashlib.sha256(repr(list(key)).encode()).hexdigest()[:40]}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    content = build()
    with suppress(OSError):
        _publish(path, hashlib.sha256(content).digest() + content)
    return content


def _publish(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
