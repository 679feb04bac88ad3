import os
import pickle

import numpy as np
import openslide
import psutil
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from making import damage_tile, noise, write_png, write_tiff
from PIL import Image

from wsilab import Slide, WsilabError
from wsilab.slides import raster
from wsilab.slides import slide as opening
from wsilab.slides.slide import slide_fingerprint

RED = [255, 0, 0]


def marked(width, height, side=128):
    image = np.full((height, width, 3), 200, np.uint8)
    image[-side:, -side:] = RED
    return image


def padded(image, tile):
    return np.pad(image, [(0, -length % tile) for length in image.shape[:2]] + [(0, 0)] * (image.ndim - 2))


@pytest.fixture(params=["own", "openslide"])
def reader(request, monkeypatch):
    """Run a test on our own decoding, and on the path that vendors' formats take."""
    monkeypatch.setattr(opening, "is_vendor_format", lambda _: request.param == "openslide")


def test_every_real_slide_opens_and_matches_openslide(data):
    compared = 0
    for path in sorted(data.glob("formats/slides/**/*.*")):
        slide = Slide(path)
        size = min(slide.size[0], 2500), min(slide.size[1], 3000)
        x, y = (slide.size[0] - size[0], slide.size[1] - size[1])
        pixels = slide.read(x, y, *size)
        assert slide.overview()[0].any()
        try:
            expected = np.asarray(openslide.OpenSlide(path).read_region((x, y), 0, size))[..., :3]
        except openslide.OpenSlideError:
            continue
        compared += 1
        assert np.abs(pixels.astype(int) - expected).max() <= (path.name == "1065626.svs"), path.name
    assert compared == 9


def test_empty_tiles_and_the_outside_are_white(tmp_path, reader):
    tiles = iter([noise(64, 64), None, None, noise(64, 64, 1)])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(128, 128, 3), dtype="u1", tile=(64, 64), compression="zlib")
    expected = np.full((148, 148, 3), 255)
    expected[10:74, 10:74], expected[74:138, 74:138] = noise(64, 64), noise(64, 64, 1)
    assert np.array_equal(Slide(tmp_path / "a.tif").read(-10, -10, 148, 148), expected)


def test_transparency_is_white(tmp_path):
    rgba = np.array([[[0, 0, 0, 0], [9, 8, 7, 255]]], np.uint8)
    for path in (write_png(tmp_path / "a.png", rgba), write_tiff(tmp_path / "a.tif", rgba)):
        assert Slide(path).read(0, 0, 2, 1).tolist() == [[[255, 255, 255], [9, 8, 7]]]


def test_a_vendors_background_colour_fills_the_outside(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "is_vendor_format", lambda _: True)
    stated = {"openslide.background-color": "F0E0D0", "openslide.bounds-x": "7", "openslide.bounds-y": "9"}
    monkeypatch.setattr(openslide.OpenSlide, "properties", stated)
    slide = Slide(write_tiff(tmp_path / "a.tif", noise(70, 70)))
    assert (slide.read(70, 0, 1, 1).tolist(), slide.origin) == ([[[240, 224, 208]]], (7, 9))


@pytest.mark.parametrize("downsample", [1, 2, 4, 6.3, 16, 32, 40])
def test_the_far_corner_is_found_at_every_scale(tmp_path, reader, downsample):
    image = marked(2051, 1283, side=170)
    levels = [image[::step, ::step][: 1283 // step, : 2051 // step] for step in (1, 4, 16, 32)]
    slide = Slide(write_tiff(tmp_path / "a.tif", *levels))
    ripple = 2 if downsample == 40 else 0  # there the marker is narrower than Lanczos's filter
    assert slide.read(1960, 1190, 1, 1, downsample)[0, 0].tolist() == pytest.approx(RED, abs=ripple)
    assert slide.read(1780, 1190, 1, 1, downsample).tolist() == [[[200] * 3]]


def test_a_scale_between_levels_comes_from_the_finer_one(tmp_path):
    levels = [np.full((1024 // step, 1024 // step, 3), step, np.uint8) for step in (1, 4, 16, 32)]
    slide = Slide(write_tiff(tmp_path / "a.tif", *levels))
    assert [slide.read(0, 0, 1, 1, step)[0, 0, 0] for step in (3.9, 4, 8, 15, 16, 31, 64)] == [1, 4, 4, 4, 16, 16, 32]


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return write_tiff(tmp_path_factory.mktemp("noisy") / "a.tif", noise(1201, 903), noise(300, 225))


@given(
    st.sampled_from([0.7, 1, 1.5, 2, 3, 4, 4.0003, 5.3]), st.integers(0, 150), st.integers(0, 100), st.integers(1, 70)
)
def test_pieces_equal_the_whole(noisy, downsample, column, row, side):
    whole = Slide(noisy).read(0, 0, 220, 170, downsample)
    piece = Slide(noisy).read(column * downsample, row * downsample, side, side, downsample)
    assert np.array_equal(piece, whole[row : row + side, column : column + side])


@pytest.mark.parametrize("downsample", [1, 2.5])
def test_patches_equal_reads(noisy, downsample):
    slide = Slide(noisy)
    patches = list(slide.patches(size=100, stride=70, downsample=downsample))
    assert len(patches) == {1: 16 * 12, 2.5: 6 * 4}[downsample]
    assert all(np.array_equal(pixels, slide.read(x, y, 100, 100, downsample)) for x, y, pixels in patches)


def test_each_stored_tile_is_decoded_once(noisy, monkeypatch):
    made, put = [], raster._cache.put
    monkeypatch.setattr(raster._cache, "put", lambda key, tile: made.append(key) or put(key, tile))
    list(Slide(noisy).patches(size=100, stride=25))
    assert len(made) == len(set(made)) == 19 * 15


def test_levels_padded_to_whole_tiles(tmp_path):
    image = marked(2304, 1280)
    slide = Slide(write_tiff(tmp_path / "a.tif", *(padded(image[:: 2**n, :: 2**n], 64) for n in range(7))))
    for step in (8, 16, 32, 64):
        assert np.array_equal(slide.read(0, 0, *slide.size_at(step), step), image[::step, ::step])


@pytest.mark.parametrize(
    ("stated", "given", "expected"),
    [(None, None, None), (353, None, None), (0.005, None, None), (0.25, None, 0.25), (0.25, 0.5, 0.5)],
)
def test_microns_per_pixel(tmp_path, stated, given, expected):
    assert Slide(write_tiff(tmp_path / "a.tif", noise(8, 8), mpp=stated), given).mpp == expected


def test_one_damaged_tile_spoils_no_other(tmp_path, reader):
    image = noise(1100, 128)
    damage_tile(write_tiff(tmp_path / "a.tif", image, compression="zlib"), 0)
    slide = Slide(tmp_path / "a.tif")
    with pytest.raises(WsilabError, match=r"a\.tif is damaged"):
        slide.read(0, 0, 10, 10)
    assert np.array_equal(slide.read(600, 0, 500, 128), image[:, 600:])
    with pytest.warns(UserWarning, match="damaged"):
        damaged = slide.salvage(0, 0, 550, 64, 2)[1]
    assert damaged[:32, :32].all()
    assert not damaged[:, 300:].any()


def test_a_huge_single_level_reads_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "CACHE_BYTES", 8 << 20)
    tile = tifffile.TIFF.COMPRESSORS[8](np.full((512, 512, 3), 90, np.uint8))
    options = {"shape": (10_240, 20_480, 3), "dtype": "u1", "tile": (512, 512), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", iter([tile] * 800), **options)
    before = psutil.Process().memory_info().rss
    pixels, downsample = Slide(tmp_path / "a.tif").overview()
    assert (pixels.shape, downsample, np.unique(pixels).tolist()) == ((320, 640, 3), 32, [90])
    assert psutil.Process().memory_info().rss - before < 300 << 20  # the slide is 600 MiB


def test_a_slide_smaller_than_a_patch(tmp_path):
    assert list(Slide(write_png(tmp_path / "a.png", noise(9, 500))).patches(size=10, stride=5)) == []


def ome(path, image, axes="YXS", **options):
    metadata = {"axes": axes, "PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(image, subifds=1, tile=(64, 64), metadata=metadata, **options)
        tiff.write(image[::2, ::2] if axes == "YXS" else image[:, ::2, ::2], subfiletype=1, tile=(64, 64), **options)


WRITERS = {
    "strips.tif": lambda path, image: write_tiff(path, image, tile=None, rowsperstrip=7, compression="lzw"),
    "one-strip.tif": lambda path, image: write_tiff(path, image, tile=None, rowsperstrip=len(image)),
    "webp.tif": lambda path, image: write_tiff(path, image, compression="webp", compressionargs={"lossless": True}),
    "planar.tif": lambda path, image: write_tiff(
        path, np.moveaxis(image, 2, 0), photometric="rgb", planarconfig="separate"
    ),
    "a.ome.tif": ome,
    "channels.ome.tif": lambda path, image: ome(path, np.moveaxis(image, 2, 0), "CYX", photometric="minisblack"),
    "a.png": write_png,
}


@pytest.mark.parametrize("size", [(150, 101), (2300, 1900)])
@pytest.mark.parametrize("name", WRITERS)
def test_formats_that_openslide_does_not_open(tmp_path, name, size):
    image = np.tile(noise(150, 101), (19, 16, 1))[: size[1], : size[0]]
    WRITERS[name](tmp_path / name, image)
    slide = Slide(tmp_path / name)
    assert np.array_equal(slide.read(0, 0, *size), image)
    if "ome" in name:
        assert slide.mpp == 0.5
        assert np.array_equal(slide.read(0, 0, 70, 50, 2), image[:100:2, :140:2])


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.png", "L"), ("a.png", "P"), ("a.tif", "P"), ("a.png", "LA")]
)
def test_pictures_in_other_modes(tmp_path, name, mode):
    Image.fromarray(noise(40, 30)).convert(mode).save(tmp_path / name)
    assert np.array_equal(Slide(tmp_path / name).read(0, 0, 40, 30), Image.open(tmp_path / name).convert("RGB"))


@pytest.mark.parametrize("kept", [0, 0.0001, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg"])
def test_a_file_cut_short(tmp_path, name, kept):
    path = (write_tiff if name == "a.tif" else write_png)(tmp_path / name, noise(300, 300))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(WsilabError, match=r"cut short|damaged"):
        Slide(path).read(0, 0, 300, 300)


@pytest.mark.parametrize("suffix", [".ndpi", ".mrxs", ".scn"])
def test_vendors_formats_go_through_openslide_even_if_they_are_tiff(tmp_path, suffix):
    with pytest.raises(WsilabError, match="OpenSlide"):
        Slide(write_tiff(tmp_path / f"a{suffix}", noise(64, 64), tile=None))


def test_an_mrxs_slide_is_its_file_and_its_folder(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.mrxs").write_text("same")
        (tmp_path / name).mkdir()
        (tmp_path / name / "Data0000.dat").write_text(name)
    assert slide_fingerprint(tmp_path / "a.mrxs") != slide_fingerprint(tmp_path / "b.mrxs")


def test_hundreds_of_slides_keep_files_and_cache_bounded(tmp_path, reader, monkeypatch):
    monkeypatch.setattr(raster, "CACHE_BYTES", 1 << 20)
    before = len(psutil.Process().open_files())
    slides = [Slide(write_tiff(tmp_path / f"{number}.tif", noise(64, 64, number))) for number in range(200)]
    assert all(np.array_equal(slide.read(0, 0, 64, 64), noise(64, 64, n)) for n, slide in enumerate(slides))
    assert len(psutil.Process().open_files()) - before <= 32
    assert raster._cache.bytes <= 1 << 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_slide_survives_a_fork_and_a_pickle(noisy, reader):
    slide = Slide(noisy)
    expected = slide.read(0, 0, 900, 900)
    if not (child := os.fork()):
        os._exit(int(not np.array_equal(slide.read(0, 0, 900, 900), expected)))
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(pickle.loads(pickle.dumps(slide)).read(0, 0, 900, 900), expected)


def test_a_label_image_is_never_a_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        tiff.write(
            np.full((256, 256, 3), 50, np.uint8), tile=(64, 64), description="Aperio Image|MPP = 0.5", metadata=None
        )
        tiff.write(noise(64, 64), description="Aperio Image\nlabel 64x64", subfiletype=1, metadata=None)
    assert np.unique(Slide(tmp_path / "a.svs").overview(64)[0]).tolist() == [50]


def test_limits_and_kinds_that_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "long.tif", shape=(16, 1_000_001), dtype="u1")
    with pytest.raises(WsilabError, match="1,000,000"):
        Slide(tmp_path / "long.tif")
    with pytest.raises(WsilabError, match="8-bit"):
        Slide(write_tiff(tmp_path / "deep.tif", noise(8, 8).astype(np.uint16)))
    with pytest.raises(WsilabError, match="no such file"):
        Slide(tmp_path / "missing.svs")


@pytest.mark.parametrize("lost", [slice(3000, 7096), slice(20_000, None)])
def test_a_jpeg_tile_that_has_lost_part_of_its_data(tmp_path, lost):
    path = write_tiff(tmp_path / "a.tif", noise(256, 256), tile=256, compression="jpeg")
    with tifffile.TiffFile(path) as tiff:
        [offset], [length] = tiff.pages[0].dataoffsets, tiff.pages[0].databytecounts
    content = np.fromfile(path, np.uint8)
    content[offset : offset + length][lost] = 0
    content.tofile(path)
    with pytest.raises(WsilabError, match="damaged"):
        Slide(path).read(0, 0, 9, 9)


def test_a_palettes_transparent_entry_is_white(tmp_path):
    Image.new("P", (2, 2)).save(tmp_path / "a.png", transparency=0)
    assert Slide(tmp_path / "a.png").read(0, 0, 2, 2).min() == 255


def test_wide_strips_are_tiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WSILAB_CACHE", str(tmp_path / "cache"))
    image = noise(8300, 40)
    slide = Slide(write_tiff(tmp_path / "wide.tif", image, tile=None, rowsperstrip=16))
    assert np.array_equal(slide.read(8000, 0, 300, 40), image[:, 8000:])
    assert len(list(tmp_path.glob("cache/tiles/*.tif"))) == 1


@pytest.mark.parametrize("downsample", [0.95, 1.075, 1.86])
def test_a_scale_between_levels_is_as_sharp_as_the_slide(tmp_path, downsample):
    stripes = 128 + 60 * np.sin(np.arange(1024) * 2 * np.pi / (4 * downsample))  # four output pixels apart
    slide = Slide(write_tiff(tmp_path / "a.tif", np.broadcast_to(stripes[:, None], (64, 1024, 3)).round().astype("u1")))
    assert slide.read(64, 16, 400, 1, downsample).std() == pytest.approx(stripes.std(), rel=0.04)
