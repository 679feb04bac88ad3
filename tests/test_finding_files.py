import errno
import os
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from making import YAML, blobs, noise, write_cohort, wsilab
from outline_files import annotation, asap, feature, qupath, square
from PIL import Image
from plans import patches_of, planned

from wsilab import Cohort, WsilabError
from wsilab.cohorts.checks import checked_cohort
from wsilab.cohorts.pairing import pair_files
from wsilab.patches.sources import folder_source
from wsilab.views.sheet import save_sheet

MASK = blobs(64, 64, side=8)
COLOURED = np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])[MASK]
FLAT = np.full((64, 64, 3), 200, np.uint8)
OUTLINE = asap(annotation("metastases", square(0, 0, 40)))
NFD, LATIN = unicodedata.normalize("NFD", "Müller"), "M\udcfcller"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not keep such names apart")


def lay_out(folder, files):
    """Write text, pixels or, for None, a slide of noise."""
    for number, (name, content) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            pixels = noise(64, 64, number) if content is None else content
            Image.fromarray(pixels).save(folder / name, "TIFF" if name.endswith(".svs") else None)


def table_of(folder):
    return pd.read_csv(folder / "slides.csv", dtype=str, keep_default_na=False)


@pytest.mark.parametrize(
    ("slides", "labels"),
    [
        ({"01.svs": None}, {"01_viable.tif": MASK, "01_whole.tif": MASK}),
        ({"01.svs": None}, {"01_annotation_tumor.tif": MASK}),
        ({"01.tif": None}, {"masks/01_viable.tif": MASK}),
        ({"data_01.svs": None}, {"mask_img_l2/data_01_l2_annotation_tumor.tif": MASK}),
        ({"data_01.svs": None}, {"data_01_l2_annotation_tumor.tif": MASK}),
        ({"01.tif": None}, {"mask_01.png": MASK}),
        ({"01.tif": None}, {"01-Tumor Area.png": COLOURED}),
        ({"01.tif": None}, {"01_mask_v2.png": MASK}),
        ({"01.tif": None}, {"01_tumor.xml": OUTLINE}),
        ({"b [x=0,y=0].tif": FLAT}, {"b [x=0,y=0].png": MASK}),
        ({"b.jpg": None}, {"b.png": COLOURED}),
        ({"b.png": None}, {"b.tif": MASK}),
        ({"rgb/b.png": None}, {"tumour/b.png": MASK}),
        ({"Müller.tif": None}, {f"{NFD}.xml": OUTLINE}),
        ({f"{NFD}.tif": None}, {"MÜLLER_mask.png": MASK}),
        ({"a.svs": None}, {"a.geojson.gz": ""}),
        ({"a.svs": None}, {"a.svs.zip": ""}),
        ({"wsi-level-annotations/images/1B.tif": FLAT}, {"wsi-level-annotations/tissue-masks/1B.tif": MASK}),
        ({"tumour-annotations/a.tif": FLAT}, {"tumour-annotations/a_mask.png": MASK}),
        ({"tumour-annotations/a.tif": None}, {"tumour-annotations/masks/a.png": COLOURED}),
        ({"annotations/a.svs": None}, {"annotations/a.xml": OUTLINE}),
        ({"images/a.tif": None}, {"masks/train_images/a.png": MASK}),
    ],
)
def test_a_slide_gets_its_label_files(tmp_path, slides, labels):
    lay_out(tmp_path, slides | labels)
    [one], orphans = pair_files(tmp_path)
    assert [one.slide, *one.masks, *one.outlines] == [tmp_path / name for name in slides | labels]
    assert orphans == []


def test_other_slides_and_their_labels_are_not_taken_for_a_slides_labels(tmp_path):
    slides = {"P01.tif": None, "P01_left.tif": None, "P01_grey.tif": noise(64, 64)[..., 0], "P02.tif": None}
    lost = {"P01_2.xml": OUTLINE, "annotations/P09.png": COLOURED, "masks/P01_B.png": MASK}
    lay_out(tmp_path, slides | lost | {"P02.xml": OUTLINE, "P02.zip": "", "P02_tissue.png": MASK})
    found, orphans = pair_files(tmp_path)
    assert {one.slide.name: one.labels for one in found} == dict.fromkeys(slides) | {"P02.tif": tmp_path / "P02.xml"}
    assert orphans == [tmp_path / name for name in lost]


def test_label_files_that_give_way_to_a_plainer_one_are_told_so(tmp_path):
    masks = ["01_viable.tif", "01_whole.tif", "mask_img_l2/01_l2_annotation_tumor.tif"]
    lay_out(tmp_path, {"01.svs": None, "01.xml": OUTLINE, "mask_img_l2/02_l2.tif": MASK} | dict.fromkeys(masks, MASK))
    said = wsilab("init", tmp_path).out
    assert table_of(tmp_path)["labels"].tolist() == ["01.xml"]
    assert f"one of a plainer name was used: {', '.join(masks)}." in said
    assert "match no slide: mask_img_l2/02_l2.tif." in said


@pytest.mark.parametrize("form", ["{split}/{kind}/1.png", "{kind}/{split}/1.png"])
def test_slides_of_one_name_get_their_nearest_labels_and_must_be_renamed(tmp_path, form):
    slides = [form.format(split=split, kind="images") for split in ("test", "train", "valid")]
    masks = [form.format(split=split, kind="masks") for split in ("test", "train")]
    lay_out(tmp_path, dict.fromkeys(slides) | dict.fromkeys(masks, MASK))
    said = wsilab("init", tmp_path).out
    assert table_of(tmp_path)["labels"].tolist() == [*masks, ""]
    assert f"rename the slides that share a name, and their label files: {', '.join(slides)}." in said
    assert "choose among" not in said
    assert "in one split" not in said


def test_every_file_is_used_or_listed_and_thousands_take_a_few_lines(tmp_path):
    others = ["b.vsi", "d.isyntax", "a.ndpa", "more.zip", "lost.xml", "corrections/a.geojson", ".a.tif", "a_old.xml"]
    others += [f"notes/{number}.txt" for number in range(2000)]
    lay_out(tmp_path, {"a.tif": None, "a_mask.png": MASK, **dict.fromkeys(others, "")})
    said = wsilab("init", tmp_path).out
    assert all(name in said for name in others[:8])
    assert "b.vsi. Convert them to OME-TIFF" in said
    assert "and 1,988 more" in said
    assert len(said) < 2000
    assert sorted(pd.read_csv(tmp_path / "slides.passed-over.csv")["file"]) == sorted(others)


def test_a_folder_of_only_unreadable_slides_gets_the_remedy(tmp_path):
    lay_out(tmp_path, {"d.isyntax": ""})
    assert "d.isyntax. Export them" in wsilab("init", tmp_path).err


@pytest.mark.parametrize("count", [1, 5])
def test_our_own_pictures_are_no_slides(tmp_path, count):
    cohort = Cohort.load(write_cohort(tmp_path, {f"s{number}": MASK for number in range(count)}))
    for name in ("x.png", "y.jpg", "s0_labels.png"):
        save_sheet(cohort, tmp_path / name)
    lay_out(tmp_path, {"study.json": "{}", "figures/roc.png": None, "runs/a/maps/s0.tif": None})
    Image.fromarray(noise(900, 64)).save(tmp_path / "z.jpg", dpi=(150, 150))
    said = wsilab("init", tmp_path, "--out", tmp_path / "again").out
    assert table_of(tmp_path / "again")["patient"].tolist() == [*cohort.slides, "z"]
    assert "written by wsilab: s0_labels.png, study.json, x.png, y.jpg, figures/roc.png" in said


@pytest.mark.parametrize(("name", "line"), [("ROI", 'roi: ["ROI"]  #'), ("box", "# roi: []  #")])
def test_the_draft_offers_roi(tmp_path, name, line):
    lay_out(tmp_path, {"a.tif": None, "a.xml": asap(annotation(name, square(0, 0, 40)))})
    said = wsilab("init", tmp_path).out
    assert f"\n{line}" in (tmp_path / "cohort.yaml").read_text(encoding="utf-8")
    assert ("say what these mean" in said) == (name == "box")


@pytest.mark.parametrize(
    ("file", "header", "end"), [("stages.csv", "patient,stage,center", ",0"), ("stage_labels.csv", "patient,stage", "")]
)
def test_camelyon17_as_published_passes_check(tmp_path, file, header, end):
    stages = dict(enumerate(["negative", "macro", "itc", "micro", "itc", "negative", "micro"]))
    rows = [header, f"patient_004.zip,pN1{end}", *(f"patient_004_node_{n}.tif,{one}{end}" for n, one in stages.items())]
    files = {f"images/patient_004_node_{node}.tif": None for node in stages} | {"images/patient_100_node_0.tif": None}
    files |= {f"annotations/patient_004_node_{node}.xml": OUTLINE for node in (1, 2)}
    files |= {"masks/patient_004_node_1_mask.tif": MASK}
    files |= {f"masks/patient_004_node_{node}_mask.tif": MASK % 2 for node in (5, 6)}
    files |= {file: "\n".join(rows), "submission_example.csv": "patient_004_node_3.tif,negative"}
    lay_out(tmp_path, files)
    said = wsilab("init", tmp_path).out
    assert [(one.name[-1], one.holds("cancer"), one.complete) for one in checked_cohort(tmp_path)] == [
        ("0", False, True),
        ("1", True, True),
        ("2", True, False),
        ("5", False, True),
    ]
    assert "test set, which is unlabelled: images/patient_100_node_0.tif." in said
    assert f"no label file marks: {', '.join(f'images/patient_004_node_{node}.tif' for node in (3, 4, 6))}." in said
    assert "To do" not in said


def test_camelyon17_without_its_stages_declares_no_node_cancer_free(tmp_path):
    lay_out(tmp_path, {"patient_004_node_0.tif": None})
    assert "stages.csv" in wsilab("init", tmp_path).out
    assert table_of(tmp_path)["labels"].tolist() == [""]


@on_linux
def test_a_table_finds_its_files_in_either_unicode_form(tmp_path):
    lay_out(tmp_path, {f"Müller/{NFD}.tif": None, f"{NFD}/Müller.png": MASK, "cohort.yaml": YAML})
    (tmp_path / "slides.csv").write_text(f"slide,labels\nMüller/Müller.tif,{NFD}/{NFD}.png")
    assert [one.holds("cancer") for one in checked_cohort(tmp_path)] == [True]


def test_a_spreadsheets_no_break_space_finds_the_file(tmp_path):
    path = write_cohort(tmp_path, {"a b": MASK})
    (tmp_path / "slides.csv").write_text("slide,labels\na\xa0b.tif,a\xa0b_mask.png", encoding="utf-8")
    assert list(Cohort.load(path).slides) == ["a b"]


@on_linux
def test_names_in_latin_1_get_a_remedy(tmp_path):
    lay_out(tmp_path, {"a.tif": None, f"{LATIN}.tif": None, f"{LATIN}/x/1.png": None})
    assert r"UTF-8: M\xfcller.tif, M\xfcller/x/1.png. Rename" in wsilab("init", tmp_path).out
    (tmp_path / "slides.csv").write_text("slide,labels\nMüller.tif,none")
    assert r"M\xfcller.tif is not UTF-8. Rename" in wsilab("check", tmp_path).err
    refusal = wsilab("init", tmp_path / LATIN, "--out", tmp_path / "out").err
    assert r"M\xfcller/x/1.png is not UTF-8" in refusal
    assert "Rename" in refusal
    assert wsilab("init", tmp_path / LATIN).status == 0
    with pytest.raises(WsilabError, match="names that are not UTF-8"):
        folder_source(tmp_path)


@pytest.mark.parametrize(
    "name", ["Müller.json", "Müller.tif.geojson", "MÜLLER.GeoJSON", f"{NFD}.geojson", "Müller.xml"]
)
def test_corrections_are_found_under_any_outline_name(tmp_path, name):
    path = write_cohort(tmp_path, {"Müller": MASK * 0})
    shape = asap(annotation("cancer", square(0, 0, 9))) if "xml" in name else qupath(feature("cancer", square(0, 0, 9)))
    lay_out(tmp_path, {f"corrections/{name}": shape, "corrections/other.zip": ""})
    cohort = Cohort.load(path)
    assert cohort["Müller"].holds("cancer")
    assert "Corrections that match no slide: other.zip." in wsilab("check", cohort.path).out
    lay_out(tmp_path, {"corrections/Müller.geojson.gz": ""})
    with pytest.raises(WsilabError, match="several files for Müller"):
        Cohort.load(path)


def test_a_named_folder_of_corrections_must_exist(tmp_path):
    path = write_cohort(tmp_path, {"a": MASK}, yaml=YAML + "corrections: fixs")
    assert "fixs. If it is a new one, create it." in wsilab("check", path).err
    (tmp_path / "fixes").mkdir()
    assert "Did you mean 'fixes'?" in wsilab("check", path).err
    (tmp_path / "fixs").mkdir()
    assert Cohort.load(path)["a"].corrections_path == tmp_path / "fixs/a.geojson"


@pytest.mark.parametrize("name", ["correction", pytest.param("Corrections", marks=on_linux), "corections"])
def test_corrections_in_a_misspelt_default_folder_are_refused(tmp_path, name):
    path, shape = write_cohort(tmp_path, {"a": MASK * 0}), qupath(feature("cancer", square(0, 0, 9)))
    lay_out(tmp_path, {f"{name}/other.geojson": shape, "corrections_unused/a.geojson": shape})
    assert not Cohort.load(path)["a"].holds("cancer")
    lay_out(tmp_path, {f"{name}/A.json": shape})
    for _ in ("without the default folder", "with it"):
        with pytest.raises(WsilabError, match=f"{name} holds A.json.*add `corrections: {name}`"):
            Cohort.load(path)
        (tmp_path / "corrections").mkdir(exist_ok=True)
    path.write_text(f"{YAML}corrections: {name}")
    assert Cohort.load(path)["a"].holds("cancer")


def test_label_files_may_lie_in_a_folder_named_like_the_corrections(tmp_path):
    lay_out(tmp_path, {"a.tif": None, "correction/a.xml": OUTLINE, "cohort.yaml": YAML})
    (tmp_path / "slides.csv").write_text("slide,labels\na.tif,correction/a.xml")
    assert Cohort.load(tmp_path)["a"].corrections_path == tmp_path / "corrections/a.geojson"


def test_a_label_file_is_not_its_own_correction(tmp_path):
    lay_out(tmp_path, {"a.tif": None, "a.xml": OUTLINE, "slides.csv": "slide,labels\na.tif,a.xml"})
    (tmp_path / "cohort.yaml").write_text(YAML + "corrections: .")
    assert Cohort.load(tmp_path)["a"].corrections_path == tmp_path / "a.geojson"


def patches(folder, sizes):
    lay_out(folder, {f"{n % 5}/{n // 5 % 2}/{n}.png": noise(*size, n) for n, size in enumerate(sizes)})
    return folder


def test_patches_that_an_edge_cut_short_are_left_out_and_counted(tmp_path):
    folder = patches(tmp_path / "in", [(50, 13), (7, 50), (26, 26), *[(50, 50)] * 37])
    plan = planned(folder, tmp_path / "out", "classifier", preset="quick")
    assert (plan.study.settings.size, len(patches_of(plan))) == (50, 37)
    assert plan.study.notes[0].startswith("3 of 40 patches are narrower than 50 px")


@pytest.mark.parametrize("odd", [[(32, 32)], [(64, 64)], [(51, 50)], [(50, 40)] * 11, [(32, 32)] * 3 + [(50, 9)]])
def test_really_mixed_sizes_are_refused(tmp_path, odd):
    with pytest.raises(WsilabError, match=r"squares of one size.*40 of 50 x 50"):
        folder_source(patches(tmp_path, [(50, 50)] * 40 + odd))


def test_a_class_of_only_narrow_patches_is_refused(tmp_path):
    lay_out(patches(tmp_path, [(50, 50)] * 10), {"0/rare/1.png": noise(50, 40)})
    with pytest.raises(WsilabError, match="squares of one size"):
        folder_source(tmp_path)


def test_the_published_idc_patches(data, tmp_path):
    shutil.unpack_archive(data / "idc/patches.zip", tmp_path)
    source = folder_source(tmp_path)
    assert (source.size, len(source.patches), source.patches["patient"].nunique()) == (50, 6917, 186)
    assert source.notes[0].startswith("60 of 6,977")


def failing(monkeypatch, owner, function, name):
    real = getattr(owner, function)

    def call(path, *arguments, **options):
        if Path(path).name == name:
            raise OSError(errno.EIO, "Input/output error", str(path))
        return real(path, *arguments, **options)

    monkeypatch.setattr(owner, function, call)


@pytest.mark.parametrize(("owner", "function", "name"), [(os, "scandir", "3"), (Path, "open", "3.png")])
def test_a_failed_read_drops_no_slide_or_patch(tmp_path, monkeypatch, owner, function, name):
    patches(tmp_path, [(16, 16)] * 10)
    failing(monkeypatch, owner, function, name)
    with pytest.raises(OSError, match="Input/output error"):
        folder_source(tmp_path)
    assert "Input/output error" in wsilab("init", tmp_path).err
    assert not (tmp_path / "slides.csv").exists()


@on_linux
def test_a_link_to_a_folder_that_is_gone_is_no_empty_folder(tmp_path):
    (patches(tmp_path, [(16, 16)] * 10) / "7").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError):
        folder_source(tmp_path)


@pytest.mark.parametrize(
    ("function", "name"), [("iterdir", "corrections"), ("stat", "a_mask.png"), ("open", "slides.xlsx")]
)
def test_a_failed_read_of_a_cohort_keeps_its_cause(tmp_path, monkeypatch, function, name):
    path = write_cohort(tmp_path, {"a": MASK}, yaml=YAML.replace(".csv", ".xlsx"))
    table_of(tmp_path).to_excel(tmp_path / "slides.xlsx", index=False)
    failing(monkeypatch, Path, function, name)
    with pytest.raises(OSError, match="Input/output error"):
        Cohort.load(path)


def test_a_workbook_that_is_cut_short_is_damaged(tmp_path):
    path = write_cohort(tmp_path, {"a": MASK}, yaml=YAML.replace(".csv", ".xlsx"))
    table_of(tmp_path).to_excel(tmp_path / "slides.xlsx", index=False)
    os.truncate(tmp_path / "slides.xlsx", 500)
    assert "slides.xlsx is damaged or cut short" in wsilab("check", path).err
