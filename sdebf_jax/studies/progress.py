"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

Advance = Callable[[int], None]

_LOG_INTERVAL = 10.0  # seconds


@contextlib.contextmanager
def stage(name: str, total: int, unit: str, show: bool) -> Iterator[Advance]:
    """Give a function to call with each amount of work that is finished."""
    if not show or not total:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, done = Console(stderr=True), 0
    began = printed = time.monotonic()
    warm: tuple[float, int] | None = None  # the first piece of work includes its compilation

    def status() -> str:
        since, before = warm if warm and done > 2 * warm[1] and done < total else (began, 0)
        rate = (done - before) / max(time.monotonic() - since, 1e-9)
        left = datetime.timedelta(seconds=round((total - done) / rate)) if rate else "?"
        return f"{done / total:4.0%} of {total:,} {unit}, {rate:,.0f}/s, {left} left"

    live = console.is_terminal or console.is_jupyter
    columns = TextColumn(f"{name:<10}"), BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task(status(), total=total)
    with bar if live else contextlib.nullcontext():

        def advance(amount: int) -> None:
            nonlocal done, printed, warm
            done, now = done + amount, time.monotonic()
            warm = warm or (now, done)
            if live:
                bar.update(task, completed=done, description=status())
            elif done == total or now - printed > _LOG_INTERVAL:
                printed = now
                print(f"{name:<10} {status()}", file=sys.stderr, flush=True)

        yield advance
