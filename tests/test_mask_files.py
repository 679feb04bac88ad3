"""Masks in exact codecs, masks that are turned, and masks of just the scanned area."""

import os

import imagecodecs
import numpy as np
import pytest
import shapely
from making import CLASS_OF_VALUE, YAML, blobs, noise, write_png, write_tiff
from PIL import Image, ImageFilter
from vendor_files import write_leica

from wsilab import Cohort, WsilabError
from wsilab.labels.classes import UNLABELLED, Legend
from wsilab.labels.masks import Mask, MaskFile
from wsilab.slides.raster import UNKNOWN

MASK = blobs(200, 120, side=19)
GREY = np.dstack([MASK] * 3)
LEGEND = Legend(classes=("a", "b", "c"), meanings={"0": 0, "1": 1, "2": 2})


def mask_at(path, *more, **options):
    return Mask(MaskFile(path), *more, **options)


def laid(mask, size):
    return mask.at(*(np.arange(length) + 0.5 for length in size))


def coded(values, codec, **settings):
    return lambda path: write_tiff(path, values, compression=codec, compressionargs=settings)


EXACT = {
    "white-is-zero": lambda path: write_tiff(path, MASK, photometric="miniswhite"),
    "float32": lambda path: write_tiff(path, MASK.astype(np.float32), compression="zlib", predictor=True),
    "float64-strips": lambda path: write_tiff(path, MASK.astype(np.float64), tile=None, rowsperstrip=7),
    "two-bits": lambda path: write_tiff(path, MASK, bitspersample=2),
    "jpeg-2000": coded(MASK, "jpeg2000"),
    "16-bit-jpeg-2000": coded(MASK.astype(np.uint16), "jpeg2000"),
    "rgb-jpeg-2000": coded(GREY, "jpeg2000"),
    "jpeg-2000-as-bio-formats-tags-it": coded(MASK, 33003),
    "jpeg-2000-strips": lambda path: write_tiff(path, MASK, tile=None, rowsperstrip=17, compression="jpeg2000"),
    "webp": coded(GREY, "webp", lossless=True),
    "jpeg": coded(MASK, "jpeg", lossless=True),
    "jpeg-xl": coded(MASK, "jpegxl"),
    "png": coded(MASK, "png"),
}
LOSSY = {
    "jpeg-2000": coded(MASK, "jpeg2000", level=60),
    "reversible-jpeg-2000-without-its-last-bits": coded(MASK, "jpeg2000", level=60, reversible=True),
    "webp": coded(GREY * 100, "webp", level=90, lossless=False),
    "jpeg-xl": coded(MASK * 100, "jpegxl", level=90),
}


@pytest.mark.parametrize("kind", EXACT)
def test_masks_that_hold_exact_values(tmp_path, kind):
    assert np.array_equal(laid(mask_at(EXACT[kind](tmp_path / "m.tif"), (200, 120), LEGEND), (200, 120)), MASK)


@pytest.mark.parametrize("kind", LOSSY)
def test_masks_that_lose_detail(tmp_path, kind):
    with pytest.raises(WsilabError, match="can change label values"):
        MaskFile(LOSSY[kind](tmp_path / "m.tif"))


@pytest.mark.parametrize("odd", [0.5, np.nan, np.inf, 1e12])
def test_one_value_that_is_no_class_number(tmp_path, odd):
    values = MASK.astype(np.float32)
    values[-1, -1] = odd
    with pytest.raises(WsilabError, match="whole numbers"):
        mask_at(write_tiff(tmp_path / "m.tif", values), (200, 120), LEGEND)


@pytest.mark.parametrize("samples", [2, 3, 4])
def test_a_png_with_several_channels_of_16_bits(tmp_path, samples):
    (tmp_path / "m.png").write_bytes(imagecodecs.png_encode(np.dstack([MASK.astype(np.uint16)] * samples)))
    with pytest.raises(WsilabError, match="16 bits"):
        MaskFile(tmp_path / "m.png")


@pytest.mark.parametrize("size", [(201, 120), (200, 121), (199, 120), (201, 119), (199, 119)])
def test_a_mask_that_is_one_pixel_off(tmp_path, size):
    classes = laid(mask_at(write_png(tmp_path / "m.png", MASK), size, LEGEND), size)
    assert np.array_equal(classes[:119, :199], MASK[:119, :199])


SMOOTHED = {
    "doubled": lambda image: image.resize((400, 240), Image.Resampling.BILINEAR),
    "reduced": lambda image: image.resize((80, 48), Image.Resampling.LANCZOS),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "in-colour": lambda image: image.convert("RGB").resize((600, 360), Image.Resampling.BICUBIC),
}


@pytest.mark.parametrize("how", SMOOTHED)
def test_smoothed_edges_are_named_as_the_cause(tmp_path, how):
    SMOOTHED[how](Image.fromarray(blobs(200, 120, values=(0, 255), side=40))).save(tmp_path / "m.png")
    with pytest.raises(WsilabError, match=r"smoothed edges.*nearest neighbour"):
        mask_at(tmp_path / "m.png", (200, 120), Legend(classes=("a", "b"), meanings={"0": 0, "255": 1}))


def test_many_small_classes_are_not_taken_for_smoothed_edges(tmp_path):
    values = blobs(200, 120, values=[0] * 90 + list(range(30)), side=5)
    with pytest.raises(WsilabError, match="Add each"):
        mask_at(write_png(tmp_path / "m.png", values), (200, 120), LEGEND)


@pytest.mark.parametrize("name", ["m.png", "m.tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_turned_mask(tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(values := np.pad(MASK, [(0, 500), (0, 900)])).save(tmp_path / name, exif=exif)
    for upright, expected in [(True, np.rot90(values, turns)), (False, values)]:
        size = expected.shape[::-1]
        mask = Mask(MaskFile(tmp_path / name, upright), size, LEGEND)
        assert np.array_equal(laid(mask, size), expected)
        assert mask.uniform((0, 0, size[0] - 1, size[1] - 1)) is None
        assert MaskFile(tmp_path / name).orientation == MaskFile(tmp_path / name, upright).orientation == orientation


@pytest.mark.parametrize("step", [1, 2, 4, 5])
@pytest.mark.parametrize("size", [(700, 900), (350, 210)])  # the second has the area's shape
def test_a_mask_of_the_scanned_area(tmp_path, size, step):
    values = MASK[::step, ::step]
    mask = mask_at(write_png(tmp_path / "m.png", values), size, LEGEND, area=(100, 50, 200, 120))
    expected = np.full(size[::-1], UNLABELLED)
    expected[50:170, 100:300] = values.repeat(step, 0).repeat(step, 1)
    if (size, step) == ((350, 210), 4):  # a seventh of the whole slide fits just as well, and comes first
        expected = values.repeat(7, 0).repeat(7, 1)
    assert np.array_equal(laid(mask, size), expected)
    assert mask.amounts() == dict(zip(*np.unique(expected, return_counts=True), strict=True))
    assert mask.amounts(shapely.box(0, 0, 140, size[1])) == dict(
        zip(*np.unique(expected[:, 140:], return_counts=True), strict=True)
    )


def test_what_is_uniform_around_the_scanned_area(tmp_path):
    mask = mask_at(write_png(tmp_path / "m.png", MASK * 0 + 2), (700, 900), LEGEND, area=(100, 50, 200, 120))
    boxes = [(0, 0, 99.5, 800), (0, 170, 600, 800), (100, 50, 299.5, 169.5), (90, 60, 110, 70), (290, 60, 300, 70)]
    assert [mask.uniform(box) for box in boxes] == [UNLABELLED, UNLABELLED, 2, None, None]


def test_a_mask_that_fits_neither_the_slide_nor_its_area(tmp_path):
    with pytest.raises(WsilabError, match="slide's 700 x 900 or its scanned area's 200 x 200"):
        mask_at(write_png(tmp_path / "m.png", MASK), (700, 900), LEGEND, area=(100, 50, 200, 200))


def test_qupaths_label_image_of_a_leica_slide(tmp_path):
    write_leica(tmp_path / "a.scn", (700, 900), {(100, 50): noise(200, 120)})
    write_png(tmp_path / "a-labels.png", MASK)
    (tmp_path / "slides.csv").write_text("slide,labels\na.scn,a-labels.png")
    (tmp_path / "cohort.yaml").write_text(YAML)
    expected = np.pad(CLASS_OF_VALUE[MASK], 1, constant_values=UNKNOWN)
    assert np.array_equal(Cohort.load(tmp_path)["a"].classes(99, 49, 202, 122), expected)


def test_a_mask_whose_name_is_not_utf_8(tmp_path):
    try:
        path = write_tiff(tmp_path / os.fsdecode(b"caf\xe9.tif"), np.ones((8, 8300), np.uint8), tile=None)
    except (OSError, UnicodeError):
        pytest.skip("this file system has no such names")
    assert MaskFile(path).counts == {1: 8 * 8300}
