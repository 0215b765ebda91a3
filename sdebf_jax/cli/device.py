"""The flag `--device`."""

import contextlib
import os
import sys
from typing import Annotated, Any

import typer

_HELP = "cpu, gpu, or auto (the default): a GPU for large jobs only."


def running_on(name: str) -> contextlib.AbstractContextManager[Any]:
    """`runtime.device` for a command. It starts the devices, so join other processes first."""
    if name == "auto":
        return contextlib.nullcontext()
    if name == "cpu" and "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"  # so that no GPU is even started
    from sdebf_jax.runtime import device

    return device(name)


def _enter(context: typer.Context, name: str) -> str:
    context.with_resource(running_on(name))
    return name


DeviceName = Annotated[str, typer.Option(help=_HELP, metavar="D")]  # for `running_on`
Device = Annotated[str, typer.Option(help=_HELP, metavar="D", callback=_enter)]  # applies itself
