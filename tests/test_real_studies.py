"""Whole studies on real tissue. Each takes minutes."""

import json
import shutil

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
    assert runs["pr_auc"].min() >= 0.85
    assert runs.groupby("distribution")["pr_auc"].mean().max() >= 0.90


def test_lung(data, tmp_path):
    runs = runs_of(data / "lung", tmp_path, "--seeds", 1, "--distribution", "natural")
    assert runs["dice"].min() >= 0.80


def test_patchcamelyon(data, tmp_path):
    for name in ("train", "valid"):
        shutil.unpack_archive(data / f"pcam/{name}.zip", tmp_path / "pcam")
    done = wsilab("classify", tmp_path / "pcam", "--out", tmp_path / "out", "--preset", "quick")
    assert done.status == 0, done.err
    assert json.loads((tmp_path / "out/metrics.json").read_text())["validation"]["roc_auc"] >= 0.93


def test_classifier_from_outlines(data, tmp_path):
    cohort, model = data / "nodes/cohort-outlines.yaml", tmp_path / "out/model.keras"
    for command in (
        ["extract", cohort, "--out", tmp_path / "patches", "--size", 64],
        ["classify", tmp_path / "patches", "--out", tmp_path / "out", "--preset", "quick", "-p", "max_per_class", 600],
        ["predict", model, data / "nodes/images/test_001.tif", "--out", tmp_path / "maps"],
        ["evaluate", model, cohort, "--out", tmp_path / "scored"],
    ):
        done = wsilab(*command)
        assert done.status == 0, done.err
    assert set(pd.read_csv(tmp_path / "maps/test_001.cells.csv")["detected"]) == {"other", "cancer", "normal"}
    assert json.loads((tmp_path / "scored/metrics.json").read_text())["balanced_accuracy"] > 0.75
