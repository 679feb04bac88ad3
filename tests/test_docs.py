import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pytest
from making import TINY, blobs, options, stained, write_tiff, wsilab

from wsilab import Cohort
from wsilab.cli import app
from wsilab.cohorts.demo import demo_cohort
from wsilab.cohorts.description import Description, Row
from wsilab.studies.arms import UNUSED
from wsilab.studies.founding import new_settings

DOCS = Path(__file__).parents[1] / "docs"
README = DOCS.parent / "README.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]


def rows_of(page):
    lines = re.findall(r"^\| `(\w+)` \|(.*)\|$", (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in lines}


def test_every_key_and_column_of_a_cohort_is_documented():
    assert {*Description.model_fields, *Row.model_fields} <= set(rows_of("slides.md"))


@pytest.mark.parametrize(("page", "kind"), [("studies.md", "study"), ("classifier.md", "classifier")])
def test_the_table_of_settings_shows_the_presets(page, kind):
    rows, cohort = rows_of(page), replace(Cohort.load(demo_cohort()), generated=False)
    in_words = {"distribution", "folds", "stride", "downsample", "total", "mpp", "positive", "background", "precision"}
    for column, preset in enumerate(["standard", "quick", "paper"], 1):
        settings = new_settings(cohort, kind, {"preset": preset}).model_dump(exclude={"preset", *UNUSED[kind]})
        assert set(settings) <= set(rows)
        for name, value in settings.items():
            shown = rows[name][column].replace(",", "")
            if not (name in in_words or name == "size") or re.fullmatch(r"[\d.]+|float32", shown):
                assert shown == (str(value).lower() or "none") or float(shown) == value, (preset, name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = (re.sub(r"\[.*?\]", "", line) for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("wsilab ")]


def test_the_reference_is_current():
    written = runpy.run_path(DOCS / "write_reference.py")["reference"]()
    assert (DOCS / "reference.md").read_text(encoding="utf-8").split() == written.split(), "Run `make export`."


def test_every_command_in_the_manual_parses():
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 20
    for name, *words in found:
        app.commands[name].parse_args(click.Context(app.commands[name]), words)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (page, anchor)


@pytest.mark.parametrize("page", [README, DOCS / "studies.md"], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/demo").symlink_to(demo_cohort().parent)
    [code], names = blocks(page, "python"), {}
    exec(code, names)
    assert names["pixels"].shape == (64, 128, 3)
    assert page == README or names["classes"].shape == (64, 128)
    assert set(names["index"]["category"]) == {"other", "cancer", "normal", "mixed"}


@pytest.mark.parametrize(
    ("page", "folder", "made"),
    [
        (README, "slides", "maps/new.geojson"),
        pytest.param(DOCS / "camelyon16.md", "CAMELYON16", "study/figures/clinical.csv", marks=pytest.mark.slow),
    ],
    ids=["README", "CAMELYON16"],
)
def test_the_commands_run_as_written_but_for_a_tiny_network(page, folder, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in ("images", "masks"):
        Path(folder, part).mkdir(parents=True)
    for number, name in enumerate(["tumor_001", "tumor_002", "tumor_003", "tumor_004", "test_001", "test_002"]):
        write_tiff(f"{folder}/images/{name}.tif", stained(mask := blobs(400, 400, number, side=130), number), mpp=2)
        write_tiff(f"{folder}/masks/{name}_mask.tif", mask)
    write_tiff("new.svs", stained(np.eye(200, dtype=int)), mpp=2)
    for words in commands(page):
        tiny = [*options(TINY), "--distribution", "natural", "--seeds", 1] * (words[0] == "study")
        done = wsilab(*words, *tiny)
        assert done.status == 0, done.err
    assert ("FROC" if page != README else "FeatureCollection") in Path(made).read_text(encoding="utf-8")
