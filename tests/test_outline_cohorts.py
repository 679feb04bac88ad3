"""Outline files as a cohort reads them: ImageScope's names, `roi`, archives, corrections and what `check` says."""

import errno
import gzip
import io
import shutil
import tracemalloc
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from making import stained, write_png, write_tiff, wsilab
from outline_files import annotation, asap, box, feature, imagescope, layer, qupath, region, saved, square
from paper import CANCER, NORMAL, OTHER

from wsilab import Cohort, WsilabError, read_annotations
from wsilab.core.errors import DamagedError
from wsilab.core.files import digest
from wsilab.labels import formats
from wsilab.labels.classes import Legend
from wsilab.labels.corrections import correct, restore_corrections, stored_corrections
from wsilab.labels.geojson import is_predicted, write_geojson
from wsilab.patches.windows import areas_of
from wsilab.slides.raster import UNKNOWN

CLASSES = "classes: {other: [], cancer: [Tumor, 2], normal: [Normal]}\n"
ROI = CLASSES + "roi: [roi]\nunlabelled: normal\n"
A, B, C = square(0, 0, 10), square(20, 0, 20), square(50, 0, 30)
TUMOUR = qupath(feature("Tumor", A))


@pytest.fixture
def slide(tmp_path):
    """Make a cohort of one slide, 100 px a side, with tissue on its left half."""

    def make(labels, yaml=CLASSES):
        write_tiff(tmp_path / "a.tif", stained(np.uint8([[1, 0]]).repeat(100, 0).repeat(50, 1)), mpp=4)
        if isinstance(labels, np.ndarray):
            name = write_png(tmp_path / "a_mask.png", labels).name
        else:
            name = saved(tmp_path, labels).name if labels else "none"
        (tmp_path / "slides.csv").write_text(f"slide,labels\na.tif,{name}\n")
        (tmp_path / "cohort.yaml").write_text(f"slides: slides.csv\n{yaml}")
        return Cohort.load(tmp_path)["a"]

    return make


def counts(labelled):
    numbers, pixels = np.unique(labelled.classes(0, 0, *labelled.slide.size), return_counts=True)
    return dict(zip(numbers.tolist(), pixels.tolist(), strict=True))


def checked(folder):
    done = wsilab("check", folder)
    assert done.status == 0, done.err
    return done.out


def zipped(files, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize(
    ("folder", "cancer"),
    [("tumour-overhangs-tissue", 10_000), ("roi-box-erases-outlines", 2750), ("imagescope-negative-layer", 9100)],
)
def test_files_that_were_misread(data, folder, cancer):
    assert counts(Cohort.load(data / "misread" / folder)["a"])[CANCER] == cancer


def two(name, first, second, **options):
    return [layer(name, region(A, **first), region(B, **second), **options)]


LAYOUTS = {
    "named layers": [layer("Normal", region(A, text="1")), layer("Tumor", region(B, text="look again"))],
    "texts": two("", {"text": "Normal"}, {"text": "Tumor"}),
    "attributes": two("", {"values": ["Normal"]}, {"values": ["Tumor"]}),
    "an attribute and a text": two("", {"values": ["Normal"]}, {"text": "Tumor"}),
    "attributes and notes": two("", {"values": ["Normal"], "text": "x"}, {"values": ["Tumor"], "text": "y"}),
    "attributes and measurements": two("", {"values": ["0.5", "Normal"]}, {"values": ["12", "Tumor"]}),
    "texts and an author": two("", {"values": ["JS"], "text": "Normal"}, {"values": ["JS"], "text": "Tumor"}),
    "texts in a named layer": two("Dr Lee", {"text": "Normal"}, {"text": "Tumor"}),
    "attributes in a named layer": two("Dr Lee", {"values": ["Normal"]}, {"values": ["Tumor"]}),
    "texts in numbered layers": [layer("Layer 1", region(A, text="Normal")), layer("Layer 2", region(B, text="Tumor"))],
    "texts in a described layer": two("", {"text": "Normal"}, {"text": "Tumor"}, attribute=("Description", "Final")),
    "descriptions": [
        layer("", region(A), attribute=("Description", "Normal")),
        layer("", region(B), attribute=("Description", "Tumor")),
    ],
    "names of attributes": [
        layer("", region(A), attribute=("Normal", "")),
        layer("", region(B), attribute=("Tumor", ""), colour=255),
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_imagescope_classes_stay_apart(slide, layout):
    labelled = slide(imagescope(*LAYOUTS[layout]))
    assert counts(labelled) == {NORMAL: 100, CANCER: 400, UNKNOWN: 9500}
    areas = {name: shape.area for name, shape in read_annotations(labelled.labels_path).items()}
    assert areas == {"Normal": 100, "Tumor": 400}


BY_COLOUR = 'classes: {other: [], cancer: ["#00ff00", Tumor], normal: ["#ff0000", Normal]}'


@pytest.mark.parametrize(
    "green",
    [
        [layer("", region(A), region(B))],
        [layer("", region(A), region(B), attribute=("CaP", ""))],
        [layer("", region(A), region(B), attribute=("Description", "Carcinoma"))],
        two("", {"values": ["Invasive"]}, {"values": ["invasive"]}),
        two("", {"values": ["0.25"]}, {"values": ["7", "9"]}),
        two("", {"text": "1"}, {"text": "2"}),
        two("Tumor", {"text": "first focus"}, {"text": "second focus"}),
    ],
)
def test_a_cohort_may_list_a_colour_or_a_layer_that_holds_one_class(slide, green):
    red = layer("", region(C, text="1" if 'Text="1"' in green[0] else ""), colour=255)
    assert counts(slide(imagescope(*green, red), BY_COLOUR)) == {CANCER: 500, NORMAL: 900, UNKNOWN: 8600}


@pytest.mark.parametrize(
    "layers",
    [
        two("", {"values": ["Benign"]}, {"values": ["Invasive"]}),
        two("", {"values": ["Benign"]}, {}),
        [layer("", region(A), attribute=("Benign", "")), layer("", region(B))],
        [layer("", region(A, text="Benign"))],
    ],
)
def test_a_colour_never_joins_classes(slide, layers):
    with pytest.raises(WsilabError, match=r"outlines: .*'Benign'"):
        counts(slide(imagescope(*layers), BY_COLOUR))


def test_a_listed_label_of_a_region_comes_before_its_layers(slide, tmp_path):
    assert counts(slide(imagescope(*two("Tumor", {"text": "Normal"}, {}))))[NORMAL] == 100
    assert counts(slide(imagescope(*two("Fold", {"text": "Tumor"}, {})), CLASSES + "ignore: Fold")) == {UNKNOWN: 10_000}
    slide(imagescope(*two("Tumor", {"text": "Benign"}, {})))
    assert "or its layer counts: a ('Benign')." in checked(tmp_path)


def test_a_layer_of_negative_regions(slide, tmp_path):
    text = imagescope(layer("Tumor", region(C)), layer("Exclude", region(square(60, 10, 5), negative=True)))
    rest = CLASSES + "unlabelled: normal\n"
    assert counts(slide(text, rest + "cut_out: [Exclude]")) == {CANCER: 875, NORMAL: 9125}
    assert "cut nothing" not in checked(tmp_path)
    assert counts(slide(text, rest + "ignore: [Exclude]")) == {CANCER: 875, NORMAL: 9100, UNKNOWN: 25}
    assert counts(slide(text, rest)) == {CANCER: 900, NORMAL: 9100}
    assert "cut nothing (see `cut_out`): a (1)." in checked(tmp_path)


def test_check_names_cut_outs_that_cut_nothing(slide, tmp_path):
    holes = [square(60, 10, 5), square(80, 0, 5), square(0, 50, 5)]
    slide(asap(annotation("Tumor", C), *(annotation("Hole", hole) for hole in holes)), CLASSES + "cut_out: Hole")
    assert "cut nothing (see `cut_out`): a (2)." in checked(tmp_path)


@pytest.mark.parametrize(
    ("tumour", "said"),
    [
        (box(8, 10, 48, 50), None),
        (box(59, 10, 99, 50), None),
        (box(50, 10, 90, 50), "a (25% of cancer, 16% of normal)"),
        (box(0, 10, 30, 40), "a (24% of normal)"),
        (box(10, 10, 60, 60), "a (100% of cancer, 100% of normal)"),
    ],
    ids=["inside", "border", "crossing", "straddling", "identical"],
)
def test_check_names_what_overlap_takes(slide, tmp_path, tumour, said):
    slide(qupath(feature("Normal", box(10, 10, 60, 60)), feature("Tumor", tumour)))
    lines = [line for line in checked(tmp_path).splitlines() if "overlap" in line]
    assert lines == ([f"Lost where outlines overlap: {said}."] if said else [])


def test_a_name_can_be_skipped(slide):
    labelled = slide(
        qupath(feature("Tumor", A), feature("Frame", square(8, 0, 50))), CLASSES + "unlabelled_values: Frame"
    )
    assert counts(labelled) == {CANCER: 100, UNKNOWN: 9900}


def test_all_outside_an_roi_is_unknown(slide, tmp_path):
    shapes = [("roi", box(20, 20, 80, 60)), ("ROI", box(0, 80, 10, 90)), ("Tumor", box(0, 30, 30, 40))]
    shapes += [("Hole", box(22, 32, 24, 34)), ("Blur", box(70, 50, 90, 70))]
    yaml = CLASSES + "roi: roi\ncut_out: Hole\nignore: Blur\nunlabelled: {tissue: normal, glass: other}"
    labelled = slide(asap(*(annotation(*shape) for shape in shapes)), yaml)
    classes, known = labelled.classes(0, 0, 100, 100), np.zeros((100, 100), bool)
    known[20:60, 20:80] = known[80:90, 0:10] = True
    known[50:60, 70:80] = False
    np.testing.assert_array_equal(classes != UNKNOWN, known)
    assert [classes[35, 25], classes[33, 23], classes[85, 5], classes[25, 75]] == [CANCER, NORMAL, NORMAL, OTHER]
    assert labelled.labels.amounts() == {CANCER: 96, UNKNOWN: 7600, 254: 2304}
    assert [area.polygon.area for number, area in areas_of(labelled, 1, 0) if number == CANCER] == [96]
    assert labelled.holds("cancer")
    assert not labelled.fully_annotated
    said = checked(tmp_path)
    assert "Annotated only within an `roi`: a." in said
    assert "outside the `roi`, where all is unknown: a (Blur, Tumor)." in said
    assert "overlap" not in said


def test_an_roi_holds_at_any_scale_and_up_to_the_edge(slide):
    labelled = slide(qupath(feature("Region*", box(0, 0, 30, 30))), CLASSES + "roi: ['Region*']\nunlabelled: normal")
    assert np.argwhere(labelled.classes(0, 0, 4, 4, 30) != UNKNOWN).tolist() == [[0, 0]]


def test_cancer_outside_the_roi_is_not_held(slide):
    labelled = slide(qupath(feature("roi", C), feature("Tumor", A)), ROI)
    assert [labelled.holds(name) for name in ("cancer", "normal")] == [False, True]
    assert [number for number, _ in areas_of(labelled, 1, 0)] == [NORMAL]


def test_an_roi_round_the_whole_slide_leaves_it_fully_annotated(slide):
    labelled = slide(qupath(feature("roi", square(0, 0, 100)), feature("Tumor", A)), ROI)
    assert (counts(labelled), labelled.fully_annotated) == ({CANCER: 100, NORMAL: 9900}, True)


@pytest.mark.parametrize("labels", [TUMOUR, np.pad(np.full((10, 10), 2, np.uint8), (0, 90))], ids=["outlines", "mask"])
def test_without_an_roi_shape_the_rest_is_unknown(slide, tmp_path, labels):
    labelled = slide(labels, ROI + "unlabelled_values: [0]")
    assert counts(labelled) == {CANCER: 100, UNKNOWN: 9900}
    assert (labelled.fully_annotated, labelled.holds("normal")) == (False, False)
    assert "No `roi` shape, so all that is not labelled is unknown: a." in checked(tmp_path)


def test_roi_leaves_a_cancer_free_slide_and_a_full_mask_alone(slide):
    for labels, number in ((None, NORMAL), (np.full((100, 100), 2, np.uint8), CANCER)):
        labelled = slide(labels, ROI)
        assert (counts(labelled), labelled.fully_annotated) == ({number: 10_000}, True)


def test_corrections_lie_on_top_of_an_roi(slide, tmp_path):
    labelled = slide(qupath(feature("roi", C)), ROI)
    labelled.corrections_path.parent.mkdir()
    labelled.corrections_path.write_text(qupath(feature("roi", B), feature("cancer", A)))
    assert counts(labelled) == {CANCER: 100, NORMAL: 900, UNKNOWN: 9000}
    assert labelled.holds("cancer")


def test_a_name_is_an_roi_or_something_else(slide):
    with pytest.raises(WsilabError, match="under both `ignore` and `roi`"):
        slide(TUMOUR, ROI + "ignore: [ROI]")


def test_a_fingerprint_counts_a_newer_key_only_where_it_is_used(slide):
    stored = {"classes": ["other", "cancer", "normal"], "meanings": {"tumor": 1, "2": 1, "normal": 2}, "cut_out": []}
    stored |= {"tissue": 255, "glass": 255, "qupath_cropped": True}
    assert slide(None).fingerprints()[1] == slide(None, CLASSES + "roi: []").fingerprints()[1]
    assert slide(None).fingerprints()[1] == digest(None, stored, True, [])
    assert slide(TUMOUR).fingerprints() != slide(TUMOUR, CLASSES + "roi: [roi]").fingerprints()

    @dataclass(frozen=True, kw_only=True)
    class Later(Legend):
        added: float = 1.0

    assert Later(classes=("a",)).hashed() == Legend(classes=("a",)).hashed() != Later(classes=("a",), added=0).hashed()


ARCHIVES = {
    "gzip": gzip.compress(TUMOUR.encode()),
    "zip": zipped({"a.geojson": TUMOUR}),
    "stored, with no suffix": zipped({"a": TUMOUR}, zipfile.ZIP_STORED),
    "Finder": zipped({"a/": "", "a/a.json": TUMOUR, "__MACOSX/a/._a.json": "\0", "a/.DS_Store": "\0"}),
    "with a README": zipped({"README.txt": "Drawn in 2020", "A.XML": asap(annotation("Tumor", A))}),
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_archives_open(slide, kind):
    assert counts(slide(ARCHIVES[kind]))[CANCER] == 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped({}), "holds no file"),
        (zipped({"a.geojson": TUMOUR, "b.geojson": TUMOUR}), r"several files \(a.geojson, b.geojson\)"),
        (zipped({"a.roi": "Iout"}), "not an outline format"),
        (zipped({"a.geojson": TUMOUR}, zipfile.ZIP_BZIP2), "Deflate"),
        (ARCHIVES["zip"].replace(b"\x14\0\0\0\x08\0", b"\x14\0\1\0\x08\0"), "password"),
        (gzip.compress(b""), "empty"),
    ],
    ids=["empty", "several", "ImageJ", "bzip2", "password", "empty gzip"],
)
def test_archives_that_are_refused(tmp_path, content, cause):
    with pytest.raises(WsilabError, match=f"outlines: .*{cause}"):
        read_annotations(saved(tmp_path, content))


@pytest.mark.parametrize("kind", ["gzip", "zip"])
def test_a_damaged_archive_is_never_misread(tmp_path, kind):
    content, right, refused = ARCHIVES[kind], read_annotations(saved(tmp_path, TUMOUR)), 0
    for place in range(2, len(content)):
        with pytest.raises(DamagedError, match="outlines is damaged or cut short"):
            read_annotations(saved(tmp_path, content[:place]))
        try:
            found = read_annotations(saved(tmp_path, content[:place] + b"\xa5" + content[place + 1 :]))
        except WsilabError:
            refused += 1
        else:
            assert found == right
    assert refused > 50


@pytest.mark.parametrize("pack", [gzip.compress, lambda content: zipped({"a.json": content})], ids=["gzip", "zip"])
def test_an_archive_is_not_unpacked_past_the_limit(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 1 << 20)
    assert read_annotations(saved(tmp_path, pack(b"[]".ljust(1 << 20)))) == {}
    path = saved(tmp_path, pack(b"[]".ljust(32 << 20)))
    tracemalloc.start()
    with pytest.raises(WsilabError, match="limit of 1 MiB"):
        read_annotations(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def with_corrections(labelled, name, content):
    path = labelled.corrections_path.with_name(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return replace(labelled, corrections_path=path)


def test_a_packed_prediction_is_no_correction(slide, tmp_path):
    write_geojson(tmp_path / "predicted", [], [], (0, 0), predicted=True)
    packed = gzip.compress((tmp_path / "predicted").read_bytes())
    with pytest.raises(WsilabError, match="prediction, not a correction"):
        counts(with_corrections(slide(None), "a.geojson.gz", packed))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.geojson", TUMOUR.encode()),
        ("a.JSON", TUMOUR.encode()),
        ("a.geojson.gz", ARCHIVES["gzip"]),
        ("a.zip", ARCHIVES["zip"]),
        ("a.xml", asap(annotation("Tumor", A), annotation("Mitosis", [(1, 1)], "Dot")).encode()),
    ],
    ids=["geojson", "json", "gzip", "zip", "xml"],
)
def test_saving_over_another_programs_corrections_loses_nothing(slide, tmp_path, name, content):
    first, folder = with_corrections(slide(None), name, content), tmp_path / "corrections"
    other_view = replace(first)
    second = correct(first, square(5, 0, 10), "normal")
    after = stored_corrections(second)
    assert [path.read_bytes() for path in folder.glob("*.original")] == [content]
    assert [path.name for path in folder.iterdir() if path.suffix != ".original"] == ["a.geojson"]
    for labelled in (second, other_view, Cohort.load(tmp_path)["a"]):
        assert counts(labelled) == {CANCER: 50, NORMAL: 100, UNKNOWN: 9850}

    third = correct(other_view, C, "other")
    assert counts(third) == {CANCER: 50, NORMAL: 100, OTHER: 900, UNKNOWN: 8950}
    restored = restore_corrections(restore_corrections(third, after, stored_corrections(third)), content, after)
    assert {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".original"} == {name: content}
    assert counts(restored) == {CANCER: 100, UNKNOWN: 9900}


def test_saving_never_replaces_a_second_file_of_corrections(slide):
    labelled = with_corrections(with_corrections(slide(None), "a.geojson", TUMOUR.encode()), "a.zip", ARCHIVES["zip"])
    with pytest.raises(WsilabError, match="both correct this slide"):
        correct(labelled, C, "other")


def test_check_lists_every_stray_correction(slide, tmp_path):
    labelled = slide(None)
    for name in ("a.geojson", "b.json", "b.zip", "a.qpdata", ".DS_Store", "a.zip.0a1b2c.original"):
        with_corrections(labelled, name, TUMOUR.encode())
    assert "Corrections that match no slide: a.qpdata, b.json, b.zip." in checked(tmp_path)


def test_corrections_that_go_out_of_reach_fail_the_work(slide, tmp_path):
    labelled = with_corrections(slide(None), "a.geojson", TUMOUR.encode())
    shutil.move(tmp_path / "corrections", tmp_path / "away")
    with pytest.raises(FileNotFoundError):
        labelled.fingerprints()
    with pytest.raises(FileNotFoundError):
        is_predicted(labelled.corrections_path)
    shutil.move(tmp_path / "away", tmp_path / "corrections")
    assert counts(labelled)[CANCER] == 100


@pytest.mark.parametrize("name", ["outlines", "a.zip"])
def test_each_failed_read_fails_the_work_and_a_second_try_is_right(slide, monkeypatch, name):
    labelled = with_corrections(slide(qupath(feature("Normal", B))), "a.zip", ARCHIVES["zip"])
    calls, failing = [], None

    def unreliable(method):
        def call(path, *arguments, **options):
            if path.name == name:
                calls.append(method)
                if len(calls) == failing:
                    raise OSError(errno.EIO, "Input/output error")
            return method(path, *arguments, **options)

        return call

    for method in ("stat", "lstat", "open"):
        monkeypatch.setattr(Path, method, unreliable(getattr(Path, method)))
    fresh = replace(labelled)
    calls.clear()
    right = counts(fresh)
    assert (right[CANCER], right[NORMAL], len(calls) > 2) == (100, 400, True)
    for turn in range(1, len(calls) + 1):
        failing, fresh = None, replace(labelled)
        calls.clear()
        failing = turn
        with pytest.raises(OSError, match="Input/output"):
            counts(fresh)
        assert counts(fresh) == right
