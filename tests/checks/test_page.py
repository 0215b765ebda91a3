"""The report, the plots and the notebook view, with names that try to become markup."""

import html.parser
import io
import json
import os
import shutil
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from checks.paths import euler, panel

import sdebf_jax as sb
from sdebf_jax.analysis import follow_ups
from sdebf_jax.cli.main import main
from sdebf_jax.display import Displayed
from sdebf_jax.report import page, plots, views

NAMES = ["<script>document.title='run'</script>", "_$\\oops{$ 雨 {{7*7}}"]
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
SECTIONS = "verdict summary ranking inclusion drift accumulation paths checks stability "
SECTIONS += "sensitivity command"


class Parsed(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attrs for tag, attrs in self.tags if tag == name]


@pytest.fixture(scope="module")
def ranking():
    data = euler(0, 12, 200, effect=2)
    data["state"][3, 100:] += 2  # so that a finding names an individual
    data["covariates"] = dict(zip(NAMES, data["covariates"].values(), strict=True))
    ids = [f'"><img src=x onerror=alert({i})> $^$' for i in range(12)]
    return sb.select(sb.Panel.from_arrays(**data, id=ids), NAMES, plain=True)


@pytest.fixture(scope="module")
def report(ranking, tmp_path_factory):
    return ranking.report(tmp_path_factory.mktemp("report") / "report.html")


def command(monkeypatch, *arguments, name="select"):
    monkeypatch.setattr(sys, "argv", ["sdebf", name, *map(str, arguments), "--plain"])
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code


def test_the_page_is_whole_self_contained_and_escaped(report):
    parsed = Parsed(report.read_text(encoding="utf-8"))
    assert [section["id"] for section in parsed.all("section")] == SECTIONS.split()
    assert [image["src"][:19] for image in parsed.all("img")] == ["data:image/svg+xml;"] * 10
    assert not parsed.all("script") and not parsed.all("link")
    assert all(name in parsed.text for name in NAMES) and "onerror=alert(3)" in parsed.text
    assert "Not available" not in parsed.text


def test_the_pages_code_reproduces_the_ranking(ranking):
    scope = {"panel": ranking.prepared.increments.panel}
    exec(page.recipe(ranking), scope)
    assert scope["ranking"].inclusion == ranking.inclusion


@pytest.mark.skipif(BROWSER is None, reason="no Chromium is installed")
def test_a_browser_shows_every_plot(report, tmp_path):
    # A frame round the page can read what the browser made of it.
    probe = """<iframe src="report.html" width="1200" height="800" onload="
        const page = this.contentDocument;
        document.body.textContent = JSON.stringify({
          title: page.title, widths: [...page.images].map(image => image.naturalWidth),
          verdict: page.querySelector('#verdict').innerText,
          overflow: page.documentElement.scrollWidth > 1200})"></iframe>"""
    shutil.copy(report, tmp_path / "report.html")
    (tmp_path / "probe.html").write_text(probe)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'user'}"]
    shown = subprocess.run(
        [BROWSER, *arguments, (tmp_path / "probe.html").as_uri()], capture_output=True, timeout=120
    )
    found = json.loads(Parsed(shown.stdout.decode()).text)
    assert found["title"] == "What drives x" and found["verdict"].startswith("Verdict:")
    assert len(found["widths"]) == 10 and min(found["widths"]) > 300 and not found["overflow"]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_plots_are_figures_and_leave_matplotlib_alone(ranking):
    before = dict.copy(matplotlib.rcParams)
    assert len(ranking.plot().axes) == 4 and ranking.plot()._repr_png_().startswith(b"\x89PNG")
    bars = ranking.plot("inclusion").axes[0].patches
    assert [bar.get_width() for bar in bars] == sorted(ranking.term_inclusion.values())[::-1]
    assert dict.copy(matplotlib.rcParams) == before
    with pytest.raises(ValueError, match=", ".join(plots.PLOTS)):
        ranking.plot("nothing")


def test_every_result_prints_and_shows_in_a_notebook(ranking):
    panel, model = ranking.prepared.increments.panel, sb.Model("linear", NAMES, plain=True)
    posterior = ranking.follow_ups.posterior
    results = [ranking, ranking.diagnosis, sb.fit(ranking.prepared, model), posterior]
    results += [ranking.follow_ups.stability, ranking.follow_ups.sensitivity]
    results += [posterior.drift_curve(), sb.compare_diffusions(panel, model, ["constant", "sqrt"])]
    for result in results:
        parsed = Parsed(result._repr_html_())
        assert parsed.all("table") and not parsed.all("script") and not parsed.all("img")
        assert set(repr(result).split()[-3:]) <= set(parsed.text.split())
        for notice in getattr(result, "warnings", ()):
            assert notice.message[:30] in parsed.text


def test_every_displayed_class_has_its_sections():
    for name in sb.__all__:
        getattr(sb, name)
    classes = Displayed.__subclasses__()
    assert {kind.__name__ for kind in classes} == set(views.SECTIONS)
    assert all(kind.__repr__ is Displayed.__repr__ for kind in classes)


@pytest.mark.slow
def test_a_large_space_shows_the_sensitivity_of_its_likeliest_terms(ranking, monkeypatch):
    monkeypatch.setattr(follow_ups, "MOST_TERMS", 1)
    monkeypatch.setattr(follow_ups, "LIKELIEST", 1)
    found = follow_ups.FollowUps(ranking).sensitivity
    assert list(found.inclusion) == NAMES[:1] and found.warnings[0].code == "reduced"


def test_a_failed_report_leaves_the_earlier_one(ranking, tmp_path, monkeypatch):
    (path := tmp_path / "report.html").write_text("earlier")
    monkeypatch.setattr(page, "render", lambda *_: "new")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="Cannot write"):
        ranking.report(path, force=True)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("data.html", "replace the input"), ("other.csv", "end in .html"), ("no/r.html", "no folder")],
)
def test_a_bad_destination_is_refused_before_reading(name, cause, tmp_path, monkeypatch, capsys):
    (data := tmp_path / "data.html").write_text("not a table")
    assert command(monkeypatch, data, "--report", tmp_path / name) == 2
    assert cause in capsys.readouterr().err and data.read_text() == "not a table"


def test_a_report_replaces_only_an_unchanged_report(ranking, report, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "render", lambda *_: "new")
    path, ours = tmp_path / "r.html", report.read_bytes()
    of_version_0_1_0 = b'<p class="aside">sdebf_jax 0.1.0</p>\n</section>\n</body>\n</html>'
    for content in (ours, of_version_0_1_0):
        path.write_bytes(content)
        assert ranking.report(path).read_text().startswith("new")
    unsealed = ours[: ours.index(b"</html>") + 7]
    for content in (b"<p>mine", b"", ours.replace(b"<h1>", b"<h1>My "), ours + b"note", unsealed):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="force=True"):
            ranking.report(path)
        assert path.read_bytes() == content
        assert ranking.report(path, force=True).read_text().startswith("new")


@pytest.mark.parametrize("name", ["select", "fit"])
def test_a_command_needs_force_to_replace_another_page(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(page, "render", lambda *_: "new")
    (path := tmp_path / "index.html").write_text("mine")
    data = tmp_path / "data.csv"
    assert command(monkeypatch, data, "--report", path, name=name) == 2
    assert "--force" in capsys.readouterr().err and path.read_text() == "mine"
    panel(0, 12, 200, effect=2).to_frame().to_csv(data, index=False)
    assert command(monkeypatch, data, "--report", path, "--force", name=name) == 0
    assert path.read_text().startswith("new")


def test_the_command_prints_any_name_in_any_encoding(tmp_path, monkeypatch):
    frame = panel(0, 12, 200, effect=2).to_frame().rename(columns={"a": "Δp"})
    frame.to_csv(data := tmp_path / "data.csv", index=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert command(monkeypatch, data, "--covariates", "Δp,b") == 0
    assert rb"\u0394p" in printed.getvalue()


def test_the_command_gives_extras_and_a_report(tmp_path, monkeypatch, capsys):
    panel(0, 12, 200, effect=2).to_frame().to_csv(data := tmp_path / "my data.csv", index=False)
    extras = ["--stability", "--sensitivity", "--posterior", "--report", tmp_path / "r.html"]
    assert command(monkeypatch, data, "--covariates", "a,b", "--json", *extras) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["verdict"]["level"] == "ok" and document["stability"]["replicates"] == 200
    assert min(document["sensitivity"]["inclusion"]["a"]) > 0.99
    assert document["posterior"]["quantities"][0]["median"] == pytest.approx(2, abs=0.8)
    assert (
        f"sdebf select '{data}' --covariates a,b" in Parsed((tmp_path / "r.html").read_text()).text
    )


def wide():
    data = euler(0, 30, 100)
    extra = np.random.default_rng(1).normal(size=(18, 30, 101))
    data["covariates"] |= {f"z{j}": values for j, values in enumerate(extra)}
    return sb.Panel.from_arrays(**data), {"covariates": list(data["covariates"])}


def positive(**options):
    return panel(0, 10, 100, level=6.0), {"covariates": ["a"], **options}


CASES = {
    "one path": lambda: (panel(0, 1, 500), {}),
    "two points": lambda: (sb.Panel.from_arrays([0, 1], [0, 1], sigma=1), {"drifts": "constant"}),
    "a million": lambda: (panel(0, 10**6, 2), {"covariates": ["a", "b"]}),
    "twenty covariates": wide,
    "several drifts": lambda: positive(drifts=["zero", "logistic", "poly:3"], shifts=["b"]),
    "no drift": lambda: positive(drifts="zero"),
    "non-linear": lambda: positive(drifts="tanh(b0 + b1*x)", diffusion="power"),
    "uniform prior": lambda: positive(prior="uniform:-10,10", diffusion="individual"),
    "the paper's prior": lambda: positive(prior="paper:0.8", diffusion=lambda x: 1 + 0 * x),
    "auto": lambda: positive(diffusion="auto", always=["b"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_page_suits_any_analysis(case, tmp_path):
    data, options = CASES[case]()
    parsed = Parsed(
        sb.select(data, **options, plain=True).report(tmp_path / "r.html").read_text("utf-8")
    )
    assert set(SECTIONS.split()) <= {section["id"] for section in parsed.all("section")}
    assert "Not available" not in parsed.text and len(parsed.all("img")) >= 6
