"""Progress reporting and cancellation for long jobs. Nothing is drawn outside `show_progress`."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: Progress | None = None
# Set in worker threads, which do not receive KeyboardInterrupt.
stop_request: ContextVar[threading.Event | None] = ContextVar("stop_request", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Draw the progress of long jobs on standard error while the block runs, if that is a terminal.

    Yields
    ------
    None
        It is a context manager, and removes the bars when the block ends.

    Examples
    --------
    >>> from fastabs import LGA, SyntheticClicks, show_progress
    >>> with show_progress():
    ...     model = LGA().fit(SyntheticClicks(2000, features=8, seed=0).log())
    """
    global _display
    if _display is not None or not sys.stderr.isatty():
        yield
        return
    from rich import progress as bars
    from rich.console import Console

    amount = bars.TextColumn("{task.fields[amount]}", markup=False)
    label = bars.TextColumn("{task.description}", markup=False)
    columns = label, bars.BarColumn(), amount, bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        _display = display
        try:
            yield
        finally:
            _display = None


@contextmanager
def track_task(label: str, total: float | None = None, unit: str = "") -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`, which any thread may call. Call it a few times a second.

    `advance` also raises in a worker whose job was cancelled. A task started inside a worker is not
    drawn, because the enclosing job has the bar.
    """
    display = _display if stop_request.get() is None else None
    if display is None:
        yield lambda amount: raise_if_cancelled()
        return
    bar = display.add_task(label, total=total, amount="")
    completed = 0.0

    def advance(amount: float) -> None:
        nonlocal completed
        raise_if_cancelled()
        completed += amount
        display.update(bar, completed=completed, amount=_format_amount(completed, total, unit))

    try:
        yield advance
    finally:
        display.remove_task(bar)


@contextmanager
def show_status(label: str) -> Iterator[None]:
    """Show `label` while the block runs, from any thread."""
    display = _display
    if display is None:
        yield
        return
    bar = display.add_task(label, total=None, amount="")
    try:
        yield
    finally:
        display.remove_task(bar)


def raise_if_cancelled() -> None:
    request = stop_request.get()
    if request is not None and request.is_set():
        raise CancelledError


def _format_amount(completed: float, total: float | None, unit: str) -> str:
    scale, unit = (1e6, "MB") if unit == "bytes" else (1, unit)
    return "/".join(f"{count / scale:,.0f}" for count in (completed, total) if count is not None) + f" {unit}"
