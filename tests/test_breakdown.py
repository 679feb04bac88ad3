"""Figures for each slide, patient and group, from simulated scores."""

import pandas as pd
import pytest
from simulated import simulated

from wsilab.scoring.metrics import measure
from wsilab.studies.breakdown import by_group, by_slide_and_patient

ARMS = {"balanced": (2.0, 0.5), "natural": (2.6, 0.5)}


def test_a_patients_figures_are_means_over_the_runs_that_tested_them():
    results = simulated(ARMS, patients=10, validation=0, folds=5, seeds=7).results
    tables = by_slide_and_patient(results)
    assert list(tables["slide"])[:4] == ["slide", "patient", "arm", "runs"]
    table = tables["patient"].set_index(["patient", "arm"])
    assert (len(table), table.loc[("p2", "natural"), "runs"], table.loc[("p0", "natural"), "runs"]) == (20, 1, 2)
    each = pd.DataFrame([measure(results.scores(f"natural{seed}").query("patient == 'p0'")) for seed in (1, 6)])
    row = table.loc["p0", "natural"]
    assert row[each.columns].tolist() == pytest.approx(each.mean().tolist())
    assert (row["scored"], row["hits"] + row["misses"]) == (300, row["positives"])
    assert row["dice_cancer"] == pytest.approx(row["dice"])


def test_groups_ignore_letter_case_and_share_the_chance_of_a_false_finding():
    analysis = simulated(ARMS, sites=["North", "north "] * 5 + ["South"] * 8 + [""] * 2)
    table = by_group(analysis, "site").query("arm == 'natural'").set_index("group")
    assert table["patients"].to_dict() == {"North": 10, "South": 8, "(blank)": 2}
    assert table["verdict"].tolist() == ["better", "better", "undecided"]
    assert table["low"].isna().tolist() == [False, False, True]
    north = [f"p{number}" for number in range(10)]
    each = [
        analysis.results.scores(f"natural{seed}").loc[lambda rows: rows["patient"].isin(north)] for seed in range(1, 6)
    ]
    assert table.loc["North", "value"] == pytest.approx(pd.Series([measure(rows)["pr_auc"] for rows in each]).mean())

    alone = simulated(ARMS, patients=10, validation=18).differences.set_index("metric").loc["pr_auc"]
    assert table.loc["North", "difference"] == pytest.approx(alone["difference"])
    assert table.loc["North", "low"] < alone["low"] < alone["high"] < table.loc["North", "high"]


def test_a_group_that_is_one_fold_has_too_few_runs_for_an_interval():
    table = by_group(simulated(ARMS, validation=0, folds=5, sites=list("abcde") * 4), "site")
    assert table["value"].notna().all() and table["low"].isna().all()
