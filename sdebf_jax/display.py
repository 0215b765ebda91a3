"""The hook by which results reach `report`, and the package's only upward reference.

A result is plain data. It asks `report.views` to draw it, and that module loads on the first ask.
"""

import importlib
from types import ModuleType


def views() -> ModuleType:
    """`report.views`, whose `text`, `html`, `plot` and `write_page` each take a result."""
    return importlib.import_module("sdebf_jax.report.views")


class Displayed:
    """A result that prints itself, and shows as tables in a notebook.

    `report.views.SECTIONS` needs an entry under the class's name, and a dataclass `repr=False`.
    """

    def __repr__(self) -> str:
        return views().text(self)

    def _repr_html_(self) -> str:
        return views().html(self)
