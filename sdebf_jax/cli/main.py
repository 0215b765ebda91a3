"""The entry point. Nothing heavy is imported until a command runs, so `--help` is quick."""

import gc
import sys

import typer

from sdebf_jax.cli import cache, fit, paper, select, studies
from sdebf_jax.wording import printable

app = typer.Typer(
    help="Bayes factors for panels of stochastic differential equations.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    select.select,
    fit.fit,
    paper.paper,
    studies.sweep,
    studies.simulate,
):
    app.command()(command)


@app.callback()
def before_any_command() -> None:
    cache.enable()
    gc.set_threshold(100_000)  # importing and tracing make many objects and little garbage


def main() -> None:
    """Run the command line. Bad input exits with status 2 and a message, with no traceback."""
    try:
        app()
    except (ValueError, OSError) as error:
        lines = str(error).splitlines()
        print("error:", "\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(2)
