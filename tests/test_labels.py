"""Masks and outlines as a cohort's labels."""

import numpy as np
import pytest
import tifffile
from making import CLASS_OF_VALUE, YAML, blobs, damage_tile, noise, stained, write_cohort, write_png, write_tiff
from outline_files import annotation, asap, feature, qupath, square
from paper import CANCER, NORMAL, OTHER
from PIL import Image

from wsilab import Cohort, Slide, WsilabError
from wsilab.slides.raster import UNKNOWN

MASK = blobs(200, 120, values=(0, 1, 2, 9), side=20)
COLOURS = np.array([[255, 255, 255], [0, 0, 255], [255, 0, 0], *[[7, 7, 7]] * 7], np.uint8)
BY_COLOUR = "slides: slides.csv\nclasses: {other: '#FFFFFF', cancer: [[255, 0, 0]], normal: ['#0000ff']}\nignore: 7"
OUTLINED = "slides: slides.csv\nclasses: {other: [], cancer: Tumor, normal: Node}\n"
OUTLINED += "unlabelled: {tissue: normal, glass: other}\n"


def labelled(folder, labels, yaml=YAML, image=None, complete=""):
    write_tiff(folder / "a.tif", noise(200, 120) if image is None else image, mpp=4, compression="zlib")
    (folder / "slides.csv").write_text(f"slide,labels,complete\na.tif,{getattr(labels, 'name', labels)},{complete}")
    (folder / "cohort.yaml").write_text(yaml)
    return Cohort.load(folder)["a"]


def whole(one, downsample=1):
    return one.classes(0, 0, *one.slide.size_at(downsample), downsample)


def palette(path, mask):
    image = Image.fromarray(mask)
    image.putpalette(COLOURS.tobytes())
    image.save(path)
    return path


WRITERS = {
    "grey.png": (write_png, YAML),
    "palette.png": (palette, YAML),
    "palette.tif": (palette, YAML),
    "palette-by-colour.png": (palette, BY_COLOUR.replace("7", "9")),
    "deep.png": (
        lambda path, mask: write_png(path, mask * np.uint16(1000)),
        YAML.replace("]", "000]").replace("0000", "0"),
    ),
    "deep.tif": (lambda path, mask: write_tiff(path, mask.astype(np.int32)), YAML),
    "colours.png": (lambda path, mask: write_png(path, COLOURS[mask]), BY_COLOUR),
    "colours.tif": (lambda path, mask: write_tiff(path, COLOURS[mask]), BY_COLOUR),
    "grey-as-rgb.png": (lambda path, mask: write_png(path, np.dstack([mask] * 3)), YAML),
    "strips.tif": (lambda path, mask: write_tiff(path, mask, tile=None, rowsperstrip=7, compression="lzw"), YAML),
    "averaged-pyramid.tif": (lambda path, mask: write_tiff(path, mask, np.ones((30, 50), np.uint8)), YAML),
    "coarser.png": (lambda path, mask: write_png(path, mask[::4, ::4]), YAML),
    "finer.png": (lambda path, mask: write_png(path, mask.repeat(3, 0).repeat(3, 1)), YAML),
    "padded.tif": (lambda path, mask: write_tiff(path, np.pad(mask, [(0, 8), (0, 56)])), YAML),
    "coarser-and-padded.tif": (lambda path, mask: write_tiff(path, np.pad(mask[::2, ::2], [(0, 4), (0, 28)])), YAML),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_mask_gives_the_same_classes(tmp_path, name):
    write, yaml = WRITERS[name]
    one = labelled(tmp_path, write(tmp_path / name, MASK), yaml)
    assert np.array_equal(whole(one), CLASS_OF_VALUE[MASK])
    assert np.array_equal(whole(one, 4), CLASS_OF_VALUE[MASK[2::4, 2::4]])


@pytest.mark.parametrize("name", ["bits.png", "bits.tif"])
def test_one_bit_masks(tmp_path, name):
    Image.fromarray(MASK == 1).save(tmp_path / name)
    assert np.array_equal(whole(labelled(tmp_path, tmp_path / name)) == NORMAL, MASK == 1)


def test_a_large_png_mask(tmp_path):
    mask = blobs(2500, 1900)
    assert np.array_equal(whole(Cohort.load(write_cohort(tmp_path, {"a": mask}))["a"]), CLASS_OF_VALUE[mask])


def test_a_resized_mask_that_fills_its_tiles_is_not_taken_for_padded(tmp_path):
    mask = blobs(64, 64, side=8)
    one = labelled(tmp_path, write_tiff(tmp_path / "m.tif", mask), image=noise(192 + 8, 192 + 8))
    assert np.array_equal(whole(one, 200 / 64), CLASS_OF_VALUE[mask])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder: write_png(folder / "m.png", MASK[:, :120]), "another shape"),
        (
            lambda folder: write_png(folder / "m.png", np.where(MASK == 2, 255, MASK)),
            "values 0, 1, 9, 255, .* name 255",
        ),
        (lambda folder: write_png(folder / "m.png", COLOURS[MASK]), "#ff0000"),
        (lambda folder: write_png(folder / "m.jpg", MASK), "JPEG-compressed"),
        (lambda folder: write_tiff(folder / "m.tif", MASK, compression="jpeg"), "JPEG-compressed"),
        (lambda folder: write_tiff(folder / "m.tif", MASK / 2), "whole numbers"),
        (lambda folder: write_png(folder / "m.png", noise(200, 120)), "a picture, not a mask"),
    ],
)
def test_masks_that_are_refused(tmp_path, write, message):
    with pytest.raises(WsilabError, match=message):
        whole(labelled(tmp_path, write(tmp_path)))


def test_a_damaged_mask_is_refused(tmp_path):
    damage_tile(write_tiff(tmp_path / "m.tif", MASK, compression="zlib"), 5)
    with pytest.raises(WsilabError, match=r"m\.tif is damaged"):
        whole(labelled(tmp_path, tmp_path / "m.tif"))


def test_the_real_strip_mask(data, tmp_path):
    slide, mask = data / "formats/slides/aperio/CMU-1-Small-Region.svs", data / "formats/masks/mask_full_res.tif"
    (tmp_path / "slides.csv").write_text(f"slide,labels\n{slide},{mask}")
    (tmp_path / "cohort.yaml").write_text("slides: slides.csv\nclasses: {rest: 0, marked: [1, 255]}")
    assert whole(next(iter(Cohort.load(tmp_path)))).sum() == 89


@pytest.fixture
def outlined(tmp_path):
    """Tissue on the left and glass on the right, with a tumour and a node outlined. Gives the class at four places."""
    image = stained(np.pad(np.ones((120, 120), np.uint8), [(0, 0), (0, 80)]))
    (tmp_path / "a.xml").write_text(
        asap(annotation("tumor ", square(10, 10, 20)), annotation("Node", square(50, 10, 20)))
    )

    def at(labels="a.xml", yaml=OUTLINED, complete=""):
        return whole(labelled(tmp_path, labels, yaml, image, complete))[20, [20, 60, 100, 170]].tolist()

    return at


def test_what_is_not_outlined(outlined):
    plain = OUTLINED.split("unlabelled")[0]
    assert outlined() == [CANCER, NORMAL, NORMAL, OTHER]
    assert outlined(yaml=plain) == [CANCER, NORMAL, UNKNOWN, UNKNOWN]
    assert outlined(yaml=plain + "unlabelled: other") == [CANCER, NORMAL, OTHER, OTHER]
    assert outlined("None") == [NORMAL, NORMAL, NORMAL, OTHER]


def test_a_partly_annotated_slide(outlined, tmp_path):
    plain = OUTLINED.split("unlabelled")[0]
    assert outlined(complete="false") == [CANCER, NORMAL, UNKNOWN, OTHER]
    assert outlined(yaml=plain + "unlabelled: other", complete="no") == [CANCER, NORMAL, UNKNOWN, OTHER]
    assert outlined(yaml=plain + "unlabelled: normal", complete="0") == [CANCER, NORMAL, UNKNOWN, UNKNOWN]
    mask = write_png(tmp_path / "m.png", np.tile(np.uint8([2, 1, 1, 0, 0]).repeat(40), (120, 1)))
    assert outlined(mask, YAML, "FALSE") == [CANCER, UNKNOWN, UNKNOWN, OTHER]


def test_a_binary_masks_rest_is_split_by_tissue_detection(outlined, tmp_path):
    mask = write_png(tmp_path / "m.png", np.tile(np.uint8([255, 0, 0, 0, 0]).repeat(40), (120, 1)))
    assert outlined(mask, OUTLINED.replace("Tumor", "255") + "unlabelled_values: [0]") == [
        CANCER,
        NORMAL,
        NORMAL,
        OTHER,
    ]


def test_the_scanned_areas_corner_moves_qupaths_outlines_only(outlined, tmp_path, monkeypatch):
    start = Slide.__init__
    monkeypatch.setattr(
        Slide, "__init__", lambda slide, *given: start(slide, *given) or setattr(slide, "origin", (80, 0))
    )
    (tmp_path / "a.geojson").write_text(qupath(feature("Tumor", square(10, 10, 20))))
    assert outlined("a.geojson") == [NORMAL, NORMAL, CANCER, OTHER]
    assert outlined("a.geojson", OUTLINED + "qupath_cropped: false") == outlined() == [CANCER, NORMAL, NORMAL, OTHER]


def test_a_lesion_smaller_than_a_cell_makes_the_slide_one_with_cancer(tmp_path):
    (tmp_path / "a.xml").write_text(asap(annotation("Tumor", square(1, 1, 2))))
    one = labelled(tmp_path, "a.xml", OUTLINED)
    assert CANCER not in whole(one, 8)
    assert one.holds("cancer")


def test_real_outlines_agree_with_their_masks(data):
    masks, outlines = (
        np.stack([whole(one) for one in Cohort.load(data / "nodes" / name)])
        for name in ("cohort.yaml", "cohort-outlines.yaml")
    )
    agreeing, kept = (masks == outlines).mean(), (outlines[masks == NORMAL] == NORMAL).mean()
    print(f"{agreeing:.2%} of pixels agree, and {kept:.2%} of normal ones are kept")
    assert np.array_equal(masks == CANCER, outlines == CANCER)
    assert agreeing >= 0.985
    assert kept >= 0.97


def corner_mask(side, reach=1.0):
    """Glass, with cancer from 60 to 80% of the way to `reach`."""
    mask = np.zeros((side, side), np.uint8)
    inside = slice(round(0.6 * reach * side), round(0.8 * reach * side))
    mask[inside, inside] = 2
    return mask


@pytest.mark.parametrize(
    ("side", "write"),
    [
        (525, lambda path: write_tiff(path, corner_mask(64))),
        (500, lambda path: write_tiff(path, corner_mask(512, 500 / 512), tile=None)),
        (430, lambda path: write_tiff(path, corner_mask(512, 430 / 512))),
        (600, lambda path: write_tiff(path, corner_mask(192, 150 / 192), mpp=16)),
        (600, lambda path: write_tiff(path, corner_mask(192), mpp=12.5)),
    ],
)
def test_on_a_square_slide_resized_and_padded_masks_are_told_apart(tmp_path, side, write):
    cancer = np.argwhere(whole(labelled(tmp_path, write(tmp_path / "m.tif"), image=noise(side, side))) == CANCER)
    assert [cancer.min(), cancer.max()] == pytest.approx([0.6 * side, 0.8 * side], abs=side / 64)


@pytest.mark.parametrize(
    ("mask", "message"), [(corner_mask(192, 0.5), "padded, or 3.12 times"), (corner_mask(550), "cropped")]
)
def test_a_mask_that_cannot_be_placed_for_sure(tmp_path, mask, message):
    with pytest.raises(WsilabError, match=message):
        whole(labelled(tmp_path, write_tiff(tmp_path / "m.tif", mask), image=noise(600, 600)))


def test_what_is_transparent_is_a_value_of_its_own(tmp_path):
    path = write_png(tmp_path / "m.png", np.dstack([COLOURS[MASK * 0 + 2], 255 * (MASK == 2).astype(np.uint8)]))
    with pytest.raises(WsilabError, match="name transparent"):
        whole(labelled(tmp_path, path, BY_COLOUR))
    assert np.array_equal(whole(labelled(tmp_path, path, BY_COLOUR.replace("'#FFFFFF'", "transparent"))), MASK == 2)


@pytest.mark.parametrize("options", [{}, {"planarconfig": "separate"}])
def test_a_mask_with_a_plane_for_each_class_is_refused(tmp_path, options):
    tifffile.imwrite(tmp_path / "m.tif", np.uint8([MASK == 1, MASK == 2]), photometric="minisblack", **options)
    with pytest.raises(WsilabError, match="several pages or channels"):
        whole(labelled(tmp_path, tmp_path / "m.tif"))


def test_a_palette_entry_with_two_meanings_is_refused(tmp_path):
    with pytest.raises(WsilabError, match="1 and #0000ff are one"):
        whole(labelled(tmp_path, palette(tmp_path / "m.png", MASK), YAML.replace("[2]", "[2, '#0000ff']")))


def test_a_class_whose_outlines_all_miss_the_slide_is_refused(tmp_path):
    (tmp_path / "a.xml").write_text(asap(annotation("Tumor", square(900, 0, 9)), annotation("Node", square(0, 0, 9))))
    with pytest.raises(WsilabError, match="outside the slide"):
        whole(labelled(tmp_path, "a.xml", OUTLINED))
