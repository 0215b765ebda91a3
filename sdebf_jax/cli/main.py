"""The entry point. Nothing heavy is imported until a command runs, so `--help` is quick."""

import gc
import io
import sys
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from sdebf_jax.cli import cache, fit, select, stopping, studies
from sdebf_jax.wording import printable


class _BareSwitches:
    """Typer's help would put `<bool>` after each switch, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Group(_BareSwitches, TyperGroup): ...


class _Command(_BareSwitches, TyperCommand): ...


app = typer.Typer(
    cls=_Group,
    help="Bayes factors for panels of stochastic differential equations.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (select.select, fit.fit, studies.paper, studies.sweep, studies.simulate):
    app.command(cls=_Command)(command)


@app.callback()
def before_any_command() -> None:
    cache.enable()
    gc.set_threshold(100_000)  # importing and tracing make many objects and little garbage


def main() -> None:
    """Run the command line. Bad input exits with status 2 and a message, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error always does
    try:
        with stopping.promptly():
            app()
    except (ValueError, OSError) as error:
        lines = str(error).splitlines()
        print("error:", "\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(2)
