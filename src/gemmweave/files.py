"""Writing a file so that nobody sees half of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the file's place by one rename. After an error the old file is still whole."""
    real = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=real.parent, prefix=".partial-") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            yield file
        if real.is_file():
            draft.chmod(real.stat().st_mode)
        draft.replace(real)
