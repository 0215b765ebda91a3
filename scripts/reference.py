"""Write docs/reference.md from the docstrings: `python -m scripts.reference` in the root folder.

Signatures are read from the source, so the page does not depend on the versions installed.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sdebf_jax as sb
from sdebf_jax.display import Displayed
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.prepared import Comparable
from sdebf_jax.inference.probabilities import Ranked
from sdebf_jax.studies.result import Trajectories

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
INTRODUCTION = """# API reference

Every public name of `import sdebf_jax as sb`, with its arguments. [The overview](api.md) groups
them by purpose. `python -m scripts.reference` writes this page from the docstrings."""
HELD_BY_RESULTS = [FittedDiffusion, Comparable, Ranked, Trajectories]
WIDTH = 96
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^(\*{0,2}\w+(?:, \w+)*): (.*(?:\n .*)*)", re.MULTILINE)


def page() -> str:
    """The whole page."""
    public = {name: getattr(sb, name) for name in sorted(sb.__all__, key=str.lower)}
    modules = {name: value for name, value in public.items() if inspect.ismodule(value)}
    results = [*Displayed.__subclasses__(), *HELD_BY_RESULTS]
    records = {record for one in results if one is not Comparable for record in _records(one)}
    others = {*results, *records} - set(public.values())
    chapters = {
        "Functions": ("", {n: v for n, v in public.items() if inspect.isroutine(v)}),
        "Classes": ("", {n: v for n, v in public.items() if inspect.isclass(v)}),
        "Other results": ("", {v.__name__: v for v in sorted(others, key=lambda v: v.__name__)}),
    }
    for name, module in modules.items():
        members = {f"{name}.{member}": getattr(module, member) for member in module.__all__}
        chapters[name] = (_prose(module.__doc__), members)
    contents, body = [], []
    for title, (summary, members) in chapters.items():
        links = (f"[`{name}`](#{_anchor(name, value)})" for name, value in members.items())
        contents.append(f"- **{title}:** {', '.join(links)}")
        body += [f"## {title}", summary]
        body += [text for name, value in members.items() for text in _entry(name, value)]
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *body])) + "\n"


def _records(result: type) -> Iterator[type]:
    """The named tuples that a result's fields and methods give."""
    for item in _definition(result).body:
        given = getattr(item, "annotation", None) or getattr(item, "returns", None)
        if re.match(r"(def )?_", ast.unparse(item)):
            continue
        for name in re.findall(r"\w+", _unquoted(given)):
            if hasattr(value := getattr(inspect.getmodule(result), name, None), "_fields"):
                yield value


def _anchor(name: str, value: Any) -> str:
    return re.sub(r"[`.]", "", _heading(name, value)).replace(" ", "-").lower()


def _heading(name: str, value: Any) -> str:
    """Links ignore case, so `fit` and `Fit` need more than their names."""
    return f"class `{name}`" if inspect.isclass(value) else f"`{name}`"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {_heading(name, value)}"
    if not inspect.isclass(value):
        yield _signature(name, node := _definition(value))
        yield _prose(ast.get_docstring(node))
        return
    classes = [one for one in value.__mro__[::-1] if one.__module__.startswith(sb.__name__)]
    statements = [item for one in classes for item in _definition(one).body]
    methods = {item.name: item for item in statements if isinstance(item, ast.FunctionDef)}
    if "__init__" in methods:
        yield _signature(name, methods["__init__"])
    elif ".model." in value.__module__ or "." in name:  # built by users, not returned to them
        fields = [_field(item) for item in statements if isinstance(item, ast.AnnAssign)]
        yield _call(name, fields) if dataclasses.is_dataclass(value) else ""
    yield _prose(ast.get_docstring(_definition(value)), without="Attributes")
    if attributes := [*_attributes(classes)]:
        yield "Attributes:\n\n" + "\n".join(attributes)
    for method, node in methods.items():
        if not (method.startswith("_") or _is_property(node)) or method == "__call__":
            yield f"#### `{name}.{method}`"
            yield _signature(method, node)
            yield _prose(ast.get_docstring(node))


def _attributes(classes: list[type]) -> Iterator[str]:
    """Fields, described by the class's docstring or by their own comments, and properties."""
    for one in classes:
        definition, lines = _definition(one), inspect.getsource(one).splitlines()
        listed = dict(SECTION.findall(ast.get_docstring(definition) or "")).get("Attributes", "")
        described = dict(ENTRY.findall(textwrap.dedent(listed)))
        for item in definition.body:
            if isinstance(item, ast.AnnAssign):
                name, label = ast.unparse(item.target), _field(item)
                text = described.get(name) or lines[item.lineno - 1].partition("  # ")[2]
            elif isinstance(item, ast.FunctionDef) and _is_property(item):
                name, text = item.name, ast.get_docstring(item) or ""
                label = f"{name}: {_unquoted(item.returns)}"
            else:
                continue
            if not name.startswith("_"):
                yield _bullet(label, text)


def _field(item: ast.AnnAssign) -> str:
    label, default = f"{ast.unparse(item.target)}: {_unquoted(item.annotation)}", item.value
    if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
        options = {option.arg: option.value for option in default.keywords}
        factory = options.get("default_factory")
        default = ast.Call(factory, [], []) if factory else options.get("default")
    return f"{label} = {ast.unparse(default)}" if default else label


def _signature(name: str, node: ast.FunctionDef) -> str:
    given = node.args

    def shown(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        text = f"{stars}{argument.arg}: {_unquoted(argument.annotation)}"
        return text if default is None else f"{text} = {ast.unparse(default)}"

    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    pairs = zip(positional, defaults, strict=True)
    parts = [shown(one, default) for one, default in pairs if one.arg not in ("self", "cls")]
    if given.posonlyargs:
        parts.insert(len(parts) - len(given.args), "/")
    if given.vararg or given.kwonlyargs:
        parts.append(shown(given.vararg, stars="*") if given.vararg else "*")
    parts += map(shown, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        parts.append(shown(given.kwarg, stars="**"))
    return _call(name, parts, "" if node.name == "__init__" else f" -> {_unquoted(node.returns)}")


def _call(name: str, parts: list[str], returns: str = "") -> str:
    if len(text := f"{name}({', '.join(parts)}){returns}") > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){returns}"])
    return f"```text\n{text}\n```"


def _prose(docstring: str | None, without: str = "") -> str:
    """A docstring as Markdown: its sections become lists, and its doctests blocks of code."""

    def section(match: re.Match[str]) -> str:
        title, text = match[1], textwrap.dedent(match[2])
        if title == without:
            return ""
        if title == "Returns" or not (entries := ENTRY.findall(text)):
            return f"{title}: {' '.join(text.split())}\n"
        bullets = "\n".join(_bullet(*entry) for entry in entries)
        return f"{'Arguments' if title == 'Args' else title}:\n\n{bullets}\n"

    text, prompt, example = (docstring or "").partition(">>>")
    text = SECTION.sub(section, text)
    if prompt:
        text += f"```pycon\n{prompt}{example}\n```"
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _bullet(label: str, text: str) -> str:
    return f"- `{label}`: {' '.join(text.split())}".removesuffix(": ")


def _definition(value: Any) -> Any:
    return ast.parse(inspect.getsource(value)).body[0]


def _is_property(node: ast.FunctionDef) -> bool:
    return any(ast.unparse(one).endswith("property") for one in node.decorator_list)


def _unquoted(annotation: ast.expr | None) -> str:
    return ast.unparse(annotation).strip("'") if annotation else "Any"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
