"""Whole studies, through real kernels, on a tiny cohort."""

import json
import os
import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
import tifffile
from making import TINY, damage_tile, options, small_cohort, wsilab
from plans import planned
from processes import COMMAND

from wsilab.core import machine
from wsilab.networks.choices import trains_in_bfloat16
from wsilab.studies import runner
from wsilab.studies.notebooks import PARAMETERS, lab_notebook

METRICS = ["accuracy", "precision", "recall", "f1", "roc_auc", "pr_auc", "dice"]
BY_CLASS = [f"{kind}_{name}" for kind in ("dice", "iou") for name in ("other", "cancer", "normal")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a {study} é")
    done = wsilab("study", small_cohort(folder / "cohort"), "--out", folder / "out", "--seeds", 2, *options(TINY))
    assert done.status == 0, done.err
    assert done.out.splitlines()[-1] == str(folder / "out/report.html")
    assert done.err == ""
    return folder


def papermill(folder, *arguments):
    command = [sys.executable, "-m", "papermill", lab_notebook("study"), "out.ipynb", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_the_notebook_has_each_setting_as_a_parameter():
    [cell] = [
        cell for cell in nbformat.read(lab_notebook("study"), 4).cells if "parameters" in cell.metadata.get("tags", ())
    ]
    defaults = {}
    exec(cell.source, {}, defaults)
    assert set(defaults) == set(PARAMETERS["study"])
    assert {name for name, value in defaults.items() if value is not None} == {"out", "seed"}


def test_a_study_leaves_its_documented_files(home):
    runs = pd.read_csv(home / "out/runs.csv")
    assert list(runs) == ["distribution", "seed", *METRICS, "folder", "arm", "fold", *BY_CLASS]
    assert sorted(zip(runs["distribution"], runs["seed"], strict=True)) == [
        (d, s) for d in ("balanced", "natural") for s in (1, 2)
    ]
    for run in runs.itertuples():
        folder = home / "out" / run.folder
        assert (folder / "study.ipynb").exists()
        scores = pd.read_parquet(folder / "scores.parquet")
        assert list(scores)[:8] == ["slide", "patient", "split", "x", "y", "truth", "score", "decision"]
        assert {path.stem for path in folder.glob("maps/*")} == set(scores["slide"])
        assert set(scores["slide"]).isdisjoint(pd.read_parquet(folder / "patches.parquet")["slide"])
        test = scores[scores["split"] == "test"]
        assert (len(test), len(scores)) == (3 * 15 * 13, 4 * 15 * 13)
        assert run.dice_cancer == pytest.approx(run.dice)
        assert run.accuracy == pytest.approx((test["truth"] == test["decision"]).mean())
    assert str(home) not in (home / "out/study.json").read_text(encoding="utf-8")


def test_a_different_study_is_refused_and_nothing_changes(home):
    before = {path: path.stat().st_mtime_ns for path in (home / "out").rglob("*")}
    done = wsilab("study", home / "cohort", "--out", home / "out", *options({**TINY, "epochs": 3}))
    assert done.status == 1
    assert "`epochs` is 2 there, not 3" in done.err
    assert (
        wsilab("evaluate", home / "out/runs/natural-seed-1/model.keras", home / "cohort", "--out", home / "out").status
        == 1
    )
    assert before == {path: path.stat().st_mtime_ns for path in (home / "out").rglob("*")}


def test_plain_papermill_joins_the_study_and_repeats_a_run_exactly(home, tmp_path):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "out/runs/natural-seed-2")
    given = {
        **TINY,
        "cohort": "cohort/cohort.yaml",
        "out": "out",
        "distribution": "natural",
        "seed": 2,
        "turns": "true",
    }
    done = papermill(tmp_path, *options(given))
    assert done.returncode == 0, done.stderr
    assert wsilab("report", tmp_path / "out").status == 0
    assert (tmp_path / "out/runs.csv").read_text() == (home / "out/runs.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-p", "distrbution", "natural"], "Did you mean 'distribution'?"), (["-y", "distribution: 7:1:1"], "in quotes")],
)
def test_plain_papermill_fails_at_once_on_a_bad_parameter(tmp_path, arguments, message):
    done = papermill(tmp_path, *arguments)
    assert done.returncode != 0
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out.ipynb"]


def test_failed_runs_fail_the_study_with_their_causes_and_the_others_are_kept(home, tmp_path, monkeypatch):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    notebook = nbformat.read(lab_notebook("study"), 4)
    faults = "{3: lambda: os.kill(os.getpid(), 9), 4: lambda: sys.exit(0), 5: lambda: 1 / 0}"
    notebook.cells.insert(2, nbformat.v4.new_code_cell(f"import os, sys\n{faults}.get(seed, int)()"))
    nbformat.write(notebook, tmp_path / "faulty.ipynb")
    monkeypatch.setattr(runner, "lab_notebook", lambda _: tmp_path / "faulty.ipynb")

    done = wsilab(
        "study",
        tmp_path / "cohort",
        "--out",
        tmp_path / "out",
        "--seeds",
        6,
        "--distribution",
        "natural",
        *options(TINY),
    )
    assert done.status == 1
    assert done.out.count("already done") == 2
    for cause in ("kernel died", "stopped before it had written", "ZeroDivisionError"):
        assert cause in done.err
        assert cause in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert pd.read_csv(tmp_path / "out/runs.csv")["seed"].tolist() == [1, 2, 1, 2, 6]


def test_evaluating_a_saved_model_repeats_its_runs_figures(home, tmp_path):
    run = pd.read_csv(home / "out/runs.csv").iloc[0]
    model = shutil.copy(home / "out" / run["folder"] / "model.keras", tmp_path)
    done = wsilab("evaluate", model, home / "cohort", "--out", tmp_path / "scored")
    assert done.status == 0, done.err
    metrics = pd.Series(json.loads((tmp_path / "scored/metrics.json").read_text()), dtype=float)
    assert metrics.to_dict() == pytest.approx(run[METRICS].to_dict(), nan_ok=True)
    other = home / "out/runs/natural-seed-2/model.keras"
    assert "different evaluation" in wsilab("evaluate", other, home / "cohort", "--out", tmp_path / "scored").err
    assert "3 test slides" in (tmp_path / "scored/report.html").read_text(encoding="utf-8")


def test_a_model_is_not_scored_on_what_it_learnt_from(home, tmp_path):
    cohort = small_cohort(tmp_path, splits=None)
    (tmp_path / "s0.tif").rename(tmp_path / "renamed.tif")
    (tmp_path / "slides.csv").write_text("slide,labels\nrenamed.tif,s0_mask.png\ns6.tif,s6_mask.png")
    done = wsilab("evaluate", home / "out/runs/natural-seed-1/model.keras", cohort, "--out", tmp_path / "scored")
    assert "learnt from renamed, so" in done.err
    assert not (tmp_path / "scored").exists()


def test_predict_as_a_process_is_quiet_and_agrees_with_the_study(home, tmp_path):
    run = home / "out/runs/natural-seed-1"
    arguments = ["predict", run / "model.keras", home / "cohort/s6.tif", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, "-c", "from wsilab.cli import main; main()", *arguments], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    scores = pd.read_parquet(run / "scores.parquet").query("slide == 's6'")
    assert pd.read_csv(tmp_path / "s6.regions.csv")["score"].tolist() == pytest.approx(
        scores["score"].tolist(), abs=1e-6
    )
    assert (tifffile.imread(tmp_path / "s6.classes.tif") == 1).sum() == scores["called_pixels"].sum()


def test_only_a_model_loads_tensorflow():
    code = """
import sys, wsilab, wsilab.cli
assert "numpy" not in sys.modules
import wsilab.studies.runner, wsilab.studies.evaluation, wsilab.views.comparison, wsilab.views.sections
assert "keras" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_cut_short_table_of_scores_is_named_and_can_be_made_again(home, tmp_path):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    scores = tmp_path / "out/runs/natural-seed-1/scores.parquet"
    os.truncate(scores, 1000)
    done = wsilab("report", tmp_path / "out")
    assert (done.status, done.err.startswith(f"Error: {scores} is damaged or cut short")) == (1, True), done.err
    scores.unlink()
    assert wsilab("study", tmp_path / "cohort", "--out", tmp_path / "out", "--seeds", 2, *options(TINY)).status == 0
    assert (tmp_path / "out/runs.csv").read_text() == (home / "out/runs.csv").read_text()


@pytest.mark.slow
def test_damage_in_training_and_a_single_seed_are_told_in_the_report(home, tmp_path):
    cohort = small_cohort(tmp_path / "cohort", ["train"] * 4 + ["validation"] + ["test"] * 3)
    for number in range(8):
        damage_tile(tmp_path / "cohort/s1.tif", number)
    done = wsilab("study", cohort, "--out", tmp_path / "out", "--seeds", 1, "--distribution", "natural", *options(TINY))
    assert done.status == 0, done.err
    patches = pd.read_parquet(tmp_path / "out/runs/natural-seed-1/patches.parquet")
    damaged = len(patches.query("slide == 's1' and y < 128"))
    report, whole = ((folder / "out/report.html").read_text(encoding="utf-8") for folder in (tmp_path, home))
    assert damaged and f"are: s1 ({damaged})." in report
    assert ("damaged tiles" in whole, "luck of training" in whole, "luck of training" in report) == (False, True, False)


def test_a_gpu_that_the_back_end_cannot_use_does_not_select_bfloat16(tmp_path):
    (driver := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-aa, NVIDIA A100, 8.0'\n")
    driver.chmod(0o755)
    given = options({**TINY, "preset": "standard"})
    command = [*COMMAND, "study", small_cohort(tmp_path), "--out", tmp_path / "out", "--dry-run", *given]
    environment = {
        **os.environ,
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "GPU-aa",
    }
    assert "epochs in float32" in subprocess.run(command, env=environment, capture_output=True, text=True).stdout


def test_bfloat16_is_no_default_on_a_processor_that_has_it(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_processor_says", lambda _: "avx2 avx512_bf16")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    trains_in_bfloat16.cache_clear()
    plan = planned(small_cohort(tmp_path), tmp_path / "out", **{**TINY, "preset": "standard"})
    assert (machine.has_bfloat16(), plan.study.settings.precision) == (True, "float32")
