"""The study file: a design, a truth, models and a grid, in TOML."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Discriminator, Field, Tag

from sdebf_jax.inference.estimators import methods
from sdebf_jax.model import allowances, diffusions, drifts, formula, priors
from sdebf_jax.model.allowances import SETTINGS
from sdebf_jax.model.design import INTERCEPT, CovariateSDE, Design, Truth, Uniform
from sdebf_jax.model.model import Model
from sdebf_jax.studies import grid
from sdebf_jax.studies.candidates import checked_models, point_model, refuse_paper_prior
from sdebf_jax.studies.sweep import sweep
from sdebf_jax.wording import find, fold, located, some

EXAMPLES = Path(__file__).with_name("examples")
MAX_BYTES = 2**26
# The parser's memory grows as the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(rb"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){32}""")
_TOO_DEEP = "Its lists, tables or keys are nested too deeply. A study needs only a few levels."


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """A study file's content, as the arguments of `sweep`."""

    design: Design
    truth: Truth
    models: tuple[Model, ...]
    n: tuple[int, ...]
    options: dict[str, Any]  # seed, replicates, and whatever else the file sets

    @property
    def seed(self) -> int:
        return self.options["seed"]

    def run(self, **options: Any) -> Any:
        """What `sweep` returns. `options` are its keywords, and override the file's."""
        if not self.models:
            raise ValueError("The study has no [[models]] to sweep.")
        arguments = {"n": self.n, **self.options, **options}
        return sweep(self.design, self.truth, self.models, **arguments)


def read_study(path: str | os.PathLike[str]) -> Study:
    """Read a study file, or the example of that name.

    Raises:
        ValueError: For a mistake, naming its key and the nearest valid name.

    >>> [model.name for model in read_study("theorem5").models]
    ['linear', 'constant']
    """
    file = Path(path).expanduser()
    if not file.exists() or file.is_dir():
        examples = sorted(example.stem for example in EXAMPLES.glob("*.toml"))
        if str(path) not in examples:
            raise ValueError(
                f"There is no study file {path}. The examples are {some(examples, 20)}."
            )
        file = EXAMPLES / f"{path}.toml"
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a study file.")
    source = file.read_bytes()
    with located(str(path)):
        if _LONG_KEY.search(source):
            raise ValueError(_TOO_DEEP)
        try:
            return _parse(source)
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None


def _parse(source: bytes) -> Study:
    try:
        tables = tomllib.loads(source.decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"This is not valid TOML: {error}.") from None
    axes: Any = next((tables.pop(key) for key in list(tables) if fold(key) == "grid"), {})
    if not isinstance(axes, dict):
        raise ValueError(f"grid: This should be a table, not {axes!r:.60}.")
    if not axes:
        return _study(tables, source)
    settings = grid.combinations(axes)
    try:
        base = _study(tables, source)
    except ValueError:  # the file may leave to the grid what it varies
        base = None
    cells = []
    for at in settings:
        with grid.naming(shown := grid.as_json(at)):
            study = _study(grid.with_settings(tables, at), source)
        base = base or study
        cells.append(grid.Cell(shown, study.design, study.truth))
    assert base is not None
    return dataclasses.replace(base, options=base.options | {"grid": cells})


def _study(tables: dict[str, Any], source: bytes) -> Study:
    try:
        return _File.model_validate(tables).study(source)
    except pydantic.ValidationError as error:
        raise ValueError("\n".join(map(_explain, error.errors()[:10]))) from None


def _explain(error: Any) -> str:
    parts = [f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"] if p not in _FORMS]
    wording = {
        "missing": "This key is required.",
        "value_error": error["msg"].removeprefix("Value error, "),
        "model_type": f"This should be a table, not {error['input']!r:.60}.",
    }
    problem = wording.get(error["type"], f"{error['msg']}, not {error['input']!r:.60}.")
    return ": ".join(filter(None, ["".join(parts).lstrip("."), problem]))


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {find(key, cls.model_fields, "key"): value for key, value in given.items()}
        if len(known) < len(given):
            raise ValueError("A key is given twice, in different cases.")
        return known

    def given(self, *but: str) -> dict[str, Any]:
        """The keys that the file sets, so that every default has one home."""
        return {key: getattr(self, key) for key in self.model_fields_set - set(but)}


class _Uniform(_Table):
    uniform: Annotated[list[float], Field(min_length=2, max_length=2)]


_FORMS = ("<number>", "<list>", "<table>")


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return "<table>"
    return "<list>" if isinstance(value, list) else "<number>"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value % 1 == 0 else value


_Constant = Annotated[
    Annotated[float, Tag("<number>")]
    | Annotated[list[float], Tag("<list>")]
    | Annotated[_Uniform, pydantic.AfterValidator(lambda u: Uniform(*u.uniform)), Tag("<table>")],
    Discriminator(_form),
]
_Count = Annotated[int, pydantic.BeforeValidator(_whole), Field(ge=1)]
_Names = Annotated[list[str], pydantic.BeforeValidator(_listed)]


class _Design(_Table):
    steps: _Count | None = None
    step: float | None = None
    horizon: _Constant | None = None
    x0: _Constant | None = None
    sigma: _Constant | None = None
    diffusion: str = "constant"
    times: list[Any] | None = None
    observe_every: _Count | None = None
    measurement_error: float | None = None

    def shape(self) -> Any:
        name = self.diffusion.strip().lower()
        if power := re.fullmatch(r"power: *(-?\d*\.?\d+)", name):
            return diffusions.power(float(power[1]))
        if re.search(r"\bx\b", name):
            return _function(self.diffusion, "x")
        return find(name, ["constant", "sqrt", "proportional", "power:EXPONENT"], "diffusion")


class _Covariate(_Table):
    drift: list[float] | None = None
    sigma: float | None = None
    z0: _Constant | None = None
    shared: bool | None = None
    standardise: bool | None = None
    correlation: dict[str, float] | None = None
    values: list[Any] | None = None
    transform: str | None = None

    def source(self) -> Any:
        process = self.given("values", "transform")
        if self.values is not None and process:
            raise ValueError(f"Give either values or {some(sorted(process))}, but not both.")
        return CovariateSDE(**process) if self.values is None else self.values


class _Point(_Table):
    beta: Annotated[list[float], pydantic.BeforeValidator(_listed)] = []
    xi: dict[str, float] = {}
    shifts: dict[str, float] = {}


class _Truth(_Point):
    drift: str
    random: dict[str, Annotated[float, Field(ge=0)]] = {}
    sigma_covariates: dict[str, float] = {}

    def truth(self, names: tuple[str, ...]) -> Truth:
        with located("truth.drift"):
            drift = drifts.get(self.drift)
            drift.function()  # a true drift cannot take its knots from data
        _known("truth.xi", self.xi, (INTERCEPT, *names))
        _known("truth.shifts", self.shifts, names)
        _known("truth.sigma_covariates", self.sigma_covariates, names)
        with located("truth.beta"):
            truth = Truth(drift, **self.given("drift", "random"))
        with located("truth.random"):
            truth = dataclasses.replace(truth, random=self.random)
            truth.spreads(names)
        return truth


def _effects(given: Any) -> allowances.RandomEffects:
    """In a table, "auto" stands for a standard deviation that is not known."""
    if isinstance(given, dict):
        given = {name: None if sd == allowances.AUTO else sd for name, sd in given.items()}
    elif not all(isinstance(name, str) for name in _listed(given)):
        raise ValueError(f"Give names, or a table of standard deviations, not {given!r:.60}.")
    return allowances.random_effects(given)


class _Model(_Table):
    at: _Point | None = None
    name: str | None = None
    drift: str = "linear"
    covariates: _Names = []
    shifts: _Names = []
    prior: str = "default"
    transforms: dict[str, str] = {}
    method: str | None = None
    draws: Annotated[list[_Count], pydantic.BeforeValidator(_listed)] = []
    random: Annotated[Any, pydantic.AfterValidator(_effects)] = None
    measurement_error: Annotated[Any, pydantic.AfterValidator(allowances.error_sd)] = None
    transition: str | None = None
    start: str | None = None
    sigma_covariates: _Names = []

    def models(self, key: str, names: tuple[str, ...]) -> Iterator[Model]:
        """One for each number of draws. `key` is this table's, and `names` are the covariates."""
        with located(f"{key}.transforms"):
            functions = [_function(text, "z") for text in self.transforms.values()]
        own = dict(zip(_known(f"{key}.transforms", self.transforms, names), functions, strict=True))
        with located(f"{key}.method"):
            method = self.method and find(self.method, methods.METHODS, "method")
        model = self.model(key, names)
        with located(key):
            model = dataclasses.replace(model, **{k: getattr(self, k) for k in SETTINGS})
        for draws in self.draws or (None,):
            name = f"{self.name}, {draws} draws" if self.name and self.draws[1:] else self.name
            yield dataclasses.replace(
                model,
                transforms=own,
                method=method,
                draws=draws,
                name=name or (model.name if self.at else ""),
            )

    def model(self, key: str, names: tuple[str, ...]) -> Model:
        with located(f"{key}.drift"):
            drift = drifts.get(self.drift)
        if self.at is not None:
            with located(f"{key}.at"):
                if others := self.given("at", "drift", "name", *SETTINGS):
                    raise ValueError(
                        f"It fixes every coefficient, so leave out {some(sorted(others))}."
                    )
                return point_model(Truth(drift, **self.at.given()), names, self.name)
        with located(f"{key}.prior"):
            refuse_paper_prior(prior := priors.get(self.prior))
        covariates = _known(f"{key}.covariates", self.covariates, names)
        shifts = _known(f"{key}.shifts", self.shifts, names)
        return Model(drift, covariates, shifts=shifts, prior=prior, name=self.name)


class _File(_Table):
    seed: Annotated[int, Field(ge=0)] = 0
    replicates: _Count | None = None
    n: Annotated[list[_Count], pydantic.BeforeValidator(_listed)] = []
    method: str = "auto"
    delta_paths: _Count | None = None
    step_check: bool | None = None
    bayes_factor: float | None = None
    probability: float | None = None
    design: _Design = _Design()
    covariates: dict[str, _Covariate] = {}
    truth: _Truth
    models: list[_Model] = []
    shrink: _Names = []
    grid: None = None  # `_parse` takes it out; it is named here for the sake of misspellings

    def study(self, source: bytes) -> Study:
        covariates, transforms = {}, {}
        for name, covariate in self.covariates.items():
            with located(f"covariates.{name}"):
                covariates[name] = covariate.source()
            if covariate.transform is not None:
                with located(f"covariates.{name}.transform"):
                    transforms[name] = _function(covariate.transform, "z")
        with located("design.diffusion"):
            shape = self.design.shape()
        with located("design"):
            given = self.design.given("diffusion")
            design = Design(**given, diffusion=shape, covariates=covariates, transforms=transforms)
        with located("method"):
            find(self.method, methods.METHODS, "method")
        truth = self.truth.truth(design.names)
        models = tuple(
            one for i, m in enumerate(self.models) for one in m.models(f"models[{i}]", design.names)
        )
        if models:
            with located("models"):
                checked_models(design, models)
        options = self.given("n", "design", "covariates", "truth", "models")
        options |= {"seed": self.seed, "source": source}
        return Study(design, truth, models, tuple(self.n), options)


def _function(text: str, variable: str) -> Callable[[Any], Any]:
    parsed = formula.parse(re.sub(rf"\b{variable}\b", "x", text))
    if parsed.size or parsed.timed:
        raise ValueError(
            f"This is a fixed function of {variable}, so it cannot have b0, b1, ... or t."
        )
    return parsed


def _known(key: str, given: Iterable[str], names: tuple[str, ...]) -> list[str]:
    """The covariates that the file gives under `key`, spelled as in `names`."""
    with located(key):
        return [find(name, names, "covariate") for name in given]
