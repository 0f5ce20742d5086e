"""One line on the terminal that says what long work is under way, such as `mlp: compiling kernels 3/11, 6 s`."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

PATIENCE = 2.0  # seconds, within which work shows nothing
LOG_PERIOD = 10.0  # seconds between lines that cannot be overwritten


@dataclass(eq=False)
class Task:
    title: str
    total: int = 0
    done: int = 0

    def __str__(self) -> str:
        return f"{self.title} {self.done}/{self.total}" if self.total else self.title


_tasks: list[Task] = []  # the outermost first
_line = threading.Lock()  # held by the outermost task, which shows the others too


@contextmanager
def progress(title: str, total: int = 0, shown: Literal["never", "terminal", "always"] = "terminal") -> Iterator[Task]:
    """Work in this context is a task. By default a pipe or a log gets nothing, since that may be a server's."""
    task, finished, reporter = Task(title, total), threading.Event(), None
    is_terminal = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
    is_outermost = _line.acquire(blocking=False)
    try:
        _tasks.append(task)
        if is_outermost and (shown == "always" or (shown == "terminal" and is_terminal)):
            reporter = threading.Thread(target=_report, args=(finished, is_terminal), daemon=True)
            reporter.start()
        yield task
    finally:
        finished.set()
        _tasks.remove(task)
        if is_outermost:
            _line.release()
        if reporter:
            reporter.join()


def _report(finished: threading.Event, is_terminal: bool) -> None:
    start = time.monotonic()

    def text() -> str:
        return f"{': '.join(dict.fromkeys(map(str, list(_tasks))))}, {time.monotonic() - start:.0f} s"

    if finished.wait(PATIENCE):
        return
    if not is_terminal:
        while not finished.is_set():
            print(text(), file=sys.stderr, flush=True)
            finished.wait(LOG_PERIOD)
        return

    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        while not finished.is_set():
            live.update(Text(text(), no_wrap=True, overflow="ellipsis"), refresh=True)
            finished.wait(0.2)
