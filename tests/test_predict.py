"""`wsilab predict` and `evaluate` on slides that are too coarse, damaged, oddly named, or already learnt from."""

import json
import os
import shutil
import sys
from dataclasses import replace
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import tifffile
from making import (
    TINY,
    YAML,
    blobs,
    damage_tile,
    noise,
    options,
    small_cohort,
    stained,
    write_cohort,
    write_tiff,
    wsilab,
)
from plans import joined, untrained_model
from test_models import by_colour

from wsilab import Cohort, WsilabError, load_model
from wsilab.cohorts.cohort import Scale
from wsilab.cohorts.identity import Fingerprints, pixel_fingerprint, pooled_fingerprints
from wsilab.inference.model import Card, Model
from wsilab.networks.backend import keras
from wsilab.slides.slide import slide_fingerprint
from wsilab.studies.evaluation import evaluate
from wsilab.studies.results import load_results
from wsilab.studies.store import damage_notes, record_damage
from wsilab.views.clinical import clinical_round

AT_2 = Scale(mpp=2, downsample=1)


def with_card(model, **changes):
    return replace(model, card=model.card.model_copy(update=changes))


def patch_classifier():
    layers = [keras.Input((None, None, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, "softmax")]
    card = Card(classes=("glass", "cancer"), glass="glass", scale=AT_2, size=32, answers="patches")
    return Model(keras.Sequential(layers), card)


@pytest.fixture(params=["U-Net", "classifier"])
def model(request, tmp_path):
    (by_colour(AT_2) if request.param == "U-Net" else patch_classifier()).save(tmp_path / "model.keras")
    return tmp_path / "model.keras"


def slide(folder, name, mpp=2, seed=0):
    return write_tiff(folder / f"{name}.tif", stained(blobs(128, 64, seed, side=16), seed), mpp=mpp, compression="zlib")


def predictions(out):
    return pd.read_csv(out / "predictions.csv", index_col="slide")


def test_a_coarser_slide_is_refused_unless_enlarging_is_asked_for(model, tmp_path):
    slides = [slide(tmp_path, "coarse", 3), slide(tmp_path, "near", 2.2), slide(tmp_path, "fine", 1)]
    done = wsilab("predict", model, *slides, "--out", tmp_path / "out")
    assert (done.status, "coarse (3 µm/px)" in done.err, "--enlarge" in done.err) == (1, True, True)
    assert predictions(tmp_path / "out")["slide_mpp"].to_dict() == pytest.approx({"fine": 1, "near": 2.2})

    done = wsilab("predict", model, *slides, "--out", tmp_path / "out", "--enlarge")
    assert (done.status, done.out.count("done before")) == (0, 2)
    assert predictions(tmp_path / "out").loc["coarse", ["mpp", "slide_mpp"]].tolist() == pytest.approx([2, 3])


@pytest.mark.parametrize("learnt", [{"coarsest_mpp": 3}, {"scale": Scale(mpp=1.5, downsample=0.5)}])
def test_a_model_that_learnt_from_enlarged_slides_takes_such_slides(tmp_path, learnt):
    with_card(by_colour(AT_2), **learnt).save(tmp_path / "model.keras")
    for mpp, status in {3: 0, 4: 1}.items():
        given = slide(tmp_path, f"at{mpp}", mpp)
        assert wsilab("predict", tmp_path / "model.keras", given, "--out", tmp_path / "out").status == status


def test_evaluate_refuses_a_coarser_slide(model, tmp_path):
    cohort = write_cohort(tmp_path / "cohort", {"a": blobs(128, 128, values=(0, 2))}, mpp=3)
    done = wsilab("evaluate", model, cohort, "--out", tmp_path / "out")
    assert (done.status, "a (3 µm/px)" in done.err) == (1, True)


@pytest.mark.parametrize("command", [["study", "--dry-run", *options(TINY)], ["classify", "-p", "size", 32]])
def test_a_held_out_slide_may_not_be_coarser_than_all_training_slides(tmp_path, command):
    masks = {f"s{number}": blobs(240, 200, number) for number in range(5)}
    cohort = write_cohort(tmp_path, masks, ["train"] * 3 + ["validation", "test"], mpp=2)
    write_tiff(tmp_path / "s4.tif", stained(masks["s4"], 4), mpp=4)
    done = wsilab(*command, cohort, "--out", tmp_path / "out")
    assert (done.status, "s4 (4 µm/px)" in done.err, "larger `downsample`" in done.err) == (1, True, True)


def test_bad_slides_do_not_stop_those_after_them(model, tmp_path):
    (tmp_path / "text.tif").write_text("no slide")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/taken.geojson").write_text("someone's outlines")
    bad = [tmp_path / "text.tif", tmp_path / "lost.tif", slide(tmp_path, "unscaled", None), slide(tmp_path, "taken")]
    done = wsilab("predict", model, *bad, slide(tmp_path, "good"), "--out", tmp_path / "out")
    assert (done.status, "4 slides failed" in done.err) == (1, True)
    assert all(f"- {path.stem}: " in done.err for path in bad)
    assert predictions(tmp_path / "out").index.tolist() == ["good"]


def test_a_wholly_damaged_slide_has_no_score_and_no_lesion(model, tmp_path):
    path = slide(tmp_path, "a")
    for number in range(2):
        damage_tile(path, number)
    assert wsilab("predict", model, path, "--out", tmp_path / "out").status == 0
    row = predictions(tmp_path / "out").loc["a"]
    assert (row["damaged"], row[["score", "largest_lesion_mm"]].isna().all()) == (True, True)


def test_long_names_in_any_script_are_predicted_and_kept_apart(model, tmp_path):
    names = ["癌" * 80, "癌" * 79 + "症"]
    slides = [slide(tmp_path, name, seed=seed) for seed, name in enumerate(names)]
    assert wsilab("predict", model, *slides, "--out", tmp_path / "out").status == 0
    assert sorted(predictions(tmp_path / "out").index) == sorted(names)
    assert len(list((tmp_path / "out").glob("*.probability.ome.tif"))) == 2


def test_detections_come_with_and_without_a_header(tmp_path):
    cohort = write_cohort(tmp_path, {"a": blobs(256, 128), "free": blobs(256, 128, values=(0,))}, mpp=2)
    evaluate(by_colour(AT_2), Cohort.load(cohort), tmp_path / "out")
    bare = pd.read_csv(tmp_path / "out/detections/a.csv", names=["p", "x", "y"])
    assert len(bare) and (blobs(256, 128)[bare["y"], bare["x"]][bare["p"] > 0.5] == 2).all()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out/detections-with-header/a.csv"), bare)
    assert (tmp_path / "out/detections-with-header/free.csv").read_text().split() == ["p,x,y"]


def test_an_evaluation_of_a_damaged_slide_says_so_where_labels_come_from_tissue_detection(tmp_path):
    yaml = YAML.replace("[0]", "[]") + "unlabelled_values: [0]\nunlabelled: {tissue: normal, glass: other}\n"
    cohort = write_cohort(tmp_path, {"a": np.zeros((128, 128), np.uint8)}, mpp=2, yaml=yaml)
    damage_tile(tmp_path / "a.tif", 3)
    with pytest.warns(UserWarning, match="damaged"):
        evaluate(by_colour(AT_2), Cohort.load(cohort), tmp_path / "out")
    scoring = json.loads((tmp_path / "out/scoring.json").read_text())
    assert scoring["slides"]["a"]["damage"] == pytest.approx(0.25, abs=0.02)


def test_an_evaluation_by_an_earlier_reading_is_scored_again(tmp_path):
    cohort = Cohort.load(write_cohort(tmp_path, {"a": blobs(128, 128)}, mpp=2))
    right, record = evaluate(by_colour(AT_2), cohort, tmp_path / "out"), tmp_path / "out/evaluation.json"
    stored, result = json.loads(record.read_text()), tmp_path / "out/result.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"metrics": {"dice": -1}}))
    assert evaluate(by_colour(AT_2), cohort, tmp_path / "out") == {"dice": -1}
    del stored["reading"]
    record.write_text(json.dumps(stored))
    assert evaluate(by_colour(AT_2), cohort, tmp_path / "out")["dice"] == right["dice"]


def patients_cohort(folder, patients, first_seed):
    names = [f"s{first_seed + number}" for number in range(len(patients))]
    folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(names, first_seed):
        slide(folder, name, seed=seed)
    rows = [f"{name}.tif,none,{patient}" for name, patient in zip(names, patients, strict=True)]
    (folder / "slides.csv").write_text("\n".join(["slide,labels,patient", *rows]))
    (folder / "cohort.yaml").write_text(YAML + "unlabelled: normal\n")
    return Cohort.load(folder)


def trained_on(cohort):
    return with_card(by_colour(AT_2), trained_on=pooled_fingerprints(map(Fingerprints.of, cohort)))


def test_a_training_slide_is_known_by_its_pixels_and_by_its_bytes(tmp_path):
    learnt = patients_cohort(tmp_path / "learnt", ["1"], 0)
    new = patients_cohort(tmp_path / "new", ["2"], 1)
    shutil.copy(learnt["s0"].path, new["s1"].path)
    by_bytes = with_card(by_colour(AT_2), trained_on=(slide_fingerprint(learnt["s0"].path),))
    with pytest.raises(WsilabError, match="learnt from s1, so"):
        evaluate(by_bytes, new, tmp_path / "out")

    with tifffile.TiffFile(new["s1"].path, mode="r+b") as tiff:
        tiff.pages[0].tags["Software"].overwrite("de-identified")
    with pytest.raises(WsilabError, match="learnt from s1, so"):
        evaluate(trained_on(learnt), Cohort.load(new.path), tmp_path / "out")


def test_the_fingerprint_of_pixels_never_changes(tmp_path):
    pixels = (np.indices((2100, 300, 3)).prod(axis=0) % 251).astype(np.uint8)
    assert pixel_fingerprint(write_tiff(tmp_path / "a.tif", pixels)) == "66b4704f4c54969a7162ffb7923a3d3b"


@pytest.mark.parametrize(
    ("patient", "folder", "known"),
    [
        ("1", "data/test", True),
        ("1", "another hospital", False),
        ("patient_004", "another hospital", False),
        ("S21-04417", "another hospital", True),
        ("TCGA-A2-A0CM", "another hospital", True),
    ],
)
def test_other_slides_of_a_training_patient_are_known_but_not_a_namesakes(tmp_path, patient, folder, known):
    model = trained_on(patients_cohort(tmp_path / "data/train", [patient], 0))
    new = patients_cohort(tmp_path / folder, [patient, "someone else"], 1)
    if known:
        with pytest.raises(WsilabError, match="other slides of the patients of s1, so"):
            evaluate(model, new, tmp_path / "out")
    else:
        assert "accuracy" in evaluate(model, new, tmp_path / "out")


def test_a_model_alone_does_not_give_its_patients_away(tmp_path, monkeypatch):
    cohort = patients_cohort(tmp_path, ["S21-04417"], 0)
    ours, card = Fingerprints.of(cohort["s0"]), trained_on(cohort).card
    monkeypatch.setattr("wsilab.cohorts.identity.user_data_path", lambda _: tmp_path / "another user")
    guessed = Fingerprints.of(cohort["s0"])
    assert (ours.patient in card.trained_on, guessed.patient in card.trained_on) == (True, False)


def rewritten(path, change, extra=None):
    with ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(entries["config.json"])
    change(config["config"]["layers"][-1])
    with ZipFile(path, "w") as archive:
        for name, content in {**entries, "config.json": json.dumps(config), **(extra or {})}.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    "layer",
    [
        *({"class_name": name} for name in ("TFSMLayer", "Lambda", "TorchModuleWrapper", "JaxLayer", "StringLookup")),
        {"module": "keras.src.export.tfsm_layer", "class_name": "TFSMLayer"},
        {"module": "keras_hub.layers"},
        {"registered_name": "Custom>Conv2D"},
        {"config": {"activation": {"module": "keras.utils", "class_name": "function", "config": "get_file"}}},
    ],
)
def test_only_keras_own_plain_layers_are_loaded(tmp_path, layer, monkeypatch):
    by_colour().save(tmp_path / "a.keras")
    monkeypatch.setattr(keras.saving, "load_model", lambda *_, **__: pytest.fail("Keras was given the file"))
    with pytest.raises(WsilabError, match="could run code or read other files"):
        load_model(rewritten(tmp_path / "a.keras", lambda last: last.update(layer)))


def test_a_model_with_other_entries_is_refused_and_a_compiled_nested_one_is_not(tmp_path):
    pixels, model = keras.Input((None, None, 3)), by_colour()
    network = keras.Model(pixels, model.network(pixels[..., :3] / 255))
    network.compile("adam", "mse")
    replace(model, network=network).save(tmp_path / "a.keras")
    assert load_model(tmp_path / "a.keras").fingerprint == model.fingerprint
    with pytest.raises(WsilabError, match=r"holds model\.weights\.npz"):
        load_model(rewritten(tmp_path / "a.keras", id, {"model.weights.npz": b""}))


def test_a_classifier_knows_its_slides_through_an_extraction(tmp_path):
    masks = {f"s{number}": blobs(240, 200, number) for number in range(3)}
    cohort = write_cohort(tmp_path / "cohort", masks, ["train", "validation", "test"], mpp=2)
    assert wsilab("extract", cohort, "--out", tmp_path / "patches", "--size", 32).status == 0
    model = untrained_model(
        joined(tmp_path / "patches", tmp_path / "out", "classifier", weights="random"), by_colour().network
    )

    with tifffile.TiffFile(tmp_path / "cohort/s0.tif", mode="r+b") as tiff:
        tiff.pages[0].tags["Software"].overwrite("de-identified")
    (tmp_path / "cohort/slides.csv").write_text("slide,labels\ns0.tif,s0_mask.png")
    with pytest.raises(WsilabError, match="learnt from s0, so"):
        evaluate(model, cohort, tmp_path / "scored")


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are bytes")
@pytest.mark.parametrize("odd", ["cohort", "out"])
def test_folders_named_in_latin_1_work_or_are_refused_by_name(model, tmp_path, odd):
    folders = {name: tmp_path / name for name in ("cohort", "out")} | {odd: tmp_path / os.fsdecode(b"M\xfcller")}
    cohort, out = small_cohort(folders["cohort"]), folders["out"]
    for command in (["study", cohort, *options(TINY)], ["classify", cohort], ["evaluate", model, cohort]):
        done = wsilab(*command, "--out", out)
        assert (done.status, "M\\xfcller" in done.err, "is not UTF-8" in done.err) == (1, True, True), done.err
    assert wsilab("index", cohort, "--size", 32, "--downsample", 1, "--out", out / "a.parquet").status == 0
    assert wsilab("predict", model, cohort.with_name("s0.tif"), "--out", out).status == 0


def test_a_patient_is_known_from_a_single_slides_name(tmp_path):
    masks = {name: blobs(96, 96, seed) for seed, name in enumerate(["P01_A", "P02_A", "P01_C", "P03_A"])}
    cohort = Cohort.load(write_cohort(tmp_path, masks, mpp=2))
    (tmp_path / "slides.csv").write_text("slide,labels\nP01_C.tif,P01_C_mask.png\nP03_A.tif,P03_A_mask.png")
    with pytest.raises(WsilabError, match="other slides of the patients of P01_C, so"):
        evaluate(trained_on(cohort.only(["P01_A", "P02_A"])), Cohort.load(tmp_path), tmp_path / "out")


@pytest.mark.filterwarnings("ignore:.*damaged tiles")
def test_damage_is_neither_a_cancer_free_slide_nor_a_missed_lesion(tmp_path):
    ill = np.ones((192, 512), np.uint8)
    ill[8:184, 8:120] = ill[8:184, 392:504] = 2
    cohort = write_cohort(tmp_path, {"ill": ill, "free": np.ones((64, 64), np.uint8), "dead": ill[:64, 128:192]}, mpp=2)
    damage_tile(tmp_path / "dead.tif", 0)
    for number in (6, 7, 14, 15, 22, 23):
        damage_tile(tmp_path / "ill.tif", number)
    evaluate(by_colour(AT_2), Cohort.load(cohort), tmp_path / "out")
    run = clinical_round(load_results(tmp_path / "out"), (".",))
    assert (run.slides, run.found.query("kind != 'false'")["called"].tolist()) == (2, [True])


@pytest.mark.filterwarnings("ignore:.*damaged tiles")
def test_damage_that_tissue_detection_kept_out_of_training_is_recorded(tmp_path):
    yaml = YAML + "unlabelled: {tissue: normal, glass: other}\n"
    write_cohort(tmp_path, {"a": blobs(64, 64), "b": blobs(64, 64, 1)}, mpp=2, yaml=yaml)
    (tmp_path / "slides.csv").write_text("slide,labels\na.tif,none\nb.tif,none")
    damage_tile(tmp_path / "b.tif", 0)
    for _ in ("detected", "from the cache"):
        record_damage(tmp_path, pd.DataFrame({"slide": ["a"]}), (), Cohort.load(tmp_path))
        assert damage_notes([tmp_path])[0].endswith("are: b (0).")


def test_slides_that_differ_only_at_full_resolution_are_told_apart(tmp_path):
    coarse = noise(1050, 150)
    paths = [write_tiff(tmp_path / f"{seed}.tif", noise(2100, 300, seed), coarse) for seed in (1, 2)]
    assert len(set(map(pixel_fingerprint, paths))) == 2
