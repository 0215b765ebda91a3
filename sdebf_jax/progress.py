"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

Advance = Callable[[float], None]

_LOG_INTERVAL = 10.0  # seconds


@contextlib.contextmanager
def stage(name: str, total: int, unit: str | None, show: bool) -> Iterator[Advance]:
    """Give a function to call with each amount of work that is finished.

    Work without a unit shows only its percentage, and leaves nothing behind if it is short.
    """
    if not show or not total:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    console, printed = Console(stderr=True), time.monotonic()
    live = console.is_terminal or console.is_jupyter
    speed = f" of {total:,} {unit}, {{task.fields[rate]:,.0f}}/s" if unit else ""
    status = f"{{task.percentage:3.0f}}%{speed},"
    label, line = f"{name:<10}", [BarColumn(20)] if live else []
    bar = Progress(
        label,
        *line,
        status,
        TimeRemainingColumn(),
        "left",
        console=console,
        redirect_stdout=False,
        transient=not unit,
    )
    bar.add_task(name, total=total, rate=0)
    (task,) = bar.tasks

    def advance(amount: float) -> None:
        nonlocal printed
        bar.advance(task.id, amount)
        bar.update(task.id, rate=task.speed or task.completed / (task.elapsed or 1))
        if not live and ((unit and task.finished) or time.monotonic() - printed > _LOG_INTERVAL):
            printed = time.monotonic()
            console.print(bar.get_renderable())

    with bar if live else contextlib.nullcontext():
        yield advance
