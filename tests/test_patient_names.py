import random
import uuid

import pandas as pd
import pytest
from making import TINY, blobs, noise, options, write_cohort, write_png, wsilab
from plans import planned

from wsilab import Cohort, WsilabError
from wsilab.cohorts.cohort import still_there
from wsilab.cohorts.patients import patients_named
from wsilab.patches.sources import folder_source
from wsilab.slides.slide import slide_fingerprint


@pytest.mark.parametrize(
    ("stem", "tails", "fewest"),
    [
        ("P{:02}", ["_A", "_B"], 1),
        ("P{}", ["a", "b", "c"], 1),
        ("P{:02}", ["", "_recut"], 1),
        ("S21-123{}", ["-A1", "-A2", "-B1"], 1),
        ("S21-00{:02}", ["-1", "-2"], 2),
        ("case{}", ["_slide1", "_slide3"], 1),
        ("1234{}", [" HE 1", " HE 2"], 5),
        ("H2021-0{:03}", [" A", " B"], 1),
        ("2021_{:03}", ["_A", "_B"], 2),
        ("P{:02}", ["_1", "_2"], 2),
        ("P{:02}", ["_001", "_002"], 2),
        ("P{:02}", ["_20210304", "_20220506"], 2),
        ("P{:02}", [" - 2021-03-04 10.15.32", " - 2021-03-04 10.19.01"], 2),
        ("site2_{:03}", ["_A", "_B"], 5),
        ("P{:02}", ["B1S1", "B2S1"], 1),
        ("P{:02}", ["S001", "S002"], 1),
        ("P{:02}", ["_p16", "_p53"], 1),
        ("case{}", ["_p1", "_p2"], 1),
        ("S21-123{}", ["-A1", "-P1", "_recut"], 1),
        ("H123{}-21", ["_A", "_B"], 1),
        ("GTEX-1{:03}F", ["-0126", "-0226"], 1),
        ("{:02}", ["_p16", "_p40", "_P53", "_p63"], 5),
        ("slide{}", ["_p1", "_p2"], 5),
        ("BRACS_1{:03}", [f"_N_{number}" for number in range(30)], 5),
        ("20x_lung{}", ["_left", "_right"], 5),
        ("患者{}", ["_A", "_B"], 2),
        ("{}", ["_1", "_2", "_3"], 5),
        ("{}", [".1", ".2"], 5),
        ("patient{}", [f"_{number}" for number in range(30)], 1),
    ],
)
def test_names_that_group(stem, tails, fewest):
    for count in (fewest, 40):
        expected = {stem.format(n) + tail: stem.format(n) for n in range(1, count + 1) for tail in tails}
        assert patients_named(expected) == expected


@pytest.mark.parametrize(
    ("form", "series"),
    [
        ("{}_{:03}", ["tumor", "normal", "test"]),
        ("{}_{:02}", ["generated"]),
        ("{}{}", ["s", "slide_", "", "P"]),
        ("{}_{:03}", range(2016, 2024)),
        ("{}_{}", [2021, 2022]),
        ("S{:02}-{:04}", range(1, 24)),
        ("P{}-{:03}", range(17, 24)),
        ("{}_tumor_{:03}", [2021, 2022]),
        ("batch{}_{}", range(1, 8)),
        ("center{}_slide{}", range(5)),
        ("gleason{}_slide{}", [3, 4]),
        ("IRB{}_slide{:02}", [4471, "21-4471"]),
        ("Subset{}_Train_{}", [1, 2, 3]),
        ("{}_s{}", ["exp1", "stage1", "BRCA1", "BRCA2", "clinic1"]),
        ("{}_sample{}", ["T1", "T2", "T3", "T4"]),
        ("{}_sample{}", ["pT1", "pT2", "pT3"]),
        ("{}_img{}", [0, 1]),
        ("day{}_mouse{}", range(0, 42, 7)),
        ("TMA{}_A{}", range(1, 7)),
        ("2301{:02}_{:02}", range(5, 12)),
        ("{:02}032023_{:02}", range(5, 12)),
        ("case_{}_{:03}", [2021, 2022]),
        ("{}_{:02}", ["CD3", "CD8", "Ki67", "HER2", "p53", "p16"]),
        ("{}x_{}", [20, 40]),
        ("2021030{}_{}", range(1, 8)),
        ("2021-0{}-04 10.15.{:02}", range(1, 8)),
        ("01_0{}_{:04}", [1]),
        ("exp{}_s{}", [1]),
        ("{}_{:03}_HE", ["tumor", "normal"]),
    ],
)
def test_names_that_do_not_group(form, series):
    for count in (3, 50):
        names = [form.format(first, number) for first in series for number in range(1, count + 1)]
        assert list(patients_named(names).values()) == sorted(names)


@pytest.mark.parametrize(
    ("forms", "patient"),
    [
        (["tumor_{}", "normal_{}"], "P{:02}"),
        (["HE_{}", "Ki67_{}", "p53_{}", "P16 {}"], "P{:02}"),
        (["HE_{}", "Ki67_{}"], "P{}"),
        (["left_{}", "right_{}"], "patient{:02}"),
        (["slide2_{}", "slide3_{}"], "P{:02}"),
        (["centre1_{}", "centre2_{}"], "P{:02}"),
        (["HER2_{}_A", "HER2_{}_B"], "P{:02}"),
        (["p1_{}", "p2_{}"], "case{}"),
        (["HE_{}-A1", "Ki67_{}-A1"], "S21-1{:03}"),
    ],
)
def test_a_patient_later_in_the_name(forms, patient):
    for count in (1, 70):
        expected = {form.format(patient.format(n)): patient.format(n) for n in range(1, count + 1) for form in forms}
        assert patients_named(expected) == expected


def test_a_number_before_a_patient_word_is_no_patient():
    names = [f"C{number // 3}_P{number:02}" for number in range(30)]
    assert list(patients_named(names).values()) == sorted(names)


def test_five_stems_are_needed_and_those_with_one_slide_count():
    names = ["lung1_A", "lung1_B", "lung2_A", "lung3_A", "lung4_A"]
    assert list(patients_named(names).values()) == names
    assert patients_named([*names, "lung5_A"])["lung1_B"] == "lung1"


def test_hashes_do_not_group():
    rng = random.Random(0)
    ids = [uuid.UUID(int=rng.getrandbits(128)) for _ in range(3000)]
    for names in ([one.hex for one in ids], list(map(str, ids))):
        assert len(set(patients_named(names).values())) == len(names)


def test_mixed_cohorts_and_spellings():
    expected = {f"{number}": f"{number}" for number in range(100, 130)} | {"107_2": "107", "tumor_001": "tumor_001"}
    expected |= {"P01-B": "P01", "P01_A": "P01", "p01 c": "P01", "S21-1234-A1": "S21-1234", "S21-1234-B1": "S21-1234"}
    expected |= {"S21-1300-A1": "S21-1300"}
    assert patients_named(expected) == expected
    initials = {f"{letters}{n}_{slide}": f"{letters}{n}" for n, letters in enumerate("ABCDE", 1) for slide in (1, 2)}
    assert patients_named(initials) == initials


@pytest.mark.parametrize("name", ["nodes", "lung", "breast"])
def test_the_real_slides_are_patients_of_their_own(data, name):
    names = sorted(path.stem for path in (data / name / "images").iterdir())
    assert list(patients_named(names).values()) == names


def paired(folder, splits=None):
    names = [f"P{number:02}_{letter}" for number in range(1, 9) for letter in "AB"]
    return write_cohort(folder, {name: blobs(192, 192, seed) for seed, name in enumerate(names)}, splits, mpp=2)


def test_given_splits_that_part_a_group_are_refused_until_ids_are_given(tmp_path):
    path = paired(tmp_path, ["train", "test"] + ["train"] * 10 + ["test"] * 4)
    table = pd.read_csv(tmp_path / "slides.csv")
    for columns in ({}, {"patient": table["slide"].str.removesuffix(".tif")}):
        table.assign(**columns).to_csv(tmp_path / "slides.csv", index=False)
        done = wsilab("study", path, "--out", tmp_path / "out", "--dry-run")
        assert "Patient 'P01' is in test and train, going by the names P01_A, P01_B" in done.err
        assert "If these are different people" in done.err
    stored = {"P01_B": slide_fingerprint(tmp_path / "P01_B.tif")}
    assert list(still_there(path, stored).slides) == ["P01_B"]  # a study that was made with the leak still opens
    table.assign(patient=range(16)).to_csv(tmp_path / "slides.csv", index=False)
    cohort = Cohort.load(path)
    assert (len({one.patient for one in cohort}), cohort.notes) == (16, ())


def test_our_own_split_keeps_a_group_together(tmp_path):
    plan = planned(paired(tmp_path), tmp_path / "out", "classifier", preset="quick", size=32)
    splits = pd.Series(plan.study.splits).groupby(lambda name: name[:3])
    assert (splits.nunique().max(), set(splits.first())) == (1, {"train", "validation", "test"})
    assert "16 slides are of 8 patient(s): P01 (P01_A, P01_B)" in plan.study.notes[0]
    shown = wsilab("study", tmp_path, "--out", tmp_path / "study", "--dry-run", *options(TINY))
    assert shown.status == 0
    assert "patient of its own" not in shown.out


def test_init_fills_in_the_patients_and_says_so(tmp_path):
    for seed, name in enumerate(["train/P01_A", "train/P02_A", "test/P01_B"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_png(tmp_path / f"{name}.png", noise(16, 16, seed))
    said = wsilab("init", tmp_path).out
    assert pd.read_csv(tmp_path / "slides.csv")["patient"].tolist() == ["P01", "P01", "P02"]
    assert "3 slides are of 2 patient(s)" in said
    assert "of a patient in one split: P01." in said


def test_the_slide_folders_of_patches_group_too(tmp_path):
    for seed, name in enumerate(["train/P01_A", "train/P02_A", "test/P01_B"]):
        (tmp_path / name / "x").mkdir(parents=True)
        write_png(tmp_path / name / "x/1.png", noise(16, 16, seed))
    with pytest.raises(WsilabError, match=r"'P01' has patches in test and train.*P01_B, P01_A are different people"):
        folder_source(tmp_path)
    (tmp_path / "test/P01_B").rename(tmp_path / "train/P01_B")
    assert folder_source(tmp_path).patches["patient"].tolist() == ["P01", "P01", "P02"]
