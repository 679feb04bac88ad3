"""The same code on JAX, and in bounded memory."""

import json
import os
import shutil
import sys

import pandas as pd
import psutil
import pytest
from making import options, small_cohort
from processes import COMMAND, finished, marked, started, until
from test_resume import study

from wsilab.cohorts.demo import demo_cohort

pytestmark = pytest.mark.slow
JAX = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), f"{sys.prefix}/jax"])
)  # where `make test-slow` puts it


def test_jax_trains_and_predicts_and_tensorflow_reads_its_model(tmp_path):
    small_cohort(tmp_path / "cohort")
    finished(study("cohort", "out", "--distribution", "natural"), cwd=tmp_path, KERAS_BACKEND="jax", PYTHONPATH=JAX)
    run = tmp_path / "out/runs/natural-seed-1"
    assert json.loads((run / "provenance.json").read_bytes())["attempts"][0]["backend"] == "jax"
    assert pd.read_csv(tmp_path / "out/runs.csv")["pr_auc"].min() > 0.9
    stored = pd.read_parquet(run / "scores.parquet").query("slide == 's6'")["score"].tolist()
    for backend in ("jax", "tensorflow"):
        command = [*COMMAND, "predict", run / "model.keras", "cohort/s6.tif", "--out", backend]
        finished(command, cwd=tmp_path, KERAS_BACKEND=backend, PYTHONPATH=JAX)
        assert pd.read_csv(tmp_path / backend / "s6.regions.csv")["score"].tolist() == pytest.approx(stored, abs=1e-3)


def peak_memory(command):
    """The most that the command and its kernels hold at one time."""
    sizes = []
    with started(command) as process:

        def measure():
            try:
                sizes.append(sum(one.memory_info().rss for one in marked(process.mark)))
            except psutil.NoSuchProcess:
                return False
            return process.poll() is not None

        until(measure, seconds=1800)
        assert process.returncode == 0, process.stdout.read()
    return max(sizes)


def test_ten_times_the_slides_and_patches_take_little_more_memory(tmp_path):
    demo = demo_cohort(tmp_path / "demo").parent
    table, large = pd.read_csv(demo / "slides.csv"), shutil.copytree(demo, tmp_path / "large")
    rows = []
    for copy in range(10):
        for row in table.itertuples():
            names = [name.replace("generated", f"copy{copy}") for name in (row.slide, row.labels, row.patient)]
            for old, new in zip((row.slide, row.labels), names, strict=False):
                (large / new).write_bytes((demo / old).read_bytes() + bytes(copy))  # a copy would be refused
            rows.append([*names, row.split])
    pd.DataFrame(rows, columns=table.columns).to_csv(large / "slides.csv", index=False)
    peaks = []
    for cohort, total in ((demo, 2400), (large, 24_000)):
        settings = options({"preset": "quick", "distribution": "natural", "seeds": 1, "epochs": 1, "total": total})
        peaks.append(peak_memory([*COMMAND, "study", cohort, "--out", cohort / "out", *settings]))
    print(f"Peaks: {peaks[0] / 1e9:.2f} and {peaks[1] / 1e9:.2f} GB")
    assert peaks[1] <= 1.5 * peaks[0]
