"""A real Dask scheduler and workers, on loopback."""

import json
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from making import small_cohort
from processes import COMMAND, finished, marked, read_until, started, until
from test_resume import ONE_THREAD, assert_alike, study

import wsilab

DASK = [sys.executable, "-m", "dask"]


class Cluster:
    def __init__(self, stack, folder):
        self.stack, file = stack, folder / "scheduler.json"
        loopback = ["--host", "127.0.0.1", "--port", 0, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self.scheduler = stack.enter_context(started([*DASK, "scheduler", *loopback, "--scheduler-file", file]))
        self.address = json.loads(until(lambda: file.exists() and file.read_text().strip()))["address"]

    def worker(self, **variables):
        options = ["--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", "--no-dashboard"]
        command = [*DASK, "worker", self.address, *options, "--dashboard-address", "127.0.0.1:0"]
        worker = self.stack.enter_context(started(command, cwd="/", **variables))
        read_until(worker, "Registered to")
        return worker


@pytest.fixture
def cluster(tmp_path):
    small_cohort(tmp_path / "cohort")
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path)


def test_a_worker_of_another_version_is_refused_before_training(cluster, tmp_path):
    other = shutil.copytree(Path(wsilab.__file__).parent, tmp_path / "other/wsilab")
    (other / "new.py").write_text("NEW = 1")
    cluster.worker(PYTHONPATH=str(other.parent))
    with started(study("cohort", "out", "--scheduler", cluster.address), cwd=tmp_path) as process:
        assert "its source is" in process.stdout.read()
        assert process.wait() == 1
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_a_study_outlives_a_worker_and_equals_a_local_one(cluster, tmp_path):
    workers = [cluster.worker(), cluster.worker()]
    with started(study("cohort", "out", "--scheduler", cluster.address, seeds=2), cwd=tmp_path) as process:
        read_until(process, "Epoch 2 of")
        workers[0].kill()
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert "Its worker has gone" in output
    assert marked(workers[0].mark) == []
    finished(study("cohort", "local", seeds=2), cwd=tmp_path, **ONE_THREAD)
    assert_alike(tmp_path / "out", tmp_path / "local")

    predict = [*COMMAND, "predict", "out/runs/natural-seed-1/model.keras", "cohort/s5.tif", "cohort/=free.tif"]
    finished([*predict, "--mpp", 1, "--out", "there", "--scheduler", cluster.address], cwd=tmp_path)
    finished([*predict, "--mpp", 1, "--out", "here"], cwd=tmp_path, **ONE_THREAD)
    for name in ("predictions.csv", "s5.regions.csv", "=free.regions.csv"):
        assert pd.read_csv(tmp_path / "there" / name).equals(pd.read_csv(tmp_path / "here" / name))


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_stopping_the_command_stops_the_workers_kernels(cluster, tmp_path, how):
    worker = cluster.worker()
    with started(study("cohort", "out", "--scheduler", cluster.address, epochs=9999), cwd=tmp_path) as process:
        read_until(process, "Running on")
        process.send_signal(how)
        until(lambda: len(marked(worker.mark)) == 1, seconds=20)
    assert worker.poll() is None
    assert not any((tmp_path / "out").glob("runs/*/error.txt"))
