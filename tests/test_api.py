"""The Python interface gives what the commands give, and leaves the user's process as it was."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from making import TINY, blobs, damage_tile, noise, small_cohort, write_cohort
from making import wsilab as command
from test_models import by_colour
from test_predict import AT_2, patch_classifier, with_card

import wsilab
from wsilab.labels.classes import PAPER_CLASSES
from wsilab.networks.backend import keras
from wsilab.networks.converting import for_prediction, in_float32
from wsilab.networks.resnet import resnet18
from wsilab.networks.unet import UNet
from wsilab.scoring.decisions import Rule
from wsilab.studies.evaluation import evaluate


def test_the_manuals_examples_run_on_part_of_a_cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = wsilab.Cohort.load(small_cohort(Path("slides")))
    Path("new-slides").mkdir()
    shutil.copy("slides/s6.tif", "new-slides/new.svs")
    study, part = wsilab.study, whole.only([name for name in whole.slides if name not in ("s0", "s5")])
    monkeypatch.setattr(wsilab, "study", lambda _, out, **given: study(part, out, **given | TINY | {"seeds": 1}), False)
    names, page = {}, Path(__file__).parents[1] / "docs/python.md"
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)), names)

    results = names["results"]
    pd.testing.assert_frame_equal(results.runs, pd.read_csv("study/runs.csv"), check_dtype=False)
    assert set(results.facts.slides) == set(part.slides)
    headline = results.finding.splitlines()[0]
    assert headline in results._repr_html_() and headline in Path("study/report.html").read_text(encoding="utf-8")
    assert not set(pd.read_parquet("study/runs/natural-seed-1/patches.parquet")["slide"]) & {"s0", "s5"}
    pd.testing.assert_frame_equal(names["table"], pd.read_csv("maps/predictions.csv"), check_dtype=False)
    assert np.array_equal(names["probabilities"].argmax(axis=-1), tifffile.imread("maps/new.classes.tif"))
    assert (names["corner"].shape, names["labels"].shape) == ((250, 250, 3), (64, 64))

    drawn = wsilab.dataset(part, distribution="natural", seed=1, **TINY).rows
    trained = pd.read_parquet("study/runs/natural-seed-1/patches.parquet")
    assert drawn[["slide", "x", "y"]].to_numpy().tolist() == trained[["slide", "x", "y"]].to_numpy().tolist()
    scored = wsilab.evaluate(names["model"], part, "scored")
    assert scored.runs["accuracy"].item() == results.runs.set_index("distribution").loc["natural", "accuracy"]


def test_a_dataset_reads_by_number_also_after_pickling_and_keeps_patients_apart(tmp_path):
    cohort = wsilab.Cohort.load(small_cohort(tmp_path))
    sets = {split: wsilab.dataset(cohort, split=split, size=32) for split in ("train", "validation", "test")}
    patients = [set(one.rows["patient"]) for one in sets.values()]
    assert sum(map(len, patients)) == len(set().union(*patients)) == 8
    patches = sets["train"]
    assert len(list(patches)) == len(patches) > 30
    row, (pixels, labels) = patches.rows.iloc[-1], pickle.loads(pickle.dumps(patches))[-1]
    assert np.array_equal(pixels, cohort[row.slide].slide.read(row.x, row.y, 32, 32))
    assert np.array_equal(labels, cohort[row.slide].classes(row.x, row.y, 32, 32))
    with pytest.raises(wsilab.WsilabError, match="Did you mean 'size'"):
        wsilab.dataset(cohort, sizes=32)


def test_predict_takes_slides_folders_and_cohorts_and_equals_the_command(tmp_path):
    path = write_cohort(tmp_path / "cohort", {"a": blobs(128, 96), "b": blobs(128, 96, 1)}, mpp=2)
    (model := by_colour(AT_2)).save(tmp_path / "model.keras")
    assert command("predict", tmp_path / "model.keras", path.parent, "--out", tmp_path / "command").status == 0
    slides = [wsilab.Slide(path.with_name("a.tif")), str(path.with_name("b.tif"))]
    expected = pd.read_csv(tmp_path / "command/predictions.csv")
    assert expected["slide"].tolist() == ["a", "b"]
    for number, given in enumerate([slides, wsilab.Cohort.load(path), path.parent]):
        if number == 2:
            path.unlink()  # now it is only a folder, in which the masks are no slides
        table = wsilab.predict(model, given, tmp_path / str(number))
        pd.testing.assert_frame_equal(table, expected.astype({"model": str}), check_dtype=False)
    with pytest.raises(wsilab.WsilabError, match="no slides"):
        wsilab.predict(model, [], tmp_path / "none")


def reordered(model, classes):
    order, network = [PAPER_CLASSES.index(name) for name in classes], by_colour().network
    network.set_weights([weights[..., order] for weights in model.network.get_weights()])
    return replace(with_card(model, classes=classes), network=network)


@pytest.mark.parametrize("rule", [Rule(), Rule(threshold=0.4)])
def test_classes_are_known_by_their_names_in_any_order(tmp_path, rule):
    mask = blobs(128, 96, side=16)
    cohort = wsilab.Cohort.load(write_cohort(tmp_path, {"a": mask}, mpp=2))
    usual = with_card(by_colour(AT_2), rule=rule)
    models = {"usual": usual, "other": reordered(usual, ("cancer", "normal", "other"))}
    for name, model in models.items():
        wsilab.predict(model, cohort, tmp_path / name)
        evaluate(model, cohort, tmp_path / name / "scored")
        classes = tifffile.imread(tmp_path / name / "a.classes.tif")
        assert np.array_equal(classes == model.card.classes.index("cancer"), mask == 2)
        assert wsilab.read_annotations(tmp_path / name / "a.geojson")["cancer"].area == (mask == 2).sum()
    for read, file in {pd.read_csv: "a.regions.csv", pd.read_parquet: "scored/scores.parquet"}.items():
        pd.testing.assert_frame_equal(*(read(tmp_path / name / file) for name in models), atol=1e-6)


def test_a_u_net_with_other_classes_is_refused_where_they_matter(tmp_path):
    cohort = wsilab.Cohort.load(write_cohort(tmp_path, {"a": blobs(128, 96)}, mpp=2))
    model = with_card(by_colour(AT_2), classes=("fat", "muscle", "nerve"))
    with pytest.raises(wsilab.WsilabError, match="is named cancer"):
        wsilab.predict(model, cohort, tmp_path / "maps")
    with pytest.raises(wsilab.WsilabError, match="and the cohort has other"):
        wsilab.evaluate(model, cohort, tmp_path / "scored")
    assert model.map(cohort["a"].slide).shape == (96, 128, 3)


def test_a_map_marks_damage_and_refuses_what_cannot_fit(tmp_path, monkeypatch):
    write_cohort(tmp_path, {"a": blobs(128, 128)}, mpp=2)
    damage_tile(tmp_path / "a.tif", 3)
    for model, side in ((by_colour(AT_2), 64), (patch_classifier(), 2)):
        with pytest.warns(UserWarning, match="damaged"):
            lost = np.isnan(model.map(tmp_path / "a.tif")).all(axis=-1)
        assert np.array_equal(lost, np.kron([[0, 0], [0, 1]], np.ones((side, side))))
    monkeypatch.setattr("wsilab.inference.tiling.MAX_MAP_BYTES", 100_000)
    with pytest.raises(wsilab.WsilabError, match="a piece at a time"):
        by_colour(AT_2).map(tmp_path / "a.tif")


def test_a_u_net_predicts_an_image_of_any_size():
    unet = UNet(widths=(4, 8), compact=True)
    model = wsilab.Model(unet.build(3, seed=1), with_card(by_colour(), multiple=unet.multiple).card)
    image = noise(64, 64)
    whole, part = model.predict(image), model.predict([image[:61, :50]])
    assert part.shape == (1, 61, 50, 3)
    np.testing.assert_allclose(part[0, :24, :24], whole[:24, :24], atol=1e-5)
    with pytest.raises(wsilab.WsilabError, match=r"not \(64, 64\)"):
        model.predict(image[..., 0])


def convolved(x):
    return keras.layers.Conv2D(4, 3, padding="same", use_bias=False)(x)


def normalised(x):
    return keras.layers.BatchNormalization(moving_mean_initializer="ones", gamma_initializer="uniform")(x)


def nested(x):
    inner = keras.Input((None, None, 3))
    return keras.Model(inner, normalised(convolved(inner)))(x)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: normalised(convolved(x / 255)),
        lambda x: nested(keras.layers.Rescaling(1 / 255)(x)),
        lambda x: normalised(shared := convolved(keras.layers.Rescaling(1 / 255)(x))) + shared,
        lambda x: (layer := keras.layers.Conv2D(3, 1))(layer(keras.layers.Rescaling(1 / 255)(x))),
    ],
    ids=["arithmetic", "nested", "a convolution that two read", "a shared layer"],
)
def test_any_network_keeps_its_answers(body):
    pixels = keras.Input((None, None, 3))
    network = keras.Model(pixels, keras.layers.Conv2D(3, 1, activation="softmax")(body(pixels)))
    images = noise(40, 24)[None].astype(np.float32)
    np.testing.assert_allclose(wsilab.Model(network, by_colour().card).predict(images), network(images), atol=1e-5)


def test_our_own_networks_are_still_rewritten():
    for network in (UNet(widths=(4, 8), compact=True).build(3, seed=1), resnet18(2, seed=1)):
        assert not any(isinstance(layer, keras.layers.BatchNormalization) for layer in for_prediction(network).layers)


def test_loading_a_model_leaves_the_users_process_as_it_was(tmp_path):
    by_colour().save(tmp_path / "model.keras")
    code = """
import gc, os, wsilab
wsilab.load_model("model.keras")
print(gc.get_freeze_count(), gc.isenabled(), *map(os.environ.get, ["TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"]))
"""
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    environment["TF_NUM_INTRAOP_THREADS"] = "7"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "True", "7", "None"], done.stderr


def test_stored_answers_follow_the_weights_the_layers_and_the_card(tmp_path):
    cohort = wsilab.Cohort.load(write_cohort(tmp_path, {"a": blobs(128, 96, side=16)}, mpp=2))
    model, pixels = by_colour(AT_2), keras.Input((None, None, 3))

    def lesion(one):
        return wsilab.predict(one, cohort["a"], tmp_path / "maps")["largest_lesion_mm"].item()

    darkened = wsilab.Model(keras.Model(pixels, model.network(pixels / 8)), model.card)
    assert lesion(model) > 0 == lesion(darkened)
    dice = evaluate(model, cohort, tmp_path / "scored")["dice"]
    assert dice > evaluate(with_card(model, classes=("other", "normal", "cancer")), cohort, tmp_path / "scored")["dice"]
    assert lesion(model) > 0
    model.network.set_weights([np.zeros((1, 1, 3, 3)), np.array([9, 0, 0])])
    assert lesion(model) == 0 == model.predict(noise(8, 8)).argmax(axis=-1).max()


def test_a_model_is_the_same_after_saving(tmp_path):
    model = wsilab.Model(in_float32(UNet(widths=(4, 8), compact=True).build(3, seed=1)), by_colour().card)
    model.save(tmp_path / "a.keras")
    assert wsilab.load_model(tmp_path / "a.keras").identity == model.identity
    with pytest.raises(wsilab.WsilabError, match=r"end in \.keras"):
        model.save(tmp_path / "a.h5")
    with pytest.raises(wsilab.WsilabError, match="Multiply them by 255"):
        model.predict(noise(8, 8) / 255)


@pytest.mark.parametrize(
    ("side", "classes", "activation", "message"),
    [(None, 3, None, "End it with a softmax"), (None, 2, "softmax", "end in 3"), (64, 3, "softmax", "takes only")],
)
def test_a_network_that_does_not_fit_its_card_is_refused(tmp_path, side, classes, activation, message):
    network = keras.Sequential([keras.Input((side, side, 3)), keras.layers.Conv2D(classes, 1, activation=activation)])
    cohort = write_cohort(tmp_path, {"a": blobs(64, 64)}, mpp=2)
    with pytest.raises(wsilab.WsilabError, match=message):
        wsilab.predict(wsilab.Model(network, by_colour(AT_2).card), cohort, tmp_path / "maps")
