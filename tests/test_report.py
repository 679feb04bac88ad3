"""The report of a study whose scores are made up here, so that the right page is known."""

import re
import shutil
from html import unescape

import numpy as np
import pandas as pd
import pytest
from making import TINY, blobs, write_cohort, wsilab

from wsilab import Cohort
from wsilab.scoring.maps import CoarseMap
from wsilab.studies.folder import run_folder
from wsilab.studies.plan import join_study
from wsilab.studies.run import finish_run
from wsilab.studies.settings import study_settings

ODD = "=a&b $x^$"


def made_up_study(folder, false_positives, **changes):
    """`false_positives` is arm -> how many regions of the slide ODD each seed calls wrongly."""
    small = np.ones((96, 96), np.uint8)
    small[:8, :8] = 2
    masks = {f"s{n}": blobs(192, 192, n) for n in range(3)} | {ODD: small.copy(), "small": small, "free": small * 0}
    masks[ODD][:16] = 2
    cohort = Cohort.load(write_cohort(folder / "cohort", masks, ["train"] * 3 + ["test"] * 3, mpp=2))
    plan = join_study(
        cohort, study_settings({**TINY, "metric": "precision", **changes}), list(false_positives), folder / "out"
    )
    for arm, counts in false_positives.items():
        for seed, count in enumerate(counts, 1):
            run, rows = run_folder(folder / "out", arm, seed), []
            for name in plan.slides("test"):
                truth = cohort[name].classes(0, 0, 96, 96)
                CoarseMap(probability=truth, called=truth, truth=truth, downsample=1).save(run / f"maps/{name}.npz")
                for number, (y, x) in enumerate(16 * np.argwhere(np.ones((6, 6)))):
                    true = bool(truth[y, x] == 1)
                    called = true or (name == ODD and number >= 36 - count)
                    rows.append((name, "test", x, y, true, 0.9 * called - number / 1000, called, true, called, true))
            columns = [
                "slide",
                "split",
                "x",
                "y",
                "truth",
                "score",
                "decision",
                "cancer_pixels",
                "called_pixels",
                "hit_pixels",
            ]
            scores = pd.DataFrame(rows, columns=columns)
            scores.to_parquet(run / "scores.parquet")
            (run / "damage.json").write_text('{"small": 0.25}')
            finish_run(plan, run, plan.arm(arm), seed, plan.training, pd.DataFrame(), scores)
    return folder / "out"


def page_of(out):
    done = wsilab("report", out)
    assert (done.status, done.err) == (0, "")
    return (out / "report.html").read_text(encoding="utf-8")


def opening(page):
    return unescape(re.sub(r"<.*?>", " ", page[page.index("<body>") : page.index("<h2>")]))


def test_a_clear_difference(tmp_path):
    out = made_up_study(tmp_path, {"balanced": [7, 7, 8], "natural": [1, 1, 1]})
    page = page_of(out)
    # Seven true regions: precision is 7/14, 7/14 and 7/15 against 7/8.
    assert "the natural mix detects cancer better than the balanced mix" in opening(page)
    assert "+0.386, with a 95% interval from +0.338 to +0.434" in opening(page)

    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert "<script" not in page
    assert str(tmp_path) not in page
    figures = sorted(path.stem for path in out.glob("figures/*.pdf"))
    assert figures == ["curves", "false-positives", "metrics", "pixels", "slides"]
    assert page.count("<img") == len(figures)
    numbers = {name: pd.read_csv(out / f"figures/{name}.csv") for name in figures}
    chosen = dict(numbers["slides"][["chosen_for", "slide"]].to_numpy().tolist())
    assert chosen == {"most false positives": f"'{ODD}", "smallest metastasis": "small", "no cancer": "free"}
    assert numbers["false-positives"]["distribution"].tolist() == ["balanced"] * 6 + ["natural"]
    assert numbers["pixels"].set_index("split").loc["test", "cancer, %"] == pytest.approx(
        100 * (16 * 96 + 64) / 3 / 96**2
    )


def test_no_clear_difference_with_uneven_seeds_and_a_lost_cohort(tmp_path):
    out = made_up_study(tmp_path, {"balanced": [1, 4, 2, 0], "natural": [3, 1, 1], "7:1:1": [2, 2, 2]})
    shutil.copytree(out / "runs/natural-seed-1", out / "runs/natural-seed-1.bak")
    shutil.copytree(made_up_study(tmp_path / "2", {"1:2:1": [1]}, epochs=9) / "runs", out / "runs", dirs_exist_ok=True)
    (tmp_path / "cohort").rename(tmp_path / "gone")
    page = page_of(out)
    for words in ("No clear difference", "do not have the same seeds", f"No tissue is shown for {ODD}"):
        assert words in opening(page)
    for words in ("small (25.0%)", "1.bak: It is a copy", "1-2-1-seed-1: It is a run of another study"):
        assert words in opening(page)
    assert ODD not in page
