"""Studies that are killed, interrupted, moved, and started twice at once."""

import json
import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from making import TINY, blobs, damage_tile, options, small_cohort, write_cohort, write_png, wsilab
from processes import COMMAND, finished, kill_all, marked, read_until, stamps, started, until
from test_models import by_colour

from wsilab import Cohort, WsilabError, load_model
from wsilab.cohorts.cohort import Scale
from wsilab.cohorts.pairing import pair_files
from wsilab.inference import pixel_maps
from wsilab.inference.model import Card, Model
from wsilab.networks.backend import keras
from wsilab.networks.training import Recipe, train
from wsilab.patches.batches import Examples
from wsilab.studies.notebooks import lab_notebook

LONGER = {**TINY, "epochs": 12, "total": 60}
ONE_THREAD = {"WSILAB_THREADS": "1"}


def study(cohort, out, *more, seeds=1, **settings):
    return [*COMMAND, "study", cohort, "--out", out, "--seeds", seeds, *options(LONGER | settings), *more]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Two runs side by side, on a thread each."""
    folder = tmp_path_factory.mktemp("unbroken")
    small_cohort(folder / "cohort")
    output = finished(study("cohort", "out", "--jobs", 2), cwd=folder, WSILAB_THREADS="2")
    assert output.rindex("Running on") < output.index("Done.")
    assert re.search(r"natural, seed 1: Epoch 5 of 12: .* \(about \d+ (s|min)( of training)? left\)", output)
    return folder


def assert_alike(out, other):
    assert (out / "runs.csv").read_text() == (other / "runs.csv").read_text()
    for run in other.glob("runs/*"):
        mine = out / "runs" / run.name
        assert pd.read_parquet(mine / "scores.parquet").equals(pd.read_parquet(run / "scores.parquet"))
        assert {path.name for path in mine.iterdir()} == {path.name for path in run.iterdir()}
        nbformat.validate(nbformat.read(mine / "study.ipynb", 4))


def test_each_run_records_what_produced_it(unbroken):
    run = unbroken / "out/runs/natural-seed-1"
    told = json.loads((run / "provenance.json").read_text(encoding="utf-8"))
    [attempt] = told["attempts"]
    assert told["settings"].items() >= {**LONGER, "seed": 1, "distribution": "natural", "precision": "float32"}.items()
    assert told["slides"]["s3"] == list(Cohort.load(unbroken / "cohort")["s3"].fingerprints())
    assert (attempt["threads"], attempt["versions"]["numpy"]) == (1, np.__version__)
    assert 0 < told["seconds"]["waiting_for_data"] < told["seconds"]["training"]
    assert told["seconds"]["scoring"] > 0
    assert str(unbroken) not in json.dumps(told)


@pytest.mark.slow
def test_a_study_that_is_killed_interrupted_and_moved_ends_as_an_unbroken_one(unbroken, tmp_path):
    shutil.copytree(unbroken / "cohort", tmp_path / "cohort")
    with started(study("cohort", "out"), cwd=tmp_path, **ONE_THREAD) as process:
        read_until(process, "balanced, seed 1: Epoch 2 of")
        kill_all(process.mark)
    report = wsilab("report", tmp_path / "out")
    assert report.status == 0
    for text in (report.out, (tmp_path / "out/report.html").read_text(encoding="utf-8")):
        assert re.search(r"No run has finished(?s:.*)balanced-seed-1: Stopped, after epoch \d+\.", text)
        assert "natural-seed-1: Not started." in text

    (tmp_path / "cohort").rename(tmp_path / "slides")
    with started(study("slides", "out"), cwd=tmp_path, **ONE_THREAD) as process:
        output = read_until(process, "natural, seed 1: Epoch 1 of")
        assert re.search(r"balanced, seed 1: Epoch \d+ of 12: done before", output)
        assert "balanced, seed 1: Epoch 1 of" not in output
        process.send_signal(signal.SIGINT)
        assert (process.wait(20), marked(process.mark)) == (130, [])
        assert "run the same command again" in process.stdout.read()

    (tmp_path / "out").rename(moved := tmp_path / "moved")
    before = stamps(moved / "runs/balanced-seed-1")
    finished(study("slides", "moved"), cwd=tmp_path, **ONE_THREAD)
    assert stamps(moved / "runs/balanced-seed-1") == before
    assert_alike(moved, unbroken / "out")
    assert len(json.loads((moved / "runs/natural-seed-1/provenance.json").read_bytes())["attempts"]) == 2


@pytest.mark.slow
def test_two_commands_and_papermill_at_once_train_each_run_once(unbroken, tmp_path):
    cohort, out = unbroken / "cohort/cohort.yaml", tmp_path / "out"
    one_run = options({**LONGER, "cohort": cohort, "out": out, "distribution": "balanced"})
    papermill = [sys.executable, "-m", "papermill", lab_notebook("study"), tmp_path / "own.ipynb", *one_run]
    with (
        started(study(cohort, out), **ONE_THREAD) as first,
        started(study(cohort, out), **ONE_THREAD) as second,
        started(papermill, **ONE_THREAD) as third,
    ):
        outputs = [process.stdout.read() for process in (first, second, third)]
        assert [process.wait() for process in (first, second, third)] == [0, 0, 0], outputs
    assert (out / "runs.csv").read_text() == (unbroken / "out/runs.csv").read_text()
    assert [len(json.loads(path.read_bytes())["attempts"]) for path in out.glob("runs/*/provenance.json")] == [1, 1]


@pytest.mark.slow
def test_twenty_kills_at_random_moments(tmp_path):
    small_cohort(tmp_path / "cohort")
    finished(study("cohort", "unbroken", seeds=5), cwd=tmp_path)
    rng = random.Random(0)
    for _ in range(20):
        with started(study("cohort", "out", seeds=5), cwd=tmp_path) as process:
            if rng.random() < 0.3:  # while it starts
                time.sleep(rng.uniform(0, 8))
            else:
                read_until(process, rng.choice(["Running on", ": Epoch", "Epoch 12 of", ": Slide", "Slide 4 of"]))
                time.sleep(rng.expovariate(4))
            assert process.poll() is None
            if rng.random() < 0.5:
                kill_all(process.mark)
            process.kill()
            until(lambda: not marked(process.mark), seconds=20)
    finished(study("cohort", "out", seeds=5), cwd=tmp_path)
    assert_alike(tmp_path / "out", tmp_path / "unbroken")


def test_a_killed_command_leaves_no_kernel(unbroken, tmp_path):
    with started(study(unbroken / "cohort", tmp_path)) as process:
        until(lambda: any("ipykernel_launcher" in one.cmdline() for one in marked(process.mark)))
        process.kill()
        until(lambda: not marked(process.mark), seconds=30)


def test_changes_are_refused_by_name(unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)

    def refusal(*more):
        done = wsilab(*study(tmp_path / "cohort", tmp_path / "out", *more)[len(COMMAND) :])
        assert done.status == 1
        return done.err

    result = tmp_path / "out/runs/natural-seed-1/result.json"
    result.write_text(json.dumps({**json.loads(result.read_text()), "study": "another"}))
    assert "natural-seed-1 holds a run of another study" in refusal()
    write_png(tmp_path / "cohort/s2_mask.png", blobs(240, 200, 99))
    assert "The labels of s2 changed" in refusal()


def test_scoring_carries_on_from_the_last_slide(tmp_path, monkeypatch):
    cohort = Cohort.load(write_cohort(tmp_path / "cohort", {name: blobs(99, 99, n) for n, name in enumerate("abc")}))
    splits, model, seen, real = dict.fromkeys("abc", "test"), by_colour(), [], pixel_maps.predict_tiles

    def failing_once(model, slide, *more):
        seen.append(slide.name)
        if seen == ["a", "b"]:
            raise MemoryError
        return real(model, slide, *more)

    pixel_maps.score_slides(model, cohort, splits, tmp_path / "whole")
    monkeypatch.setattr(pixel_maps, "predict_tiles", failing_once)
    with pytest.raises(MemoryError):
        pixel_maps.score_slides(model, cohort, splits, tmp_path / "out")
    assert not (tmp_path / "out/scores.parquet").exists()
    pixel_maps.score_slides(model, cohort, splits, tmp_path / "out")
    assert seen == list("abbc")
    assert pd.read_parquet(tmp_path / "out/scores.parquet").equals(pd.read_parquet(tmp_path / "whole/scores.parquet"))


def test_predict_passes_over_what_it_has_done(unbroken, tmp_path):
    def again(run, *more):
        slides = [unbroken / f"cohort/s{number}.tif" for number in (5, 6)]
        done = wsilab("predict", unbroken / f"out/runs/{run}-seed-1/model.keras", *slides, "--out", tmp_path, *more)
        assert done.status == 0, done.err
        return done.out.count("done before")

    assert [again("natural"), again("natural")] == [0, 2]
    (tmp_path / "s6.geojson").unlink()
    assert [again("natural"), again("natural", "--mpp", 1), again("balanced", "--mpp", 1)] == [1, 0, 0]
    assert pd.read_csv(tmp_path / "predictions.csv")["slide"].tolist() == ["s5", "s6"]
    twin = shutil.copy(unbroken / "cohort/s1.tif", tmp_path / "s5.tif")
    done = wsilab("predict", unbroken / "out/runs/natural-seed-1/model.keras", twin, "--out", tmp_path)
    assert "another slide named s5" in done.err


def test_predictions_neither_replace_labels_nor_pass_for_them(unbroken, tmp_path):
    model, slides = unbroken / "out/runs/natural-seed-1/model.keras", [tmp_path / f"s{n}.tif" for n in (5, 6)]
    for slide in slides:
        shutil.copy(unbroken / "cohort" / slide.name, slide)
    (tmp_path / "s5.geojson").write_text("drawn")
    assert "s5.geojson, which is no prediction" in wsilab("predict", model, slides[0], "--out", tmp_path).err
    assert (tmp_path / "s5.geojson").read_text() == "drawn"
    for out in (tmp_path, tmp_path / "maps"):
        assert wsilab("predict", model, slides[1], "--out", out).status == 0
    assert [(one.name, len(one.outlines)) for one in pair_files(tmp_path)[0]] == [("s5", 1), ("s6", 0)]
    (batch := tmp_path / "second batch").mkdir()
    assert wsilab("predict", model, shutil.copy(unbroken / "cohort/s4.tif", batch), "--out", batch).status == 0
    shutil.rmtree(tmp_path / "maps/.predictions")
    shutil.copytree(unbroken / "out", batch, dirs_exist_ok=True)
    found, orphans = pair_files(tmp_path)
    assert ([(one.name, len(one.outlines)) for one in found], orphans) == ([("s5", 1), ("s6", 0), ("s4", 0)], [])
    assert "from other work" in wsilab("predict", model, slides[1], "--out", tmp_path / "maps").err

    cohort = write_cohort(tmp_path / "cohort", {"s6": blobs(240, 200)})
    shutil.copytree(tmp_path / "maps", cohort.with_name("corrections"))
    assert "prediction, not a correction" in wsilab("check", cohort).err

    (tmp_path / "s6.geojson").write_text("gone over")
    assert "s6.geojson, which is no" in wsilab("predict", model, slides[1], "--out", tmp_path, "--mpp", 1).err
    assert (tmp_path / "s6.geojson").read_text() == "gone over"
    assert [len(one.outlines) for one in pair_files(tmp_path)[0] if one.slide == slides[1]] == [1]


def test_another_kind_of_model_leaves_nothing_of_the_first(unbroken, tmp_path):
    layers = [keras.Input((None, None, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, "softmax")]
    card = Card(classes=("cancer", "normal"), scale=Scale(mpp=None, downsample=1), size=32, answers="patches")
    Model(keras.Sequential(layers), card).save(classifier := tmp_path / "classifier.keras")
    slide, out = unbroken / "cohort/s5.tif", tmp_path / "maps"
    assert wsilab("predict", unbroken / "out/runs/natural-seed-1/model.keras", slide, "--out", out).status == 0
    assert wsilab("predict", classifier, slide, "--out", out, "--model-mpp", 4).status == 0
    assert not [*out.glob("s5.classes.tif"), *out.glob("*.regions.csv"), *out.glob("detections/*")]
    assert pd.read_csv(out / "predictions.csv")["mpp"].tolist() == [4]
    assert wsilab("extract", unbroken / "cohort", "--out", tmp_path / "patches", "--size", 32).status == 0
    assert "--model-mpp" in wsilab("evaluate", classifier, tmp_path / "patches", "--out", tmp_path / "scored").err
    assert "classify" in wsilab("init", tmp_path / "patches").err


def test_a_damaged_slide_is_marked_and_never_passed_over(unbroken, tmp_path):
    damage_tile(slide := Path(shutil.copy(unbroken / "cohort/s5.tif", tmp_path)), 3)
    for _ in range(2):
        done = wsilab("predict", unbroken / "out/runs/natural-seed-1/model.keras", slide, "--out", tmp_path / "maps")
        assert (done.status, "done before" in done.out) == (0, False)
    assert pd.read_csv(tmp_path / "maps/predictions.csv")["damaged"].tolist() == [True]


@pytest.mark.slow
def test_a_killed_classifier_ends_as_an_unbroken_one(unbroken, tmp_path):
    settings = {"size": 32, "weights": "random", "networks": 2, "epochs": 2, "max_per_class": 8, "batch_size": 8}
    command = [*COMMAND, "classify", unbroken / "cohort", "--preset", "quick", *options(settings), "--out"]
    finished([*command, tmp_path / "whole"])
    with started([*command, tmp_path / "out"]) as process:
        read_until(process, "Network 2 of 2")
        read_until(process, "Epoch 1 of 2")
        kill_all(process.mark)
    assert finished([*command, tmp_path / "out"]).count("done before") == 2
    models = [load_model(tmp_path / name / "model.keras") for name in ("whole", "out")]
    assert models[0].fingerprint == models[1].fingerprint
    assert (tmp_path / "out/metrics.json").read_text() == (tmp_path / "whole/metrics.json").read_text()
    assert not any((tmp_path / "out").glob("state*"))


@pytest.mark.slow
def test_a_killed_study_of_a_pretrained_network_that_mines_ends_as_an_unbroken_one(unbroken, tmp_path):
    settings = {"network": "resnet18", "mining": 3, "epochs": 6, "blur": 1, "zoom": 0.1, "learning_rate": 0.001}
    finished(study(unbroken / "cohort", tmp_path / "whole", **settings))
    with started(study(unbroken / "cohort", tmp_path / "out", **settings)) as process:
        read_until(process, "natural, seed 1: Epoch 2 of")  # which in the whole study follows another in its kernel
        kill_all(process.mark)
    assert "done before" in finished(study(unbroken / "cohort", tmp_path / "out", **settings))
    assert_alike(tmp_path / "out", tmp_path / "whole")
    assert pd.read_parquet(tmp_path / "out/runs/natural-seed-1/patches.parquet")["mined"].any()


def test_a_full_disk_fails_the_run_with_that_cause(unbroken, tmp_path, monkeypatch):
    notebook = nbformat.read(lab_notebook("study"), 4)
    full = "import os\n\n\ndef full(_):\n    raise OSError(28, os.strerror(28))\n\n\nos.fsync = full"
    notebook.cells.insert(2, nbformat.v4.new_code_cell(full))
    nbformat.write(notebook, tmp_path / "full.ipynb")
    monkeypatch.setattr("wsilab.studies.runner.lab_notebook", lambda _: tmp_path / "full.ipynb")
    done = wsilab(*study(unbroken / "cohort", tmp_path / "out", "--distribution", "natural")[len(COMMAND) :])
    assert done.status == 1
    assert "natural, seed 1: OSError: [Errno 28] No space left on device" in done.err
    assert not any((tmp_path / "out").rglob(".partial-*"))


def test_weights_that_overflow_in_an_epochs_last_step_are_not_kept(tmp_path):
    network = keras.Sequential([keras.Input((1, 1, 3)), keras.layers.Conv2D(2, 1, activation="softmax")])
    network.set_weights([np.zeros((1, 1, 3, 2)), np.zeros(2)])
    examples = Examples(2, lambda _: (np.full((1, 1, 3), 200, np.uint8), np.zeros((1, 1), np.uint8)))
    recipe = Recipe(steps=1, batch_size=2, learning_rate=1e38)
    with pytest.raises(WsilabError, match="NaN in epoch 1"):
        train(network, examples, examples, recipe, seed=1, state=tmp_path / "state.npz")
    assert not (tmp_path / "state.npz").exists()
