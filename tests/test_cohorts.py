import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from making import TINY, YAML, blobs, damage_tile, noise, write_cohort, write_png, write_tiff, wsilab
from outline_files import annotation, asap, square
from paper import CANCER
from PIL import Image
from plans import joined, planned

from wsilab import Cohort, Slide, WsilabError, index_patches
from wsilab.cohorts.checks import checked_cohort
from wsilab.views.sheet import overlaid

NAMES, PATIENTS = ["a.1", "a.2", "x", "é y"], ["007", "7", "1e3", "NA"]
CLEAN = """slide,labels,patient,split,mpp
in/a.1.svs,m.png,007,train,0.25
in/a.2.svs,m.png,7,validation,0.5
in/x.ome.tif,none,1e3,test,0.25
in/é y.TIF,m.png,NA,test,0.25
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for number, line in enumerate(CLEAN.splitlines()[1:]):
        write_tiff(tmp_path / line.split(",")[0], noise(64, 64, number))
    write_png(tmp_path / "m.png", blobs(64, 64, side=16))
    (tmp_path / "cohort.yaml").write_text(YAML + "unlabelled: other\n")
    return tmp_path


def load(folder, table=CLEAN):
    (folder / "slides.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    return Cohort.load(folder)


def facts(cohort):
    return [(one.name, one.path, one.labels_path, one.patient, one.split, one.mpp, one.legend) for one in cohort]


def test_names_and_ids_stay_as_they_are(folder):
    assert [(one.name, one.patient) for one in load(folder)] == list(zip(NAMES, PATIENTS, strict=True))
    wsilab("index", folder, "--out", folder / "index.csv", "--size", 16, "--downsample", 1)
    assert pd.read_csv(folder / "index.csv", dtype=str, keep_default_na=False)["patient"].unique().tolist() == PATIENTS


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", ";").replace("0.", "0,"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("0.25", '"0,25"'),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("slide,labels", "Slide,LABELS").replace("train", "Training").replace("none", "None"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        "Lymph nodes; second batch, 2026\n\n" + CLEAN,
        'The "slide" list\nslide\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace("mpp", "mpp;notes").replace("0.5", '0.5;"size 3,"'),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", ",notes\n", 1).replace("0.5\n", '0.5,"two\nlines; more"\n'),
        "\n".join('"' + line.replace(",", '";"') + '"' for line in CLEAN.splitlines()),
    ],
)
def test_a_table_as_spreadsheets_save_it(folder, saved):
    assert facts(load(folder, saved)) == facts(load(folder))


def test_a_workbook(folder):
    clean = facts(load(folder))
    table = pd.read_csv(folder / "slides.csv", dtype={"patient": str}, keep_default_na=False)
    with pd.ExcelWriter(folder / "slides.xlsx") as book:
        pd.DataFrame(["Read me"]).to_excel(book, sheet_name="Notes")
        table.assign(patient=["007", 7, "1e3", "NA"]).to_excel(
            book, sheet_name="Slides", startrow=2, startcol=1, index=False
        )
    (folder / "cohort.yaml").write_text(YAML.replace(".csv", ".xlsx") + "unlabelled: other")
    assert facts(Cohort.load(folder)) == clean


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace(",7,", ",007,"), "'007' is in train and validation"),
        (CLEAN.replace("1e3", "na"), "only in letter case"),
        (CLEAN + "in/../in/a.1.svs,m.png,007,train,1", "2 slides are named 'a.1'"),
        (CLEAN.replace("none", ""), "row 4: `labels` is blank"),
        (CLEAN.replace("none", "lost.xml"), "no file .*lost.xml"),
        (CLEAN.replace("1e3", ""), "`patient` is blank"),
        (CLEAN.replace("validation", "tset"), "`split` is 'tset'"),
        (CLEAN.replace("0.5", "0,5"), "Row 3 has more cells"),
        (CLEAN.replace("0.5", "500"), "`mpp` is '500'"),
        (CLEAN.replace("patient", "Patient_ID"), "none called `patient`"),
        (CLEAN.replace("patient", "Case ID"), "none called `patient`"),
        (CLEAN.replace("mpp", "mpp (µm/px)"), "none called `mpp`"),
        (CLEAN.replace("1e3", "P 1").replace("NA", "P\xa01"), "letter case or spacing"),
        (CLEAN.replace("mpp", "notes").replace("0.5", '"open').replace("test,0.25", 'test,shut"', 1), "swallows"),
        (CLEAN.replace("labels", "mask"), "no `labels` column"),
        (CLEAN.replace("mpp", "split"), "two `split` columns"),
        (CLEAN.replace("slide", "file"), "no header"),
        (CLEAN.replace("none", '"none'), "quote"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.splitlines()[0], "lists no slides"),
        ("", "no header"),
        (CLEAN + "\n" * 100_001, "over 100,000 rows"),
    ],
    ids=lambda value: value[:20] if len(value) < 40 else "",
)
def test_tables_that_are_refused(folder, saved, message):
    with pytest.raises(WsilabError, match=message):
        load(folder, saved)


def test_a_copy_under_another_name(folder):
    shutil.copy(folder / "in/a.1.svs", folder / "in/x.ome.tif")
    with pytest.raises(WsilabError, match=r"a\.1\.svs, x\.ome\.tif are copies"):
        load(folder)


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff---\r\nSlides: .\\slides.csv\r\nClasses:\r\n  Normal: 1\r\n  Cancer:\r\n  - '2'\r\n"
        "  Other: [0, ]\r\nignore: 9\r\nunlabelled: Other",
        "{slides: slides.csv, classes: {other: 0, cancer: 2, normal: 1}, ignore: [9], mpp: ,"
        " unlabelled: {tissue: other, glass: other}}",
    ],
)
def test_yaml_as_people_type_it(folder, typed):
    clean = facts(load(folder))
    (folder / "cohort.yaml").write_bytes(typed.encode())
    assert facts(Cohort.load(folder)) == clean


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (YAML + "unlabeled: other", "Did you mean 'unlabelled'"),
        (YAML + "unlabelled: norml", "Did you mean 'normal'"),
        (YAML + "unlabelled: {tissue: normal}", "glass"),
        (YAML.replace("  other", "\tother"), "line 3.*tabs"),
        (YAML.replace("  normal", "  cancer"), "line 5: 'cancer' is given twice"),
        (YAML.replace("  normal", "normal"), "no key 'normal'"),
        (YAML.replace("[9]", "[2]"), "both `cancer` and `ignore`"),
        (YAML.replace("[9]", "[[300, 0, 0]]"), "`ignore`"),
        (YAML.replace("slides.csv", "other.csv"), "no such file"),
        ("classes: {a: 1}", "`slides` is missing"),
        ("slide,labels", "name: value"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("a: &a [*a]", "nested too deeply"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=lambda value: value[-20:],
)
def test_yaml_that_is_refused(folder, typed, message):
    (folder / "cohort.yaml").write_text(typed)
    with pytest.raises(WsilabError, match=message):
        load(folder)


def test_two_scanners_meet_at_one_scale(tmp_path):
    mask = blobs(128, 128, side=16)
    path = write_cohort(
        tmp_path, {"fine": mask.repeat(2, 0).repeat(2, 1), "a": mask, "b": mask}, yaml=YAML + "mpp: 0,5"
    )
    write_tiff(tmp_path / "fine.tif", noise(256, 256), mpp=0.25)
    index = index_patches(Cohort.load(path), size=16, stride=16, downsample=2)
    fine, coarse = (index[index["slide"] == name] for name in ("fine", "a"))
    assert fine["cancer_pixels"].tolist() == coarse["cancer_pixels"].tolist()
    assert fine["x"].tolist() == (2 * coarse["x"]).tolist()
    path.write_text(YAML)
    with pytest.raises(WsilabError, match="No µm/px is known for a, b"):
        checked_cohort(path)


@pytest.mark.parametrize("command", [["check"], ["study", "--out", "unused", "--dry-run"]])
def test_every_problem_is_reported_at_once(tmp_path, command):
    path = write_cohort(tmp_path, {name: blobs(96, 96) for name in "abcde"})
    (tmp_path / "a_mask.png").unlink()
    write_png(tmp_path / "b_mask.png", blobs(96, 96, values=(0, 7)))
    write_png(tmp_path / "c_mask.png", blobs(96, 30))
    (tmp_path / "d.tif").write_bytes((tmp_path / "d.tif").read_bytes()[:900])
    done = wsilab(*command, path)
    assert done.status == 1
    for words in ("has 4 problems", "a_mask.png", "does not name 7", "another shape", "d.tif is cut short"):
        assert words in done.err


def test_check_summarises_and_remarks(tmp_path):
    half = np.uint8([[0, 2]]).repeat(64, 0).repeat(64, 1)
    path = write_cohort(
        tmp_path, {"a": half, "b": half * 0 + 1, "c": half * 0 + 9}, ["train", "train", "test"], mpp=0.5
    )
    damage_tile(tmp_path / "b.tif", 1)
    done = wsilab("check", path, "--sheet", tmp_path / "sheet.pdf")
    assert done.status == 0
    assert ["train", "2", "2", "1", "25.0", "25.0", "50.0", "0.0"] in [line.split() for line in done.out.splitlines()]
    assert "count as unknown: b." in done.out
    assert "`unlabelled`): c." in done.out
    assert (tmp_path / "sheet.pdf").read_bytes().startswith(b"%PDF")
    assert "own files" in wsilab("check", path, "--sheet", tmp_path / "a_mask.png").err


def test_deep_finds_damage_that_only_full_resolution_has(tmp_path):
    path = write_cohort(tmp_path, {"a": blobs(8192, 64)})
    write_tiff(tmp_path / "a.tif", noise(8192, 64), noise(4096, 32), compression="zlib")
    damage_tile(tmp_path / "a.tif", 100)
    assert ["Damaged" in wsilab("check", path, *deep).out for deep in ([], ["--deep"])] == [False, True]


def test_the_sheet_draws_labels_where_they_are(tmp_path):
    mask = np.zeros((600, 2048), np.uint8)
    mask[200:400, 1200:1600] = 2
    edge = (overlaid(Cohort.load(write_cohort(tmp_path, {"a": mask}))["a"]) == (213, 94, 0)).all(axis=-1)
    assert [*np.argwhere(edge).min(axis=0), *np.argwhere(edge).max(axis=0)] == [50, 300, 99, 399]


def table_of(folder):
    return pd.read_csv(folder / "slides.csv", dtype=str, keep_default_na=False).set_index("slide")


def files(folder, slides, labels):
    for number, name in enumerate([*slides, *labels]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = noise(64, 64, number) if name in slides else labels[name]
        (folder / name).write_text(content) if isinstance(content, str) else Image.fromarray(content).save(
            folder / name
        )


def test_init_lists_what_it_finds_and_guesses_nothing(tmp_path):
    odd = 'Tumour: "big" #1'
    outline = asap(annotation(odd.replace('"', "&quot;"), square(0, 0, 9)))
    binary = 255 * (blobs(64, 64, side=8) == 2).astype(np.uint8)
    files(tmp_path, ["=a.png", "normal_1.png", "c.png"], {"masks/=A.png": binary, "c.xml": outline, "d.xml": outline})
    done = wsilab("init", tmp_path)
    for words in ("Mask values: 0, 255", odd, "match no slide: d.xml", "no label file was found for normal_1"):
        assert words in done.out
    assert table_of(tmp_path)["labels"].tolist() == ["masks/=A.png", "c.xml", ""]
    assert "has 3 problems" in wsilab("check", tmp_path).err

    draft = (tmp_path / "cohort.yaml").read_text()
    quoted = draft.split("Found outline name ")[1].split(": in 1")[0]
    edited = draft.replace("# unlabelled", "unlabelled").replace("cancer: []", f"cancer: [255, {quoted}]")
    (tmp_path / "cohort.yaml").write_text(edited)
    (tmp_path / "slides.csv").write_text((tmp_path / "slides.csv").read_text().replace(".png,,", ".png,none,"))
    assert [one.holds("cancer") for one in checked_cohort(tmp_path)] == [True, True, False]

    assert "already holds" in wsilab("init", tmp_path).err
    assert (tmp_path / "cohort.yaml").read_text() == edited
    assert wsilab("init", tmp_path, "--out", tmp_path / "again").status == 0
    assert table_of(tmp_path / "again").index[0] == "../=a.png"


@pytest.mark.parametrize(
    "reference",
    ["test_001,Tumor,IDC,Macro\ntest_002,Normal,DCIS,None", "image,type,class,center\ntest_002.tif,normal,negative,0"],
)
def test_init_knows_camelyon16(tmp_path, reference):
    names = ["normal_001", "test_001", "test_002", "test_003", "tumor_001", "tumor_010"]
    outline = asap(annotation("_0", square(0, 0, 40)), annotation("_2", square(10, 10, 10)))
    labels = {f"annotations/{name}.xml": outline for name in ("test_001", "tumor_001", "tumor_010")}
    files(
        tmp_path,
        [*(f"images/{name}.tif" for name in names), "background_tissue/tumor_001_tissue.tif"],
        {**labels, "masks/tumor_001_mask.tif": blobs(64, 64, side=8), "reference.csv": reference},
    )
    assert "of CAMELYON16" in wsilab("init", tmp_path).out
    assert table_of(tmp_path)[["labels", "split", "complete"]].to_numpy().tolist() == [
        ["none", "train", "true"],
        ["annotations/test_001.xml", "test", "true"],
        ["none", "test", "true"],
        ["", "test", "true"],
        ["masks/tumor_001_mask.tif", "train", "true"],
        ["annotations/tumor_010.xml", "train", "false"],
    ]
    table_of(tmp_path).drop("images/test_003.tif").to_csv(tmp_path / "slides.csv")
    assert (checked_cohort(tmp_path)["test_001"].classes(0, 0, 64, 64) == CANCER).sum() == 1500


def test_init_knows_camelyon17(tmp_path):
    names = ["patient_004_node_0", "patient_004_node_4", "patient_100_node_1"]
    outline = asap(annotation("metastases", square(0, 0, 40)), annotation("normal", square(10, 10, 10)))
    files(tmp_path, [f"images/{name}.tif" for name in names], {f"annotations/{name}.xml": outline for name in names})
    wsilab("init", tmp_path)
    cohort = checked_cohort(tmp_path)
    assert [(one.patient, one.split) for one in cohort] == [("patient_004", "train")] * 2 + [("patient_100", "test")]
    assert cohort[names[0]].legend.cut_out == ("normal",)


def test_init_takes_one_file_of_a_dicom_slide(data, tmp_path):
    wsilab("init", data / "formats/slides/dicom", "--out", tmp_path)
    assert table_of(tmp_path)["patient"].tolist() == ["boxes_0", "sm_image"]


def test_init_on_real_nodes_gives_the_same_index(data, tmp_path):
    for name in ("images", "masks"):
        shutil.copytree(data / "nodes" / name, tmp_path / name)
    wsilab("init", tmp_path)
    drafted, given = (
        index_patches(Cohort.load(path), size=64, stride=32, downsample=1)
        .astype({"slide": str})
        .set_index("slide")
        .sort_index(kind="stable")
        for path in (tmp_path, data / "nodes")
    )
    pd.testing.assert_frame_equal(drafted.drop("tumor_010"), given.drop("tumor_010"))
    assert [one.name for one in Cohort.load(tmp_path) if not one.complete] == ["tumor_010"]
    assert drafted.loc["tumor_010", "normal_pixels"].sum() == 0


def test_init_takes_nobody_elses_slides_for_camelyon(tmp_path):
    files(tmp_path, ["train_images/normal_001.png", "slides_and_masks/tumor_010.png"], {"tumor_010.xml": asap()})
    assert "CAMELYON" not in wsilab("init", tmp_path).out
    assert table_of(tmp_path)[["labels", "split"]].to_numpy().tolist() == [["tumor_010.xml", ""], ["", "train"]]


def test_a_jpeg_cut_short_is_named_as_such(tmp_path):
    path = write_cohort(tmp_path, {"a": blobs(96, 96)}, mpp=1)
    (tmp_path / "b.jpg").write_bytes(write_png(tmp_path / "b.jpg", noise(96, 96)).read_bytes()[:2000])
    (tmp_path / "slides.csv").write_text("slide,labels\na.tif,a_mask.png\nb.jpg,none")
    done = wsilab("check", path)
    assert "b.jpg is damaged or cut short" in done.err
    assert "µm/px" not in done.err


def test_slides_of_one_tcga_patient_cannot_lie_in_two_splits(tmp_path):
    masks = {f"TCGA-EJ-5519-01Z-00-DX{number}": np.ones((32, 32), np.uint8) for number in (1, 2)}
    with pytest.raises(WsilabError, match="Patient 'TCGA-EJ-5519' is in test and train"):
        Cohort.load(write_cohort(tmp_path, masks, ["train", "test"]))


def test_a_cancer_free_test_slide_that_is_all_unknown_is_refused(tmp_path):
    cohort = write_cohort(tmp_path, {f"s{n}": blobs(96, 96, n) for n in range(4)}, ["train"] * 3 + ["test"])
    (tmp_path / "slides.csv").write_text((tmp_path / "slides.csv").read_text().replace("s3_mask.png", "none"))
    assert "nothing there could be scored" in wsilab("study", cohort, "--out", tmp_path / "out", "--dry-run").err


def test_a_copy_with_other_tags_is_still_a_copy(tmp_path):
    cohort = write_cohort(tmp_path, {"a": blobs(96, 96), "b": blobs(96, 96)}, ["train", "test"])
    assert wsilab("check", cohort).status == 0
    write_tiff(tmp_path / "b.tif", Slide(tmp_path / "a.tif").read(0, 0, 96, 96), description="de-identified")
    assert "a.tif, b.tif have the same pixels" in wsilab("check", cohort).err
    (tmp_path / "slides.csv").write_text("slide,labels,split\na.tif,a_mask.png,train\nb.tif,b_mask.png,train")
    assert "Slides with the same pixels: a = b." in wsilab("check", cohort).out


def copied_training_slides(folder):
    """Write five training slides, each under three names with other tags, and a test slide."""
    masks = {name: blobs(240, 200, number) for number, name in enumerate("abcdet")}
    cohort = write_cohort(folder, masks, ["train"] * 5 + ["test"])
    with (folder / "slides.csv").open("a") as table:
        for name, copy in product("abcde", "xy"):
            write_tiff(
                folder / f"{name}{copy}.tif", Slide(folder / f"{name}.tif").read(0, 0, 240, 200), description=copy
            )
            table.write(f"{name}{copy}.tif,{name}_mask.png,train\n")
    return cohort


def test_copies_among_the_training_slides_are_held_out_together(tmp_path):
    cohort = copied_training_slides(tmp_path)
    study = planned(cohort, tmp_path / "study", **TINY).study
    classifier = planned(cohort, tmp_path / "classifier", "classifier", preset="quick", size=16).study
    for splits in (pd.Series(study.splits), pd.Series(classifier.splits)):
        assert set(splits) == {"train", "validation", "test"}
        assert splits.groupby(lambda name: name[0]).nunique().max() == 1


def test_a_study_that_parted_copies_takes_no_new_runs(tmp_path):
    cohort = copied_training_slides(tmp_path)
    study = joined(cohort, tmp_path / "study", **TINY).study
    parted = study.model_copy(update={"splits": study.splits | {"a": "train", "ax": "validation"}})
    parted.save(tmp_path / "study" / "study.json")
    with pytest.raises(WsilabError, match="a, ax, ay have the same pixels and lie in two splits"):
        planned(cohort, tmp_path / "study", **TINY)
