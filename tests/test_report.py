import json
import re
import shutil
from html import unescape

import numpy as np
import pandas as pd
import pytest
from made_up import ODD, made_up_study
from making import write_png, wsilab
from plans import joined, make_runs_here

from wsilab import load_study
from wsilab.views.reports import Verdicts


def page_of(out):
    done = wsilab("report", out)
    assert (done.status, done.err) == (0, "")
    return (out / "report.html").read_text(encoding="utf-8")


def opening(page):
    return unescape(re.sub(r"<.*?>", " ", page[page.index("<body>") : page.index("<h2>")]))


def test_a_clear_difference(tmp_path):
    out = made_up_study(tmp_path, {"balanced": [7, 7, 8], "natural": [1, 1, 1]})
    page = page_of(out)
    # 19 true regions: precision is 19/40, 19/40 and 19/43 against 19/22.
    assert "The natural mix has higher precision than the balanced mix" in opening(page)
    assert "At the argmax, the precision of natural" in opening(page)
    assert "+0.400, with a 95% interval from +0." in opening(page)
    row = pd.read_csv(out / "figures/differences.csv", index_col="metric").loc["precision"]
    assert row[["seeds_low", "seeds_high"]].tolist() == pytest.approx([0.3521, 0.4472], abs=1e-4)
    assert 0 < row["low"] < row["seeds_low"]
    differences = pd.read_csv(out / "differences.csv")
    pd.testing.assert_frame_equal(differences, load_study(out).differences, check_dtype=False)
    stored = differences.set_index("metric").loc["precision"]
    assert stored.tolist() == ["natural", "balanced", *row[["difference", "low", "high"]], "better"]
    patients = pd.read_csv(out / "by-patient.csv").set_index(["patient", "arm"])
    assert patients.loc[("twin1", "balanced"), ["runs", "hits", "false_alarms"]].tolist() == pytest.approx(
        [3, 6, 22 / 3]
    )
    assert len(pd.read_csv(out / "by-slide.csv")) == 10
    assert "Seeds were added" not in page
    assert json.loads((out / "verdicts.json").read_text())["by_seeds"] == {"3": "better"}

    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert "<script" not in page
    assert str(tmp_path) not in page
    figures = sorted(path.stem for path in out.glob("figures/*.pdf"))
    assert figures == ["curves", "false-positives", "froc-and-reliability", "metrics", "pixels", "slides"]
    assert page.count("<img") == len(figures)
    numbers = {name: pd.read_csv(out / f"figures/{name}.csv") for name in figures}
    chosen = dict(numbers["slides"][["chosen_for", "slide"]].to_numpy().tolist())
    assert chosen == {"most false positives": f"'{ODD}", "smallest metastasis": "small", "no cancer": "free"}
    assert numbers["false-positives"]["arm"].tolist() == ["balanced"] * 6 + ["natural"] * 3
    assert numbers["pixels"].set_index("split").loc["test", "cancer, %"] == pytest.approx(
        100 * (3 * 16 * 96 + 64) / 5 / 96**2
    )


def test_no_clear_difference_with_uneven_seeds_and_a_lost_cohort(tmp_path):
    out = made_up_study(tmp_path, {"balanced": [1, 4, 2, 0], "natural": [3, 1, 1], "7:1:1": [2, 2, 2]})
    shutil.copytree(out / "runs/natural-seed-1", out / "runs/natural-seed-1.bak")
    shutil.copytree(made_up_study(tmp_path / "2", {"1:2:1": [1]}, epochs=9) / "runs", out / "runs", dirs_exist_ok=True)
    Verdicts(by_seeds={2: "undecided"}).save(out / "verdicts.json")
    (tmp_path / "cohort").rename(tmp_path / "gone")
    page = page_of(out)
    for words in (
        "Undecided: no clear difference",
        "would decide it",
        "do not have the same seeds",
        f"No tissue is shown for {ODD}",
    ):
        assert words in opening(page)
    for words in ("small (25.0%)", "1.bak: It is a copy", "1-2-1-seed-1: It is a run of another study"):
        assert words in opening(page)
    assert "Seeds were added after a verdict: there are 3 now, and earlier reports had 2 (undecided)" in opening(page)
    assert Verdicts.load(out / "verdicts.json").by_seeds == {2: "undecided"}  # since runs were left out
    assert ODD not in page


def write_patches(folder, count, rng):
    for name, (brightness, times) in {"0": (128, 3), "1": (150, 1)}.items():
        (folder / name).mkdir(parents=True)
        for number in range(times * count):
            pixels = rng.normal(rng.normal(brightness, 14), 25, (32, 32, 3)).clip(0, 255)
            write_png(folder / name / f"{number}.png", pixels.astype(np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "folders", [["train", "valid"], [f"p{number}" for number in range(9)]], ids=["anonymous", "folds"]
)
def test_a_study_of_patches_is_reported_and_priced_in_its_own_words(tmp_path, folders):
    rng, out, is_named = np.random.default_rng(0), tmp_path / "out", "train" not in folders
    for name in folders:
        write_patches(tmp_path / "patches" / name, 90 // len(folders), rng)
    settings = {"preset": "quick", "frozen": True, "batch_size": 4, "distribution": "natural"}
    make_runs_here(joined(tmp_path / "patches", out, **settings, vary={"class_weights": ["none", "inverse"]}))
    done = wsilab("costs", out, "--miss", "1", 5)
    assert done.status == 0, done.err
    text = unescape(re.sub(r"<.*?>", " ", (out / "report.html").read_text(encoding="utf-8")))
    assert "Which arm detects class 1 best?" in text and "only a moved threshold?" in text
    assert not re.search(r"\b(mix|cancer|regions?|Dice)\b", text)
    assert ("Undecided: it is not known whose the patches are" in text) != is_named
    assert pd.read_csv(out / "differences.csv")["low"].notna().tolist() == [is_named] * 6
    assert (out / "by-patient.csv").exists() == is_named

    scores = pd.concat(pd.read_parquet(path) for path in out.glob("runs/*=none-*/scores.parquet")).query(
        "split == 'test'"
    )
    paid = (scores["truth"] != scores["decision"]) * np.where(scores["truth"], 5000, 1000)
    costs = pd.read_csv(out / "figures/costs.csv", index_col="arm")
    assert costs.loc["class_weights=none", "test at the argmax"] == pytest.approx(paid.mean())
