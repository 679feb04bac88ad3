import math

import numpy as np
import pandas as pd
import pytest
import tifffile
from froc_cases import MPP, random_case
from making import blobs, stained, write_cohort, write_tiff, wsilab
from test_models import by_colour

from wsilab import load_model
from wsilab.cohorts.cohort import Scale
from wsilab.scoring.lesions import Lesions, froc_score, match
from wsilab.scoring.regions import CoarseMap

# Lesions, false positives and FROC score of each random case, from MONAI 1.6.2's compute_multi_instance_mask,
# compute_isolated_tumor_cells, compute_fp_tp_probs, compute_froc_curve_data and compute_froc_score.
MONAI = [
    (18, 70, 0.60185185),
    (21, 55, 0.73809524),
    (15, 81, 0.67777778),
    (15, 55, 0.63333333),
    (24, 78, 0.63425926),
    (16, 69, 0.52083333),
    (19, 70, 0.70175439),
    (18, 69, 0.47685185),
    (8, 60, 0.83333333),
    (18, 75, 0.59259259),
    (28, 58, 0.54861111),
    (14, 66, 0.75595238),
    (9, 75, 0.61111111),
    (15, 63, 0.67777778),
    (19, 56, 0.50877193),
    (19, 66, 0.62426901),
    (9, 74, 0.77777778),
    (16, 80, 0.5625),
    (18, 74, 0.4537037),
    (17, 72, 0.47058824),
]


@pytest.mark.parametrize("seed", range(len(MONAI)))
def test_froc_agrees_with_monai(seed):
    tables = []
    for mask, rows in random_case(seed):
        classes = mask.astype(np.uint8)
        coarse = CoarseMap(probability=classes, called=classes, truth=classes, downsample=1)
        tables.append(match(Lesions.of(mask, MPP, 1), pd.DataFrame(rows, columns=["score", "x", "y"]), coarse))
    found = pd.concat(tables)
    counts = found["kind"].isin(["macro", "micro"]).sum(), (found["kind"] == "false").sum()
    assert (*counts, froc_score(found, 8)) == pytest.approx(MONAI[seed], abs=1e-7)


def evaluated(folder, mpp, partly=False):
    """Three slides whose stain disagrees with their labels in known places, at 4 µm/px or none."""
    truths = {name: np.ones((400, 720), np.uint8) for name in ("ill", "well", "spotted")}
    truths["ill"][32:64, 32:640] = truths["ill"][200:280, 96:176] = truths["ill"][320:328, 400:408] = 2
    seen = {name: truth.copy() for name, truth in truths.items()}
    seen["ill"][32:64, 320:336] = seen["ill"][200:280, 96:176] = 1  # the large lesion in two, the middle one not at all
    seen["spotted"][96:128, 96:160] = 2
    cohort = write_cohort(folder, truths, mpp=mpp)
    for number, (name, mask) in enumerate(seen.items()):
        write_tiff(folder / f"{name}.tif", stained(mask, number), mpp=mpp)
    if partly:
        rows = [f"{name}.tif,{name}_mask.png,{name != 'ill'}" for name in truths]
        (folder / "slides.csv").write_text("\n".join(["slide,labels,complete", *rows]))
    by_colour(Scale(mpp=mpp, downsample=1)).save(folder / "model.keras")
    done = wsilab("evaluate", folder / "model.keras", cohort, "--out", folder / "out")
    assert done.status == 0, done.err
    return pd.read_csv(folder / "out/figures/clinical.csv").iloc[0], (folder / "out/report.html").read_text("utf-8")


def test_double_hits_isolated_cells_and_cancer_free_slides(tmp_path):
    figures, _ = evaluated(tmp_path, mpp=4)
    kinds = pd.read_parquet(tmp_path / "out/lesions.parquet")[["slide", "kind", "called"]].to_numpy().tolist()
    assert kinds == [
        ["ill", "macro", True],
        ["ill", "micro", False],
        ["ill", "isolated", True],
        ["spotted", "false", True],
    ]
    assert figures.filter(like="found, of 1").tolist() == [1, 0, 1]
    assert 2.5 / 6 <= figures["FROC score"] <= 0.5  # one lesion of two, at a third of a false positive or at none
    assert figures["false mm² a cancer-free slide"] == pytest.approx(0.128 * 0.256 / 2)
    [(score, x, y)] = pd.read_csv(tmp_path / "out/detections/spotted.csv", header=None).to_numpy()
    assert score > 0.5 and 96 <= x < 160 and 96 <= y < 128
    assert len(pd.read_csv(tmp_path / "out/detections/ill.csv", header=None)) == 3
    assert (tmp_path / "out/detections/well.csv").read_text() == ""

    slides = [tmp_path / f"{name}.tif" for name in ("spotted", "well")]
    assert wsilab("predict", tmp_path / "model.keras", *slides, "--out", tmp_path / "maps").status == 0
    rows = pd.read_csv(tmp_path / "maps/predictions.csv", index_col="slide")
    assert rows["largest_lesion_mm"].tolist() == pytest.approx([math.hypot(0.128, 0.256), 0])
    assert rows["score"].round().tolist() == [1, 0]


def test_what_needs_a_scale_or_full_labels_is_left_out_with_the_reason(tmp_path):
    figures, page = evaluated(tmp_path, mpp=None, partly=True)
    assert list(figures.index) == ["distribution", "arm", "seed", "false regions a cancer-free slide"]
    assert "the slides state no µm/px" in page
    assert "Only partly annotated, and left out of all but the reliability diagram: ill." in page
    done = wsilab("predict", tmp_path / "model.keras", tmp_path / "ill.tif", "--out", tmp_path / "maps")
    assert "states no µm/px" in done.out
    assert pd.read_csv(tmp_path / "maps/predictions.csv")["largest_lesion_mm"].isna().all()


def test_a_model_of_unknown_scale_is_not_guessed_at(tmp_path):
    evaluated(tmp_path, mpp=None)
    model, mask = tmp_path / "model.keras", blobs(256, 128)
    cohort = write_cohort(tmp_path / "new", {"a": mask}, mpp=0.5)
    for command, given in {"predict": cohort.with_name("a.tif"), "evaluate": cohort}.items():
        assert "--model-mpp" in wsilab(command, model, given, "--out", tmp_path / command).err
        assert wsilab(command, model, given, "--out", tmp_path / command, "--model-mpp", 2).status == 0
    assert tifffile.imread(tmp_path / "predict/a.classes.tif").shape == (32, 64)
    assert "differ" in wsilab("evaluate", model, cohort, "--out", tmp_path / "evaluate", "--model-mpp", 1).err
    assert "positive" in wsilab("evaluate", model, cohort, "--out", tmp_path / "other", "--model-mpp", 2000).err
    load_model(model, mpp=2).save(model)
    assert "records that it learnt at 2" in wsilab("evaluate", model, cohort, "--out", tmp_path, "--model-mpp", 1).err
