import re
from pathlib import Path

import pytest

from wsilab.slides.demo import demo_cohort
from wsilab.slides.description import Description
from wsilab.slides.table import Row
from wsilab.studies.settings import ClassifierSettings, Settings, resolve_settings

DOCS = Path(__file__).parents[1] / "docs"


def rows_of(page):
    lines = re.findall(r"^\| `(\w+)` \|(.*)\|$", (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in lines}


def test_every_key_and_column_of_a_cohort_is_documented():
    assert {*Description.model_fields, *Row.model_fields} <= set(rows_of("slides.md"))


@pytest.mark.parametrize(("page", "kind"), [("studies.md", Settings), ("classifier.md", ClassifierSettings)])
def test_the_table_of_settings_shows_the_presets(page, kind):
    rows = rows_of(page)
    assert set(kind.model_fields) - set(rows) == {"preset"}
    for column, preset in enumerate(["standard", "quick", "paper"], 1):
        for name, value in (
            resolve_settings({"preset": preset}, kind).model_dump(exclude={"preset"}, exclude_none=True).items()
        ):
            shown = rows[name][column].replace(",", "")
            assert shown == str(value).lower() or float(shown) == value, (preset, name)


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo_cohort(Path("data/demo"))
    names = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / "studies.md").read_text(encoding="utf-8"), re.DOTALL)[1], names)
    assert names["pixels"].shape == (*names["classes"].shape, 3) == (64, 128, 3)
