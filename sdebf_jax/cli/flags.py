"""How a flag is declared, and the single flags that several commands take."""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer


def flag(help: str, *forms: str, panel: str | None = None, callback: Any = None) -> Any:
    """An option. `forms` are the placeholder of its value, such as "N", and any names of its own.

    A switch has no placeholder. It needs its name, or Typer would add a `--no-` form.
    """
    names = [form for form in forms if form.startswith("-")]
    metavar = next((form for form in forms if form not in names), "")
    return typer.Option(
        *names,
        help=help,
        metavar=metavar,
        show_default=False,
        rich_help_panel=panel,
        callback=callback,
    )


def names_in(text: str | None) -> list[str]:
    """The names in a comma-separated flag."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def with_flag_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Replace each parameter of a command that is a dataclass by one flag for each of its fields.

    Put it below `@app.command()`.
    """
    groups: dict[str, Any] = {}
    parameters = []
    for own in inspect.signature(command, eval_str=True).parameters.values():
        if dataclasses.is_dataclass(own.annotation):
            groups[own.name] = own.annotation
            parameters += [
                inspect.Parameter(f.name, own.KEYWORD_ONLY, default=f.default, annotation=f.type)
                for f in dataclasses.fields(own.annotation)
            ]
        else:
            parameters.append(own.replace(kind=own.KEYWORD_ONLY))

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> Any:
        filled = {
            name: group(**{f.name: arguments.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        return command(**filled, **arguments)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def running_on(name: str) -> contextlib.AbstractContextManager[Any]:
    """`runtime.device` for a command. It starts the devices, so join other processes first."""
    if name == "auto":
        return contextlib.nullcontext()
    if name == "cpu" and "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"  # so that no GPU is even started
    from sdebf_jax.runtime import device

    return device(name)


def _enter_device(context: typer.Context, name: str) -> str:
    context.with_resource(running_on(name))
    return name


DEVICES = "cpu, gpu, or auto (the default): a GPU for large jobs only."
Device = Annotated[str, flag(DEVICES, "D", callback=_enter_device)]  # it applies itself
Force = Annotated[bool, flag("Replace a file that is read-only, edited or not ours.", "--force")]
JsonFlag = Annotated[bool, flag("Print one JSON document.", "--json")]
Seed = Annotated[int, flag("Fixes all random draws. Default: 0.", "N")]
