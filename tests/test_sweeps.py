import re
import shlex
from html import unescape

import numpy as np
import pandas as pd
import pytest
from made_up import made_up_study
from making import TINY, options, small_cohort, wsilab
from plans import patches_of, planned

from wsilab.labels.classes import PAPER_CLASSES
from wsilab.studies.arms import Arm, read_request
from wsilab.studies.preview import sweep_arms


@pytest.fixture
def plan(tmp_path):
    return planned(small_cohort(tmp_path), tmp_path / "out", **{**TINY, "total": 150})


def mix(name):
    return Arm(name, {"distribution": name})


def drawn_by(plan, arm):
    return plan.lessons(arm, 1)[0].patches


@pytest.mark.parametrize("name", PAPER_CLASSES)
def test_a_cut_takes_one_class_from_whole_patients_and_leaves_the_rest(plan, name):
    whole, half, quarter = (mix(f"natural{cut}") for cut in ("", f"@50%-{name}", f"@25%-{name}"))
    everything, number, training = drawn_by(plan, whole), PAPER_CLASSES.index(name), patches_of(plan, "train")
    keeping = []
    for arm in (half, quarter):
        drawn = drawn_by(plan, arm)
        assert plan.steps(arm, 1) == plan.steps(whole, 1)
        own = [name, "mixed"] if name == "cancer" else [name]
        assert set(drawn.index[~drawn["category"].isin(own)]) == set(
            everything.index[~everything["category"].isin(own)]
        )
        examples = plan.source(arm).examples(drawn, PAPER_CLASSES)
        seen = np.array([np.bincount(examples.read(row)[1].ravel(), minlength=3)[:3] for row in range(len(drawn))])
        assert np.array_equal(seen, drawn[[f"{one}_pixels" for one in PAPER_CLASSES]])
        keeping.append(set(drawn["patient"][seen[:, number] > 0]))
        there = (training["patient"].isin(keeping[-1]) & training["category"].isin(own)).sum()
        assert drawn["category"].isin(own).sum() == min(plan.quota(whole, 1).counts[name], there)
        annotated = plan.annotated(arm, 1)[name]
        assert annotated.drop(plan.cut_patients(arm, 1)).sum() == annotated[list(keeping[-1])].sum()
    assert keeping[1] < keeping[0] < set(everything["patient"][everything[f"{name}_pixels"] > 0])
    assert len({frozenset(plan.cut_patients(half, seed)) for seed in range(8)}) > 1


def test_added_background_keeps_the_very_same_tissue(plan):
    drawn = [drawn_by(plan, mix(f"balanced{more}")) for more in ("@0x-other", "", "@3x-other")]
    assert [(rows["category"] == "other").sum() for rows in drawn] == [0, 50, 150]
    assert len({frozenset(rows.index[rows["category"] != "other"]) for rows in drawn}) == 1


def test_the_ratio_sweep_names_what_it_cannot_fill(plan, tmp_path):
    arms, notes = sweep_arms("ratios", plan, read_request({"distribution": "5:1:1", "total": 150}))
    assert {"0:1:1", "natural", "1:2:1", "1:1:2", "1:1:1:0", "balanced@3x-other", "5:1:1"} < set(arms)
    assert notes == ["balanced@7x-other is left out: it runs out of 'other' patches at a total of 88."]
    for sweep in ("ratios", "annotation"):
        settings = options({**TINY, "total": "None"})
        done = wsilab("study", tmp_path, "--out", tmp_path / "out", "--sweep", sweep, "--dry-run", *settings)
        assert (done.status, "balanced@" in done.out, (tmp_path / "out").exists()) == (0, True, False)


def test_a_sweeps_report_recommends_by_validation_with_a_command_that_works(tmp_path, monkeypatch):
    tested = {"balanced": [4, 5, 4], "natural": [1, 1, 2], "0:1:1": [9, 8, 9], "1:2:1": [4, 4, 5]}
    tested |= {"balanced@3x-other": [3, 3, 4], "balanced@50%-cancer": [20, 21, 22], "balanced@25%-cancer": [29, 30, 28]}
    out = made_up_study(tmp_path, tested, validated={"1:2:1": 0})
    done = wsilab("report", out)
    assert "1:2:1 leads on the validation patients, but that is too little" in done.out, done.err
    page = unescape((out / "report.html").read_text(encoding="utf-8"))
    assert "Annotating less cancer clearly lowers precision" in page
    cuts = pd.read_csv(out / "figures/cuts.csv")
    assert cuts["share left"].between(0.1, 0.9).all() and (cuts["high"] < 0).all()
    assert len(pd.read_csv(out / "figures/mixes.csv")) == 5

    assert len(pd.read_csv(out / "differences.csv").query("metric == 'precision'")) == 4 + 2

    monkeypatch.chdir(out.parent)
    again = wsilab(*shlex.split(re.search(r"<pre>wsilab (.*)</pre>", page)[1]))
    assert (again.status, (tmp_path / "final/model.keras").exists()) == (0, True), again.err
    assert re.search(r"1:2:1 +1:2:1 +9 +18 +9 as cancer +36 ", again.out)
