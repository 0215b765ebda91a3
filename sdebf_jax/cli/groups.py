"""Groups of flags that several commands take."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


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
