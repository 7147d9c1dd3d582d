"""Terminal output: results go to standard output, progress and messages to standard error."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

# No markup, so that file and class names are printed as they are.
output = Console(markup=False, highlight=False, emoji=False)
_status = Console(stderr=True, markup=False, highlight=False, emoji=False)


def log_info(text: str) -> None:
    _status.print(text, soft_wrap=True)


def print_result(text: str) -> None:
    output.print(text, soft_wrap=True)


@contextmanager
def disable_output() -> Iterator[None]:
    """Drop results, messages and progress for the duration of the context."""
    previous = output.quiet, _status.quiet
    output.quiet = _status.quiet = True
    try:
        yield
    finally:
        output.quiet, _status.quiet = previous


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Redirect file descriptor 2: TensorFlow's import and converters ignore its log level."""
    saved_descriptor = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)


@contextmanager
def track_progress(
    title: str, total: int, done: int = 0, *, log_duration: bool = True
) -> Iterator[Callable[..., None]]:
    """Show a progress bar in a terminal.

    Args:
        title: Labels the bar and the line.
        total: The number of work items.
        done: The number of items that an earlier process completed.
        log_duration: Log one line when the work ends.

    Yields:
        `advance(count, detail="")`.
    """
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("{task.fields[detail]}", markup=False),
    )
    start_time = time.monotonic()
    with progress.Progress(
        *columns,
        console=_status,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not _status.is_interactive,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, detail="")
        yield lambda count, detail="": bar.update(task, advance=count, detail=detail)
    if log_duration:
        log_info(f"{title}: {total} done in {time.monotonic() - start_time:.0f} s")
