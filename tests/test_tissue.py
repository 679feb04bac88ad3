from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import openslide
import pytest
import scans
import tifffile
from making import damage_tile, stained, write_cohort, write_png, write_tiff, wsilab
from outline_files import real
from paper import NORMAL
from PIL import Image
from scipy import ndimage

from wsilab import Cohort, Slide, WsilabError, index_patches
from wsilab.cohorts.checks import check_slides
from wsilab.cohorts.painting import paint
from wsilab.slides.glass import TYPICAL_GLASS, find_glass
from wsilab.slides.raster import UNKNOWN
from wsilab.slides.tissue import TISSUE, TISSUE_HALO, find_tissue
from wsilab.slides.tissue_map import TissueMap

GLASS, DARK, PALE = (240, 240, 240), (100, 50, 140), (236, 221, 232)
INKS = [(40, 140, 90), (150, 205, 180), (30, 60, 180), (20, 30, 100), (150, 180, 230), (205, 35, 40)]
GREYS = [(0, 0, 0), (35, 32, 40), (90, 88, 92), (200, 200, 200)]
DETECTED = (
    "slides: slides.csv\nclasses: {other: [], cancer: [2], normal: []}\nunlabelled: {tissue: normal, glass: other}"
)
CHANGES = {name: change for kind in scans.CHANGES.values() for name, change in kind.items()}


def field(colour, grain=1.0, size=(96, 96)):
    rng = np.random.default_rng(0)
    return (rng.normal(0, grain, (*size, 1)) + rng.normal(colour, 1, (*size, 3))).clip(0, 255).round().astype(np.uint8)


def glass_colour(pixels):
    return tuple(find_glass(pixels, np.zeros(pixels.shape[:2], bool)).brightest.ravel())


def mapped(pixels, mpp=4):
    """Return the tissue map of a picture, by way of a slide file."""
    with TemporaryDirectory() as folder:
        slide = Slide(write_tiff(Path(folder, "a.tif"), scans.eight_bit(pixels), tile=256), mpp)
        return TissueMap(slide).at(*(np.arange(side) + 0.5 for side in slide.size))


def tissue(pixels):
    return mapped(pixels) == TISSUE


def reduced(pixels, factor=4):
    return np.asarray(Image.fromarray(pixels).reduce(factor), np.float32)


@pytest.fixture(scope="module")
def node():
    """A generated lymph node in fat, at 4 µm/px, and where its tissue is."""
    pixels = reduced(paint(15, cancer=0.8, distinctness=0.8)[0])
    return pixels, tissue(pixels)


def cohort_of(folder, pixels, yaml=DETECTED, labels="none"):
    write_tiff(folder / "a.tif", scans.eight_bit(pixels), mpp=4, compression="zlib")
    (folder / "slides.csv").write_text(f"slide,labels\na.tif,{labels}")
    (folder / "cohort.yaml").write_text(yaml)
    return Cohort.load(folder)


def test_pale_tissue_beside_dark_is_tissue():
    found = tissue(np.hstack([field(DARK, 15), field(PALE, 3), field(GLASS)]))
    assert found[:, :192].mean() > 0.995
    assert not found[:, 193:].any()


@pytest.mark.parametrize("colour", [DARK, PALE, (45, 20, 70), (190, 45, 70), (140, 95, 60), (165, 172, 205)])
def test_all_tissue_is_not_split(colour):
    pixels = field(colour, 3 if colour == PALE else 12)
    assert len(set(glass_colour(pixels))) == 1
    assert glass_colour(pixels) == TYPICAL_GLASS or max(colour) < 180
    assert tissue(pixels).mean() > 0.99


@pytest.mark.parametrize("colour", [GLASS, (255, 255, 255), (205, 205, 208), (235, 226, 233), (240, 236, 222)])
def test_all_glass_is_not_split(colour):
    shaded = field(colour, 2) - np.linspace(0, 12, 96).astype(np.uint8)[:, None]
    assert not mapped(shaded).any()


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


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("mpp", [1, 4, 7.3, 64])
def test_pieces_with_a_halo_equal_the_whole(mpp, grey):
    rng = np.random.default_rng(0)
    colours = np.array([GLASS] * 20 + [DARK, PALE] * 5 + INKS, np.uint8)
    pixels = colours[rng.integers(len(colours), size=(40, 40))].repeat(7, 0).repeat(7, 1)
    glass = np.float32(GLASS)[:, None, None]
    whole = find_tissue(pixels, glass, mpp, grey)
    assert 0.05 < (whole == TISSUE).mean() < 0.95
    for y, x in rng.integers(TISSUE_HALO, 280 - 40 - TISSUE_HALO, (30, 2)):
        window = pixels[y - TISSUE_HALO : y + 40 + TISSUE_HALO, x - TISSUE_HALO : x + 40 + TISSUE_HALO]
        piece = find_tissue(window, glass, mpp, grey)[TISSUE_HALO:-TISSUE_HALO, TISSUE_HALO:-TISSUE_HALO]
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


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_scan_has_the_same_tissue(node, name):
    pixels, truth = node
    found = mapped(CHANGES[name](pixels))
    assert not found[:, truth.shape[1] + 2 :].any()
    found = found[:, : truth.shape[1]]
    assert (found[ndimage.uniform_filter(pixels[..., 1], 5) < 170] == TISSUE).mean() > 0.95
    if name != "green trichrome":  # whose two dyes mix to grey in the thin walls of fat cells
        assert (found[truth] == TISSUE).mean() > 0.85
    assert (found[~ndimage.binary_dilation(truth, iterations=3)] != 0).mean() < 0.03


@pytest.mark.parametrize("name", [*scans.CHANGES["colour cast"], "dim", "grey", "vignette", "tinted vignette", "JPEG"])
def test_changed_glass_is_still_empty(name):
    assert (mapped(CHANGES[name](field(GLASS, size=(200, 300)))) != 0).mean() < 0.001


def test_grainy_glass_is_not_taken_for_a_faint_stain():
    assert not mapped(stained(np.zeros((200, 300), int))).any()


def test_even_pale_tissue_amid_glass_is_not_taken_for_a_second_glass():
    pixels = np.full((200, 200, 3), GLASS)
    pixels[40:160, 40:160] = PALE
    assert tissue(pixels)[40:160, 40:160].all()


PINKS = [(205, 125, 185), (220, 120, 170), (230, 160, 200), (240, 215, 230)]


def drawn(colour, glass, noise=0, size=256, tumour=True):
    """Return a block of one colour on glass, or without any, and where the block is."""
    margin = size // 8 if glass else 0
    block = np.pad(np.ones((size - 2 * margin,) * 2, bool), margin)
    pixels = np.where(block[..., None], colour, glass or 0).astype(float)
    if tumour:
        pixels[size // 3 : size // 2, size // 3 : 2 * size // 3] = (110, 50, 140)
    return pixels + block[..., None] * np.random.default_rng(0).normal(0, noise, pixels.shape), block


@pytest.mark.parametrize("glass", [255, 242, 225, None])
@pytest.mark.parametrize("colour", [*PINKS, (200, 180, 220), (90, 60, 150)])
def test_drawn_blocks_are_tissue(colour, glass):
    for noise, (size, mpp), tumour in product([0, 4, 8], [(128, None), (384, 0.5), (256, 2)], [False, True]):
        pixels, block = drawn(colour, glass, noise, size, tumour)
        assert ((mapped(pixels, mpp) == TISSUE) == block).mean() > 0.99, (noise, size, tumour)


@pytest.mark.parametrize("cast", [(1, 0.93, 1), (1, 0.88, 1), (0.88, 1, 1), (1, 1, 0.88), (1, 0.9, 0.9), (0.6,)])
@pytest.mark.parametrize("noise", [0, 8])
def test_drawn_blocks_under_a_cast(cast, noise):
    pixels, block = drawn(PINKS[0], 242, noise)
    assert (tissue(pixels * cast) == block).mean() > 0.99


@pytest.mark.parametrize("glass", [255, 242, None])
def test_a_flat_pale_blue_block_is_neither_glass_nor_pen(glass):
    pixels, block = drawn((180, 190, 220), glass)
    assert (tissue(pixels) == block).mean() > 0.99


def test_a_drawn_block_under_a_strong_cast_is_refused():
    with pytest.raises(WsilabError, match="too strongly coloured"):
        mapped(drawn(PINKS[0], 242)[0] * (1, 0.7, 1))


@pytest.mark.parametrize("glass", [255, 242])
@pytest.mark.parametrize("colour", [(230, 165, 200), (238, 205, 225)])
def test_colloid_around_structured_tissue_is_tissue(colour, glass):
    pixels, block = drawn(colour, glass, noise=1, size=384, tumour=False)
    pixels[140:240, 140:240] = ndimage.gaussian_filter(field(DARK, 40, (100, 100)), (1, 1, 0))
    assert (tissue(pixels) == block).mean() > 0.99


@pytest.mark.parametrize(("glass", "noise"), list(product([230, 240, 245], [10, 12])))
def test_noisy_glass_is_glass_or_refused(glass, noise):
    pixels, block = drawn(PINKS[0], glass, size=384)
    pixels = scans.noisy(noise)(pixels)
    assert ((mapped(pixels, mpp=2) == TISSUE) == block).mean() > 0.95
    with pytest.raises(WsilabError, match="very noisy"):
        mapped(pixels, mpp=4)  # where no averaging lessens the noise


def test_a_wide_grey_border_does_not_make_a_slide_grey():
    pixels = field(GLASS, size=(300, 600))
    pixels[:, 400:], pixels[100:130, 100:130] = 150, field(DARK, 15, (30, 30))
    found = mapped(pixels)
    assert (found[100:130, 100:130] == TISSUE).all()
    assert not found[:, 140:].any()


@pytest.mark.parametrize("opacity", [None, 0.5, 0.8, 1])
@pytest.mark.parametrize("pen", scans.PENS)
def test_tissue_under_pen_is_never_glass(node, pen, opacity):
    pixels = np.hstack([node[0], np.full((len(node[0]), 300, 3), glass_colour(scans.eight_bit(node[0])))])
    truth = np.pad(node[1], [(0, 0), (0, 300)])
    stroke = scans.stroke_across(truth.shape)
    found = mapped(scans.with_pen(pixels, stroke, scans.PENS[pen], opacity))
    assert found[stroke & truth].all()
    assert not found[:, 620:].any()
    assert (found[truth & ~ndimage.binary_dilation(stroke, iterations=12)] == TISSUE).mean() > 0.995
    if opacity == 1 and pen != "grey":
        assert (found[stroke & truth] == UNKNOWN).mean() > 0.98


@pytest.mark.parametrize("pen", ["green", "blue", "black"])
def test_a_stroke_wider_than_a_tile_is_unknown_only_near_tissue(pen):
    pixels = field(GLASS, size=(1800, 1200))
    pixels[100:500, 50:700] = field(DARK, 15, (400, 650))
    pixels[:, 300:850] = scans.PENS[pen]
    found = mapped(pixels)
    assert (found[100:500, 300:700] == UNKNOWN).all()
    assert not found[1100:].any()


def test_a_fragment_that_lies_wholly_under_pen_is_unknown():
    pixels = field(GLASS, size=(200, 400))
    pixels[40:160, 20:140], pixels[80:120, 280:320] = field(DARK, 15, (120, 120)), field((200, 140, 190), 15, (40, 40))
    found = mapped(scans.with_pen(pixels, np.tile(np.abs(np.arange(400) - 300) < 50, (200, 1)), scans.PENS["green"]))
    assert (found[88:112, 288:312] == UNKNOWN).all()
    assert not found[:60, 200:].any()


def tint_half(pixels):
    return np.hstack([pixels, np.full_like(pixels, (240, 215, 240))])


FAILURES = {
    "dark field": (lambda pixels: 255 - pixels, "background is dark"),
    "fluorescence": (lambda pixels: (243 - pixels[..., 1:2]) * (0, 0.2, 1.2), "background is dark"),
    "two shades": (tint_half, "two shades"),
    "noise": (scans.noisy(12), "very noisy"),
    "white beside strong pink": (scans.both(scans.PINK, scans.bordered(255)), "two shades"),
    "cast of 0.7": (scans.scaled(1, 0.7, 0.9), "too strongly coloured"),
    "strong cast": (scans.scaled(1, 0.5, 1), "too strongly coloured"),
    "all but faded": (scans.stained(0.04), "too faint"),
    "a stain like ink": (scans.restained(scans.LIGHT_GREEN, scans.LIGHT_GREEN), "either tissue or ink"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_an_answer_that_cannot_be_trusted_is_the_slides_problem(tmp_path, node, name):
    change, cause = FAILURES[name]
    [problem] = check_slides(cohort_of(tmp_path, change(node[0])))
    assert all(words in problem for words in ("a.tif", cause, "--keep-glass"))
    with pytest.raises(WsilabError, match=cause):
        TissueMap(Slide(tmp_path / "a.tif"))


def test_check_minds_detection_only_where_labels_depend_on_it(tmp_path, node):
    cohort_of(tmp_path, 255 - node[0])
    done = wsilab("check", tmp_path)
    assert (done.status, "background is dark" in done.err) == (1, True)
    write_png(tmp_path / "mask.png", np.full(node[1].shape, 2, np.uint8))
    assert check_slides(cohort_of(tmp_path, 255 - node[0], labels="mask.png")) == []


def test_a_second_check_detects_nothing(tmp_path, node, monkeypatch):
    assert check_slides(cohort_of(tmp_path, node[0])) == []
    monkeypatch.setattr("wsilab.slides.tissue_map.detect_tissue", lambda *_: pytest.fail("detected again"))
    assert check_slides(Cohort.load(tmp_path)) == []


def test_damage_does_not_bias_the_glass():
    pixels = np.hstack([field((250, 240, 215), 0.5, (96, 48)), field(GLASS, 0, (96, 200))])
    damaged = np.tile(np.arange(248) >= 48, (96, 1))
    assert find_glass(pixels, damaged).brightest.ravel().tolist() == [250, 240, 215]


def test_a_mostly_damaged_slide_keeps_its_tinted_glass(tmp_path):
    cohort_of(tmp_path, field((240, 215, 240), size=(64, 256)))
    for number in range(3):
        damage_tile(tmp_path / "a.tif", number)
    with pytest.warns(UserWarning, match="damaged"):
        found = TissueMap(Slide(tmp_path / "a.tif")).at(np.arange(256) + 0.5, np.array([32.0]))
    assert found[0].tolist() == [UNKNOWN] * 192 + [0] * 64


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.99])
def test_a_cached_map_that_is_cut_short_is_made_again(tmp_path, node, share):
    slide = cohort_of(tmp_path, node[0])["a"].slide
    path = TissueMap(slide).path
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    assert TissueMap(slide).path.read_bytes() == whole


@pytest.mark.parametrize("name", ["as it is", "grey", "green 0.93", "one channel"])
def test_copies_of_a_real_node(tmp_path, name):
    pixels = tifffile.imread(real("nodes/images/tumor_002.tif"))
    cohort_of(tmp_path, pixels[:8, :8])
    changed = pixels[..., 1] if name == "one channel" else scans.eight_bit(CHANGES[name](pixels))
    write_tiff(tmp_path / "a.tif", changed, mpp=1, tile=256, compression="jpeg")
    labelled = Cohort.load(tmp_path)["a"]
    assert (labelled.classes(0, 0, *labelled.slide.size) == NORMAL).mean() == pytest.approx(0.22, abs=0.01)


@pytest.fixture(scope="module")
def held_out():
    """Real pictures at about 4 µm/px. The rule was tuned on changed copies of other pictures."""
    nodes = [reduced(tifffile.imread(path)) for path in sorted(real("nodes/images").glob("test_*.tif"))]
    fields = [(path, 4) for path in sorted(real("lung/images").glob("val_*.png"))[2::4]]
    fields += [(real(f"breast/images/{number}.jpg"), 16) for number in (1008, 1015)]
    return nodes, [reduced(np.asarray(Image.open(path).convert("RGB")), factor) for path, factor in fields]


@pytest.mark.parametrize("kind", scans.CHANGES)
def test_changed_real_scans(held_out, kind):
    wrong, unknown, refused = [], [], 0
    for pixels in (*held_out[0], *held_out[1]):
        truth = tissue(pixels)
        for change in scans.CHANGES[kind].values():
            try:
                found = mapped(change(pixels))[:, : truth.shape[1]]
            except WsilabError:
                refused += 1
                continue
            wrong.append(((found != truth) & (found != UNKNOWN)).mean())
            unknown.append((found == UNKNOWN).mean())
    print(f"\n{kind}: {len(wrong) + refused} copies, {refused} refused, {np.mean(wrong):.1%} wrong", end=" ")
    print(f"({max(wrong):.1%} at worst), {np.mean(unknown):.1%} unknown")
    assert refused <= 1
    assert np.mean(wrong) < 0.015
    assert np.mean(unknown) < 0.03


def test_pen_on_real_tissue(held_out):
    on_tissue, on_glass = [], []
    for pixels in held_out[0]:
        truth, stroke = tissue(pixels), scans.stroke_across(pixels.shape[:2])
        for colour, opacity in product(scans.PENS.values(), [None, 0.8]):
            found = mapped(scans.with_pen(pixels, stroke, colour, opacity))
            on_tissue.append(found[stroke & truth])
            on_glass.append(found[stroke & ~truth])
    on_tissue, on_glass = np.concatenate(on_tissue), np.concatenate(on_glass)
    for name, found in (("tissue", on_tissue), ("glass", on_glass)):
        print(f"\nPen on {name}:", *(f"{(found == value).mean():.1%}" for value in (0, TISSUE, UNKNOWN)), end=" ")
        print("glass, tissue, unknown")
    assert (on_tissue == 0).mean() < 0.005
    assert (on_glass == TISSUE).mean() < 0.01
