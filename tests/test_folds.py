"""Who is tested, and when."""

import numpy as np
import pandas as pd
import pytest
from making import TINY, blobs, noise, options, write_cohort, write_png, wsilab
from plans import joined, patches_of, planned

from wsilab import WsilabError, dataset

NAMES = [f"s{number:02}" for number in range(12)]


def cohort_with(folder, **columns):
    masks = {name: blobs(160, 128, n, (0, 1, 2) if n % 2 else (0, 1), 32) for n, name in enumerate(NAMES)}
    path = write_cohort(folder, masks, mpp=2)
    pd.read_csv(folder / "slides.csv").assign(**columns).to_csv(folder / "slides.csv", index=False)
    return path


def folds_of(plan):
    return [sorted(plan.study.split(seed).slides("test")) for seed in plan.seeds]


def test_each_round_tests_every_patient_once_in_a_new_deal(tmp_path):
    plan = planned(cohort_with(tmp_path), tmp_path / "out", **TINY, seeds=6)
    first, second = folds_of(plan)[:3], folds_of(plan)[3:]
    for folds in (first, second):
        assert sorted(name for fold in folds for name in fold) == NAMES
        assert [sum(plan.study.slides[name].has_cancer for name in fold) for fold in folds] == [2, 2, 2]
    assert sorted(first) != sorted(second)
    for seed in plan.seeds:
        for arm in plan.arms:
            [lesson], split = plan.lessons(arm, seed), plan.study.split(seed)
            assert set(lesson.patches["slide"]) <= set(split.slides("train"))
            assert set(lesson.validation["slide"]) <= set(split.slides("validation"))


def test_the_default_seeds_fill_whole_rounds_and_others_name_the_untested(tmp_path):
    cohort = cohort_with(tmp_path)
    assert len(planned(cohort, tmp_path / "out", **{**TINY, "preset": "standard"}).seeds) == 5
    assert len(planned(cohort, tmp_path / "out", **TINY, folds=2).seeds) == 4
    last = folds_of(planned(cohort, tmp_path / "out", **TINY))[2]
    shown = wsilab("study", cohort, "--out", tmp_path / "out", *options(TINY), "--seeds", 2, "--dry-run").out
    assert f"untested in it: {', '.join(last)}." in shown


def test_later_seeds_keep_the_stored_folds(tmp_path):
    cohort = cohort_with(tmp_path)
    together = folds_of(planned(cohort, tmp_path / "other", **TINY, seeds=7))
    joined(cohort, tmp_path / "out", **TINY, seeds=2)
    assert folds_of(joined(cohort, tmp_path / "out", seeds=7)) == together


def test_a_given_test_split_is_kept_or_under_folds_never_used(tmp_path):
    cohort = cohort_with(tmp_path, split=["test"] * 3 + ["validation"] * 2 + ["train"] * 7)
    assert folds_of(planned(cohort, tmp_path / "out", **TINY)) == [NAMES[:3]] * 3
    plan = planned(cohort, tmp_path / "out", **TINY, folds=3)
    assert sorted(name for fold in folds_of(plan) for name in fold) == NAMES[3:]
    assert all(plan.study.split(seed).slides("unused") == NAMES[:3] for seed in plan.seeds)


def test_a_fold_column_is_obeyed_and_any_other_can_be_named(tmp_path):
    cohort = cohort_with(
        tmp_path, Fold=[10] * 4 + [2] * 4 + [1, 1, "1.0", "01"], Site=["St Ann"] * 5 + ["st\xa0 ann"] + ["Lund"] * 6
    )
    assert folds_of(planned(cohort, tmp_path / "out", **TINY)) == [NAMES[8:], NAMES[4:8], NAMES[:4]]
    plan = joined(cohort, tmp_path / "out", **TINY, folds="SITE")
    assert folds_of(plan) == [NAMES[6:], NAMES[:6]] * 2
    assert [plan.study.split(seed).fold for seed in (1, 2)] == ["Lund", "St Ann"]
    cohort_with(tmp_path, Site=["St Ann"] * 4 + ["Lund"] * 8)
    with pytest.raises(WsilabError, match="`site` of s04, s05 changed"):
        joined(cohort, tmp_path / "out")


@pytest.mark.parametrize(
    ("columns", "folds", "message"),
    [
        ({}, 1, "Give 2 to 12"),
        ({}, 13, "Give 2 to 12"),
        ({}, "patient", "a column of your own"),
        ({}, "site", "no column 'site'"),
        ({"site": "a"}, "sit", "Did you mean 'site'"),
        ({"site": "a"}, "site", "makes 1: a"),
        ({"fold": ["", *"12121212121"]}, None, "`fold` is blank for s00"),
        ({"fold": [*"121212121212"], "patient": [*"aabbccddeeff"]}, None, "Keep a patient in one fold"),
        ({"fold": [*"121212121212"]}, None, "no training patch holds cancer when fold 2 is tested"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(tmp_path, columns, folds, message):
    with pytest.raises(WsilabError, match=message):
        planned(cohort_with(tmp_path, **columns), tmp_path / "out", **TINY, folds=folds)


def test_both_methods_and_an_extraction_test_on_the_same_patients(tmp_path):
    cohort, out = cohort_with(tmp_path / "cohort"), tmp_path / "out"
    assert wsilab("extract", cohort, "--out", tmp_path / "patches", "--size", 16).status == 0
    plans = [
        planned(cohort, out, **TINY, folds=0),
        planned(cohort, out, **{**TINY, "preset": "paper"}, downsample=1),
        planned(cohort, out, "classifier", size=32),
        planned(tmp_path / "patches", out, "classifier"),
    ]
    tested = {tuple(sorted(plan.study.split(1).slides("test"))) for plan in plans}
    assert len(tested) == 1
    assert tested == {tuple(sorted(set(dataset(cohort, split="test", seed=2, size=32).rows["slide"])))}
    assert folds_of(planned(cohort, out, **TINY)) == folds_of(planned(tmp_path / "patches", out, preset="quick"))


def test_patches_of_unknown_patients_keep_their_folders_splits(tmp_path):
    for number in range(80):
        folder = tmp_path / "in" / ("valid" if number < 20 else "train") / str(number % 2)
        folder.mkdir(parents=True, exist_ok=True)
        write_png(folder / f"{number}.png", noise(16, 16, number))
    plan = planned(tmp_path / "in", tmp_path / "out", batch_size=4)
    assert patches_of(plan, "test")["file"].str.startswith("valid/").tolist() == [True] * 20
    assert patches_of(plan, "validation")["file"].str.startswith("train/").tolist() == [True] * 12
    with pytest.raises(WsilabError, match="cannot be dealt into folds"):
        planned(tmp_path / "in", tmp_path / "out", folds=3)


@pytest.mark.parametrize("barren", range(4))
def test_a_patient_without_a_window_is_never_all_that_a_classifier_holds_out(tmp_path, barren):
    specks = np.where(blobs(128, 128, 0, (0, 1, 2), 2) == 0, 9, blobs(128, 128, 0, (0, 1, 2), 8)).astype(np.uint8)
    masks = {f"s{n}": specks if n == barren else blobs(128, 128, n, (0, 1, 2), 32) for n in range(4)}
    cohort = write_cohort(tmp_path, masks)
    assert set(planned(cohort, tmp_path / "out", "classifier", size=32).study.patches) == {
        "train",
        "validation",
        "test",
    }
    plan = planned(cohort, tmp_path / "out", task="classify", preset="quick", size=32, batch_size=2)
    assert all(len(patches_of(plan, role, seed)) for seed in plan.seeds for role in ("validation", "test"))
