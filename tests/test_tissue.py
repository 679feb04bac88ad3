import numpy as np
import openslide
import pytest
import tifffile
from making import damage_tile, write_cohort
from outline_files import real
from PIL import Image
from scipy import ndimage

from wsilab import Cohort, index_patches
from wsilab.slides.tissue import TISSUE_HALO, TISSUE_MPP, TYPICAL_GLASS, find_tissue, glass_colour

GLASS, DARK, PALE = (240, 240, 240), (100, 50, 140), (236, 221, 232)
INKS = [(40, 140, 90), (150, 205, 180), (30, 60, 180), (20, 30, 100), (150, 180, 230), (205, 35, 40)]
GREYS = [(0, 0, 0), (35, 32, 40), (90, 88, 92), (200, 200, 200)]


def field(colour, grain=1.0, size=(96, 96)):
    rng = np.random.default_rng(0)
    return (rng.normal(0, grain, (*size, 1)) + rng.normal(colour, 1, (*size, 3))).clip(0, 255).round().astype(np.uint8)


def tissue(pixels):
    return find_tissue(pixels, glass_colour(pixels), TISSUE_MPP)


def test_pale_tissue_beside_dark_is_tissue():
    found = tissue(np.hstack([field(DARK, 15), field(PALE, 3), field(GLASS)]))
    assert found[:, :192].mean() > 0.995
    assert not found[:, 193:].any()


@pytest.mark.parametrize("colour", [DARK, PALE, (45, 20, 70), (190, 45, 70), (140, 95, 60), (165, 172, 205)])
def test_all_tissue_is_not_split(colour):
    pixels = field(colour, 3 if colour == PALE else 12)
    assert glass_colour(pixels) == TYPICAL_GLASS
    assert tissue(pixels).mean() > 0.99


@pytest.mark.parametrize("colour", [GLASS, (255, 255, 255), (205, 205, 208), (235, 226, 233), (240, 236, 222)])
def test_all_glass_is_not_split(colour):
    shaded = field(colour, 2) - np.linspace(0, 12, 96).astype(np.uint8)[:, None]
    assert not tissue(shaded).any()


@pytest.mark.parametrize("colour", INKS + GREYS)
def test_ink_and_borders_are_not_tissue(colour):
    pixels = np.hstack([field(DARK, 15), field(GLASS), field(GLASS)])
    pixels[:, 150:180] = field(colour, 2, (96, 30))
    pixels[:, 200:] = ndimage.gaussian_filter(pixels, (1.5, 1.5, 0))[:, 120:208]
    pixels[-8:, 110:] = colour
    found = tissue(pixels)
    assert found[:, :96].all()
    assert not found[:, 98:].any()


@pytest.mark.parametrize("glass", [(215, 213, 218), (235, 226, 233)])
def test_glass_beside_unscanned_white_and_a_dark_border(glass):
    pixels = np.full((96, 960, 3), 255, np.uint8)
    pixels[:, :300], pixels[:, 300:396] = 20, field(glass, 0.5)
    assert glass_colour(pixels) == glass
    assert not tissue(pixels).any()


def test_pale_tissue_on_pure_white_is_not_taken_for_glass():
    pixels = np.hstack([field((244, 233, 242), 4), np.full((96, 96, 3), 255, np.uint8)])
    assert glass_colour(pixels) == (255, 255, 255)
    assert tissue(pixels)[:, :96].mean() > 0.99


@pytest.mark.parametrize("size", [(1, 1), (2, 50)])
def test_tiny_windows(size):
    assert tissue(field(DARK, size=size)).all()


@pytest.mark.parametrize("mpp", [1, 4, 7.3, 64])
def test_pieces_with_a_halo_equal_the_whole(mpp):
    rng = np.random.default_rng(0)
    colours = np.array([GLASS] * 20 + [DARK, PALE] * 5 + INKS, np.uint8)
    pixels = colours[rng.integers(len(colours), size=(40, 40))].repeat(7, 0).repeat(7, 1)
    whole = find_tissue(pixels, GLASS, mpp)
    assert 0.05 < whole.mean() < 0.95
    for y, x in rng.integers(TISSUE_HALO, 280 - 40 - TISSUE_HALO, (30, 2)):
        window = pixels[y - TISSUE_HALO : y + 40 + TISSUE_HALO, x - TISSUE_HALO : x + 40 + TISSUE_HALO]
        piece = find_tissue(window, GLASS, mpp)[TISSUE_HALO:-TISSUE_HALO, TISSUE_HALO:-TISSUE_HALO]
        np.testing.assert_array_equal(piece, whole[y : y + 40, x : x + 40])


def test_nodes_agree_with_their_masks():
    agree, kept = [], []
    for path in sorted(real("nodes/images").glob("*.tif")):
        mask = tifffile.imread(real(f"nodes/masks/{path.stem}_mask.tif"))
        found = tissue(np.asarray(Image.fromarray(tifffile.imread(path)).reduce(4))).repeat(4, 0).repeat(4, 1)
        agree.append(((mask == 2) | (found == mask)).mean())
        kept.append(found[mask == 1])
    agreement, normal = np.mean(agree), np.concatenate(kept).mean()
    print(f"{agreement:.2%} of pixels agree; {normal:.2%} of normal pixels are kept")
    assert agreement >= 0.985
    assert normal >= 0.97


def test_real_fields_keep_their_tissue():
    for path in real("breast/images").glob("*.jpg"):
        assert tissue(np.asarray(Image.open(path).reduce(16))).mean() > 0.99
    kept = []
    for path in real("lung/images").glob("*.png"):
        picture = Image.open(path).convert("RGB").reduce(4)
        mask = np.asarray(Image.open(real("lung/masks") / path.name).resize(picture.size, Image.Resampling.NEAREST))
        kept.append(tissue(np.asarray(picture))[mask < 3].mean())
    print(f"{np.mean(kept):.2%} of a lung field's tissue is kept on average, and {min(kept):.2%} at least")
    assert min(kept) > 0.95


@pytest.mark.parametrize(("name", "least", "most"), [("CMU-1-Small-Region", 0.3, 0.42), ("1065626", 0.005, 0.015)])
def test_real_slides(name, least, most):
    with openslide.OpenSlide(real(f"formats/slides/aperio/{name}.svs")) as slide:
        pixels = np.asarray(slide.get_thumbnail([side // 8 for side in slide.dimensions]))
    assert least < tissue(pixels).mean() < most


def test_damage_is_forgotten_when_a_good_copy_replaces_the_slide(tmp_path, monkeypatch):
    monkeypatch.setattr("wsilab.core.files._fingerprint", lambda path, *_: path.name)  # the samples miss the damage
    masks = {"replaced": np.ones((128, 128), np.uint8)}
    yaml = "slides: slides.csv\nclasses: {other: 0, cancer: 2, normal: []}\nunlabelled_values: [1]\n"
    yaml += "unlabelled: {tissue: normal, glass: other}"

    def unknown():
        return index_patches(Cohort.load(tmp_path), size=128, stride=128, downsample=1)["unknown_pixels"].sum()

    write_cohort(tmp_path, masks, mpp=4, yaml=yaml)
    damage_tile(tmp_path / "replaced.tif", 0)
    with pytest.warns(UserWarning, match="damaged"):
        assert unknown() == 64 * 64
    write_cohort(tmp_path, masks, mpp=4, yaml=yaml)
    assert unknown() == 0
