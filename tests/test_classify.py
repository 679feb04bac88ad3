"""The classifier's whole path, through real kernels."""

import json
import shutil

import nbformat
import numpy as np
import pandas as pd
import pytest
from making import blobs, noise, options, small_cohort, write_cohort, write_png, wsilab
from PIL import Image
from plans import joined, patches_of, planned, untrained_model

from wsilab import WsilabError, explore, load_model
from wsilab.inference.cell_maps import classify
from wsilab.networks.resnet import resnet18
from wsilab.patches.sources import folder_source
from wsilab.studies.evaluation import evaluate
from wsilab.studies.notebooks import PARAMETERS, lab_notebook
from wsilab.studies.preview import preview

TINY = {
    "preset": "quick",
    "size": 32,
    "weights": "random",
    "epochs": 2,
    "batch_size": 8,
    "max_per_class": 24,
    "networks": 2,
    "enlarge_to": 0,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # which trains on patches this small three times as fast
        done = wsilab("classify", small_cohort(folder / "cohort"), "--out", folder / "out", *options(TINY))
    assert (done.status, done.err) == (0, "")
    return folder


def patch_folder(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_png(folder / name, noise(32, 32, number))
    return folder


def test_the_notebook_has_each_setting_as_a_parameter():
    defaults = {}
    exec(nbformat.read(lab_notebook("classify"), 4).cells[1].source, {}, defaults)
    assert set(defaults) == set(PARAMETERS["classifier"])


def test_the_best_network_is_kept_and_no_patient_is_in_two_sets(home):
    history, patches = pd.read_csv(home / "out/history.csv"), pd.read_parquet(home / "out/patches.parquet")
    assert history["whole_validation_loss"].nunique() == 2
    assert history.loc[history["kept"], "whole_validation_loss"].iloc[0] == history["whole_validation_loss"].min()
    assert patches.groupby("patient")["split"].nunique().max() == 1
    assert patches[patches["drawn"]].groupby(["split", "class"]).size().to_dict() == {
        ("train", name): 24 for name in ("other", "cancer", "normal")
    }
    assert not list(home.glob("out/state*"))
    assert "3 patients" in (home / "out/report.html").read_text(encoding="utf-8")


def test_the_same_command_trains_nothing_and_another_is_refused(home):
    command = ["classify", home / "cohort", "--out", home / "out"]
    before = (home / "out/model.keras").stat().st_mtime_ns
    assert "already trained" in wsilab(*command, *options(TINY)).out
    assert "`epochs` is 2 there, not 3" in wsilab(*command, *options({**TINY, "epochs": 3})).err
    assert wsilab("evaluate", home / "out/model.keras", home / "cohort", "--out", home / "out").status == 1
    assert (home / "out/model.keras").stat().st_mtime_ns == before


def test_evaluate_repeats_the_test_figures_and_predict_the_cells(home, tmp_path):
    model = home / "out/model.keras"
    assert wsilab("evaluate", model, home / "cohort", "--out", tmp_path / "scored").status == 0
    first, again = (json.loads((folder / "metrics.json").read_text()) for folder in (home / "out", tmp_path / "scored"))
    assert first["confusion"] == again["confusion"]
    assert first["roc_auc"] == pytest.approx(again["roc_auc"], abs=1e-4)

    done = wsilab("predict", model, home / "cohort/s6.tif", "--out", tmp_path, "--smooth", "gaussian", "--min-cells", 2)
    assert (done.status, done.err) == (0, "")
    image, cells = Image.open(tmp_path / "s6.classes.png"), pd.read_csv(tmp_path / "s6.cells.csv")
    assert (image.mode, image.size, Image.open(tmp_path / "s6.smoothed.png").size) == ("P", (8, 7), (8, 7))
    assert (
        pd.read_csv(tmp_path / "s6.legend.csv").set_index("value").loc[np.ravel(image), "class"].tolist()
        == cells["detected"].tolist()
    )
    both = pd.read_parquet(home / "out/scores.parquet").merge(cells, on=["slide", "x", "y"])
    assert len(both) > 20
    assert both["p_cancer_x"].tolist() == pytest.approx(both["p_cancer_y"].tolist(), abs=1e-4)


def test_extracted_files_are_the_same_patches_with_the_same_patients(home, tmp_path):
    wsilab("extract", home / "cohort", "--out", tmp_path / "patches", "--size", 32)
    sources = {"slides": home / "cohort", "files": tmp_path / "patches"}
    plans = [planned(path, tmp_path / name, "classifier", size=32) for name, path in sources.items()]
    assert len(patches_of(plans[0], "train")) == len(patches_of(plans[1], "train"))
    model = load_model(home / "out/model.keras")
    slides, files = (
        np.sort(
            classify(model, plan.source(plan.arms[0]).examples(patches_of(plan, "validation"), model.card.classes)),
            axis=0,
        )
        for plan in plans
    )
    np.testing.assert_allclose(slides, files, atol=1e-4)

    assert (
        "folder above"
        in wsilab("evaluate", home / "out/model.keras", tmp_path / "patches/s0", "--out", tmp_path / "x").err
    )
    for name in ("s5", "s6", "=free"):
        shutil.rmtree(tmp_path / "patches" / name)
    assert (
        "would flatter it"
        in wsilab("evaluate", home / "out/model.keras", tmp_path / "patches", "--out", tmp_path / "x").err
    )


def test_folders_named_as_splits_are_kept_and_copies_are_left_out(tmp_path):
    names = [
        f"{split}/{name}/{n}.{suffix}"
        for split in ("Train", "valid")
        for name in ("0", "1")
        for n, suffix in enumerate(["png", "jpg", "tif"])
    ]
    folder = patch_folder(tmp_path / "patches", [*names, "valid/1/.hidden.png"])
    shutil.copy(folder / "Train/0/0.png", folder / "valid/0/copy.png")
    plan = planned(folder, tmp_path / "out", "classifier")
    assert plan.study.patches == {split: {"0": 3, "1": 3} for split in ("train", "validation")}
    assert "1 held-out patches are copies" in preview(plan)
    assert folder_source(folder).glass is None


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["a/1.png", "b/1.png"], {}, "without a leak"),
        (["train/a/1.png", "valid/a/1.png"], {}, "needs 2 to 250 classes"),
        (["train/a/1.png", "train/b/1.png", "valid/a/1.png"], {"size": 64}, "already cut, at 32 px"),
        (["train/a/1.png", "train/b/1.png", "valid/a/1.png"], {"weights": "none.safetensors"}, "`weights` must be"),
        (["train/a/1.png"], {"netwoks": 2}, "Did you mean 'networks'?"),
    ],
)
def test_what_classify_refuses(tmp_path, names, settings, message):
    done = wsilab("classify", patch_folder(tmp_path / "patches", names), "--out", tmp_path / "out", *options(settings))
    assert done.status == 1
    assert message in done.err


@pytest.mark.parametrize(
    ("corner", "side", "message"), [(0, 8, "test slides give no window"), (16, 32, "no cell of the test")]
)
def test_test_slides_that_cannot_be_scored_are_not_replaced(tmp_path, corner, side, message):
    speck = np.full((96, 96), 9, np.uint8)
    speck[corner : corner + side, corner : corner + side] = 2
    path = write_cohort(
        tmp_path, {**{f"s{n}": blobs(192, 192, n) for n in range(4)}, "x": speck}, ["train"] * 4 + ["test"]
    )
    with pytest.raises(WsilabError, match=message):
        planned(path, tmp_path / "out", "classifier", size=32)


def test_a_model_knows_every_training_patch_not_only_those_it_drew(tmp_path):
    folder = patch_folder(
        tmp_path / "own", [f"s{slide}/{name}/{n}.png" for slide in range(5) for name in "ab" for n in range(3)]
    )
    model = untrained_model(joined(folder, tmp_path / "out", "classifier", weights="random"), resnet18(2, seed=1))
    with pytest.raises(WsilabError, match="would flatter it"):
        evaluate(model, folder, tmp_path / "scored")


def test_the_explorer_takes_a_classifier(home):
    explorer = explore(home / "out")
    explorer.picker.value, explorer.threshold.value = "cancer", 0
    scores = pd.read_parquet(home / "out/scores.parquet").query("split == 'test'")
    assert f"{(scores['class'] == 'cancer').mean():.3f}" in explorer.figures.value
    explorer.viewer.switches["prediction"].value = True
    explorer.cards[False][0].button.click()
    assert f"prediction: <b>{explorer.cards[False][0].square['detected']}" in explorer.viewer.status.value
    assert explorer.error.value == explorer.viewer.error.value == ""


def test_costs_choose_a_rule_that_evaluate_then_follows(home, tmp_path):
    out, saved = shutil.copytree(home / "out", tmp_path / "out"), tmp_path / "careful.keras"
    done = wsilab("costs", out, "--miss", "cancer", 1e9, "--mistake", "other", "normal", 0, "--save", saved)
    assert done.status == 0, done.err
    assert "What the mistakes cost" in (out / "report.html").read_text(encoding="utf-8")
    assert wsilab("evaluate", saved, home / "cohort", "--out", tmp_path / "scored").status == 0
    before, after = (
        pd.read_parquet(one / "scores.parquet").query("split == 'test'") for one in (out, tmp_path / "scored")
    )
    assert (after["detected"] == "cancer").sum() > (before["detected"] == "cancer").sum()
    assert set(after["detected"][after["p_cancer"] > 1e-6]) == {"cancer"}
    assert "There is no class 'tumour'" in wsilab("costs", out, "--miss", "tumour", 2).err
