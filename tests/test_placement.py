"""Labels on slides that viewers turn or crop differently."""

import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from making import YAML, write_png
from outline_files import annotation, asap, box, feature, qupath
from paper import CANCER, NORMAL
from PIL import Image
from vendor_files import smooth, write_leica

from wsilab import Cohort, WsilabError, read_annotations
from wsilab.labels.corrections import correct
from wsilab.slides.raster import UNKNOWN

TUMOUR = box(10, 20, 40, 30)


def labelled(folder, slide, labels, keys="", area=""):
    (folder / "slides.csv").write_text(f"slide,labels,scanned_area\n{slide},{labels},{area}")
    (folder / "cohort.yaml").write_text(YAML.replace("[2]", "[2, Tumor]") + f"unlabelled: normal\n{keys}")
    return Cohort.load(folder)["a"]


def cancer_box(one):
    rows, columns = np.nonzero(one.classes(0, 0, *one.slide.size) == CANCER)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def save_turned(path, upright, orientation):
    """Store a picture so that the tag turns it back: by a half turn for 3, and a quarter for 6."""
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(np.rot90(upright, {1: 0, 3: 2, 6: 1}[orientation])).save(path, exif=exif)


@pytest.fixture
def lesion():
    mask = np.zeros((60, 100), np.uint8)
    mask[20:30, 10:40] = 2
    return mask


def lies_on_the_lesion(one):
    return np.array_equal(one.slide.read(0, 0, *one.slide.size)[..., 0] == 200, one.classes(0, 0, *one.slide.size) == 1)


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("labels", ["mask.png", "a.xml"])
def test_labels_without_their_slides_tag_wait_for_the_cohorts_word(tmp_path, lesion, labels, orientation):
    save_turned(tmp_path / "a.png", lesion * 100, orientation)
    write_png(tmp_path / "mask.png", lesion)
    (tmp_path / "a.xml").write_text(asap(annotation("Tumor", TUMOUR)))
    with pytest.raises(WsilabError, match="`orientation: upright`"):
        labelled(tmp_path, "a.png", labels).holds("cancer")
    assert lies_on_the_lesion(labelled(tmp_path, "a.png", labels, "orientation: Upright"))


def test_labels_drawn_as_stored_or_with_the_same_tag(tmp_path, lesion):
    save_turned(tmp_path / "a.png", lesion * 100, 6)
    save_turned(tmp_path / "tagged.png", lesion, 6)
    write_png(tmp_path / "stored.png", np.rot90(lesion))
    assert lies_on_the_lesion(labelled(tmp_path, "a.png", "stored.png", "orientation: stored"))
    turned, stored = (labelled(tmp_path, "a.png", "tagged.png", keys) for keys in ("", "orientation: stored"))
    assert lies_on_the_lesion(turned) and lies_on_the_lesion(stored)
    assert (turned.slide.size, stored.slide.size) == ((100, 60), (60, 100))
    assert turned.fingerprints() != stored.fingerprints()


def test_a_correction_is_refused_on_a_slide_that_is_now_turned_otherwise(tmp_path, lesion):
    save_turned(tmp_path / "a.png", lesion * 100, 3)
    correct(labelled(tmp_path, "a.png", "none"), TUMOUR, "cancer")
    assert lies_on_the_lesion(labelled(tmp_path, "a.png", "none"))
    with pytest.raises(WsilabError, match="`orientation: upright`"):
        labelled(tmp_path, "a.png", "none", "orientation: stored").holds("cancer")


@pytest.fixture
def two_areas(tmp_path, lesion):
    write_leica(tmp_path / "a.scn", (700, 400), {(100, 200): smooth(128, 64), (400, 50): smooth(128, 64, 1)})
    (tmp_path / "a.geojson").write_text(qupath(feature("Tumor", TUMOUR)))
    write_png(tmp_path / "mask.png", np.pad(lesion, [(0, 4), (0, 28)]))
    return tmp_path


@pytest.mark.parametrize("labels", ["a.geojson", "mask.png"])
def test_qupaths_labels_need_their_scanned_area_and_leave_the_other_unknown(two_areas, labels):
    with pytest.raises(WsilabError, match=r"2 is 128 x 64 px, at \(400, 50\).*`scanned_area`"):
        labelled(two_areas, "a.scn", labels).holds("cancer")
    with pytest.raises(WsilabError, match="no `scanned_area` 3"):
        labelled(two_areas, "a.scn", labels, area=3).holds("cancer")
    first, second = (labelled(two_areas, "a.scn", labels, area=number) for number in (1, 2))
    assert (cancer_box(first), cancer_box(second)) == ((110, 220, 140, 230), (410, 70, 440, 80))
    assert (second.classes(100, 200, 128, 64) == UNKNOWN).all() and not second.fully_annotated
    assert first.fingerprints() != second.fingerprints()


def test_labels_of_all_scanned_areas_together(two_areas):
    together = labelled(two_areas, "a.scn", "a.geojson", area=0)
    assert (cancer_box(together), together.classes(400, 50, 1, 1).item()) == ((110, 70, 140, 80), NORMAL)
    (two_areas / "a.xml").write_text(asap(annotation("Tumor", TUMOUR)))
    assert cancer_box(labelled(two_areas, "a.scn", "a.xml")) == (10, 20, 40, 30)
    with pytest.raises(WsilabError, match=r"\(100, 200\) or \(400, 50\)"):
        read_annotations(two_areas / "a.geojson", two_areas / "a.scn")


def as_format_1(path, origin):
    """Rewrite our corrections as format 1 had them: counted from `origin`, which they do not state."""
    head, line, tail = path.read_text().splitlines()
    stated, shape = json.loads("{" + tail[2:])["wsilab"]["origin"], json.loads(line)
    shape["geometry"]["coordinates"] = (np.array(shape["geometry"]["coordinates"]) + stated - origin).tolist()
    path.write_text(f"{head}\n{json.dumps(shape)}\n]}}\n")


def test_corrections_keep_their_place_whatever_the_cohort_says_later(two_areas):
    correct(labelled(two_areas, "a.scn", "none", area=2), box(410, 70, 440, 80), "cancer")
    for changed in ({}, {"area": 1}, {"keys": "qupath_cropped: false"}):
        assert cancer_box(labelled(two_areas, "a.scn", "none", **changed)) == (410, 70, 440, 80)
    as_format_1(two_areas / "corrections/a.geojson", (100, 50))
    assert cancer_box(labelled(two_areas, "a.scn", "none")) == (410, 70, 440, 80)


def test_on_a_sparse_tiff_qupaths_outlines_move_and_corrections_of_format_1_do_not(tmp_path):
    tiles = (imagecodecs.zlib_encode(bytes(64 * 64)) if number == 3 else b"" for number in range(4))
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(128, 128), dtype="u1", tile=(64, 64), compression="zlib")
    (tmp_path / "a.geojson").write_text(qupath(feature("Tumor", TUMOUR)))
    assert cancer_box(labelled(tmp_path, "a.tif", "a.geojson")) == (74, 84, 104, 94)
    correct(labelled(tmp_path, "a.tif", "none"), TUMOUR, "cancer")
    as_format_1(tmp_path / "corrections/a.geojson", (0, 0))
    assert cancer_box(labelled(tmp_path, "a.tif", "none")) == (10, 20, 40, 30)
