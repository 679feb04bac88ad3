"""Whole studies on real tissue. Each takes minutes."""

import pandas as pd
import pytest
from making import options, wsilab

pytestmark = pytest.mark.slow


def runs_of(cohort, out, *arguments):
    done = wsilab("study", cohort, "--out", out, "--preset", "quick", *arguments)
    assert done.status == 0, done.err
    return pd.read_csv(out / "runs.csv")


def test_lymph_nodes(data, tmp_path):
    grid = {"size": 64, "stride": 32, "downsample": 1, "total": 3600}
    runs = runs_of(data / "nodes", tmp_path, "--seeds", 3, *options(grid))
    assert len(runs) == 6
    assert runs["pr_auc"].min() >= 0.72
    assert runs.groupby("distribution")["pr_auc"].mean().max() >= 0.85


def test_lung(data, tmp_path):
    runs = runs_of(
        data / "lung", tmp_path, "--seeds", 1, "--distribution", "natural", *options({"total": 5000, "epochs": 8})
    )
    assert runs["dice"].min() >= 0.80
