import re
from pathlib import Path

from wsilab.slides.demo import demo_cohort
from wsilab.slides.description import Description
from wsilab.slides.table import Row
from wsilab.studies.settings import Settings, study_settings

DOCS = Path(__file__).parents[1] / "docs"


def rows_of(page):
    lines = re.findall(r"^\| `(\w+)` \|(.*)\|$", (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in lines}


def test_every_key_and_column_of_a_cohort_is_documented():
    assert {*Description.model_fields, *Row.model_fields} <= set(rows_of("slides.md"))


def test_the_table_of_settings_shows_the_presets():
    rows = rows_of("studies.md")
    assert set(Settings.model_fields) - set(rows) == {"preset"}
    for column, preset in enumerate(["standard", "quick", "paper"], 1):
        settings = study_settings({"preset": preset})
        for name, value in settings.model_dump(exclude={"preset", "stride"}, exclude_none=True).items():
            shown = rows[name][column].replace(",", "")
            assert shown == str(value).lower() or float(shown) == value, (preset, name)
    assert len(Settings.PRESETS) == 3


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo_cohort(Path("data/demo"))
    names = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / "studies.md").read_text(encoding="utf-8"), re.DOTALL)[1], names)
    assert names["pixels"].shape == (*names["classes"].shape, 3) == (64, 128, 3)
