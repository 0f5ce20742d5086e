"""Long work says what it is doing, on a terminal."""

import io
import time

import pytest

import gemmweave as gw
from gemmweave import progress
from gemmweave.runtime.device import Target
from gemmweave.runtime.nvrtc import Binary


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal

    def wait_for(self, text, seconds=20):
        deadline = time.monotonic() + seconds
        while text not in self.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)


def screen_for(monkeypatch, is_terminal, patience=0):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", screen := Screen(is_terminal))
    return screen


def test_a_slow_compilation_shows_its_function_and_its_kernels(plans_only, monkeypatch):
    screen, line = screen_for(monkeypatch, is_terminal=True), "[bold]: compiling kernels 0/1"
    monkeypatch.setattr(Target, "compile", lambda self, kernel: screen.wait_for(line) or Binary(b""))

    def layer(x):
        return x @ x.T

    layer.__name__ = "[bold]"  # which stays text
    gw.fuse(layer).compile(gw.Spec((8, 8), "fp16"))
    assert line in screen.getvalue()


@pytest.mark.parametrize(
    ("is_terminal", "patience", "shown"), [(False, 0, "terminal"), (True, 60, "always"), (True, 0, "never")]
)
def test_logs_and_quick_or_quiet_work_get_nothing(monkeypatch, is_terminal, patience, shown):
    screen = screen_for(monkeypatch, is_terminal, patience)
    with progress.progress("outer", shown=shown), progress.progress("inner"):
        time.sleep(0.05)
    assert screen.getvalue() == ""


def test_a_log_gets_plain_lines_on_request_and_an_error_ends_the_task(monkeypatch):
    screen = screen_for(monkeypatch, is_terminal=False)
    for title in ("first", "second"):
        with pytest.raises(KeyboardInterrupt), progress.progress(title, total=3, shown="always"):
            screen.wait_for(title)
            raise KeyboardInterrupt
    assert [line.partition(",")[0] for line in screen.getvalue().splitlines()] == ["first 0/3", "second 0/3"]
