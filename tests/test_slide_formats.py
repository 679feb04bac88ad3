"""Each kind of file is read rightly, by us or by OpenSlide, or is refused with its true cause."""

import os
import pickle

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from making import damage_tile, write_png, write_tiff
from PIL import Image, ImageOps
from vendor_files import by_openslide, damage_frame, smooth, write_dicom, write_leica, write_svs

from wsilab import Slide, WsilabError
from wsilab.core.errors import DamagedError
from wsilab.slides import slide as opening
from wsilab.slides.slide import slide_name

IMAGE = smooth(320, 192)
LEVELS = IMAGE, IMAGE[::2, ::2], IMAGE[::4, ::4]
PLANES = np.moveaxis(IMAGE, 2, 0)


def whole(slide, downsample=1):
    return slide.read(0, 0, *slide.size_at(downsample), downsample)


def assert_like_openslide(path, tolerance=0):
    slide = Slide(path)
    with openslide.OpenSlide(path) as theirs:
        downsamples = theirs.level_downsamples
    assert len(slide.downsamples) == len(downsamples), path.name
    for level, downsample in enumerate(slide.downsamples):
        size = [min(length, 3200) for length in slide.size_at(downsample)]
        errors = np.abs(slide.read(0, 0, *size, downsample).astype(np.int16) - by_openslide(path, level, size))
        # At an odd downsample OpenSlide can start a read only near a pixel's corner, and interpolates.
        exact = errors if downsamples[level].is_integer() else errors[:512, :512]
        assert exact.max() <= tolerance, (path.name, level)
        assert errors.mean() < 2, (path.name, level)


def ycbcr_jpeg_2000(tile, *_):
    return imagecodecs.jpeg2k_encode(np.asarray(Image.fromarray(tile).convert("YCbCr")), codecformat="j2k", mct=False)


def jpeg_but_one(missing):
    return lambda tile, *place: b"" if place == missing else imagecodecs.jpeg8_encode(tile)


def with_alpha(image):
    alpha = np.linspace(0, 255, image.shape[1]).astype(np.uint8) + np.zeros((len(image), 1), np.uint8)
    return np.dstack([(image * (alpha[..., None] / 255)).astype(np.uint8), alpha])


def in_mode(mode):
    return [np.asarray(Image.fromarray(level).convert(mode)) for level in LEVELS]


def unmarked_second_picture(path):
    with tifffile.TiffWriter(path) as tiff:
        for image in (IMAGE, smooth(160, 96, seed=1)):
            tiff.write(image, tile=(64, 64), metadata=None)


COLOURMAP = np.random.default_rng(0).integers(0, 256, (3, 256)).astype(np.uint16)
DIRECT = {
    "jpeg.svs": lambda path: write_svs(path, *LEVELS, compression="jpeg"),
    "rgb-jpeg-2000.svs": lambda path: write_svs(
        path, *LEVELS, compression=33005, compressionargs={"codecformat": "j2k"}
    ),
    "jpeg.tif": lambda path: write_tiff(path, *LEVELS, compression="jpeg"),
    "lzw.tif": lambda path: write_tiff(path, *LEVELS, compression="lzw", predictor=True),
    "grey.tif": lambda path: write_tiff(path, *in_mode("L")),
    "white-is-zero.tif": lambda path: write_tiff(path, *in_mode("L"), photometric="miniswhite"),
    "four-bits.tif": lambda path: write_tiff(path, *(level >> 4 for level in in_mode("L")), bitspersample=4),
    "palette.tif": lambda path: write_tiff(path, *in_mode("L"), colormap=COLOURMAP * 257),
    "eight-bit-palette.tif": lambda path: write_tiff(path, *in_mode("L"), colormap=COLOURMAP),
    "premultiplied.tif": lambda path: write_tiff(path, *map(with_alpha, LEVELS), extrasamples=["assocalpha"]),
    "unmarked-second-picture.tif": unmarked_second_picture,
}
LEFT_TO_OPENSLIDE = {
    "ycbcr-jpeg-2000.svs": lambda path: write_svs(path, *LEVELS, code=ycbcr_jpeg_2000, compression=33003),
    "tagged-ycbcr.svs": lambda path: write_svs(
        path, *LEVELS, code=ycbcr_jpeg_2000, compression=33003, photometric="ycbcr", subsampling=(1, 1)
    ),
    "missing-tile.svs": lambda path: write_svs(path, *LEVELS, code=jpeg_but_one((1, 1)), compression="jpeg"),
    "cmyk.tif": lambda path: write_tiff(path, *in_mode("CMYK"), photometric="separated"),
    "ycbcr.tif": lambda path: write_tiff(path, *in_mode("YCbCr"), photometric="ycbcr", subsampling=(1, 1)),
}


@pytest.mark.parametrize("name", DIRECT)
def test_what_we_decode_equals_openslide_at_every_level(tmp_path, monkeypatch, name):
    monkeypatch.setattr(opening, "open_vendor", None)
    DIRECT[name](tmp_path / name)
    assert_like_openslide(tmp_path / name, tolerance=int(name == "premultiplied.tif"))


@pytest.mark.parametrize("name", LEFT_TO_OPENSLIDE)
def test_unfamiliar_codings_are_left_to_openslide(tmp_path, name):
    LEFT_TO_OPENSLIDE[name](tmp_path / name)
    assert_like_openslide(tmp_path / name)
    for step, level in zip((1, 2, 4), LEVELS, strict=True):
        assert np.abs(whole(Slide(tmp_path / name), step).astype(int) - level).mean() < 4


def test_real_files_equal_openslide_at_every_level(data):
    unread = []
    for path in sorted([*data.glob("formats/slides/**/*.*"), *data.glob("misread/vendors/**/*.*")]):
        try:
            openslide.OpenSlide(path).read_region((0, 0), 0, (1, 1))
        except openslide.OpenSlideError:
            unread.append(path.suffix)
        else:
            assert_like_openslide(path, tolerance=int(path.name == "1065626.svs"))
    assert sorted(unread) == [".czi", ".md", ".tiff", ".tiff", ".tiff"]


def test_the_vendors_files(data):
    folder = data / "misread/vendors"
    assert Slide(folder / "padded-dicom/l2.dcm").downsamples == (1, 2, 4, 8)
    assert Slide(folder / "sparse.tif").areas == ((256, 256, 768, 768),)
    assert Slide(folder / "two_scenes.czi").areas == ((0, 0, 256, 256), (1000, 600, 256, 256))
    assert Slide(folder / "leica_two.scn").areas == ((600, 900, 512, 512), (2400, 2600, 512, 512))
    with pytest.raises(WsilabError, match=r"OpenSlide does not read \(JPEG XR.*Convert"):
        Slide(folder / "jxr.czi")


@pytest.mark.parametrize("steps", [(1, 2, 4, 8), (1, 3), (1, 32)])
def test_dicom_levels_padded_to_whole_tiles(tmp_path, steps):
    image = np.full((1152, 1664, 3), 230, np.uint8)
    image[960:, 1536:] = 0
    slide = Slide(write_dicom(tmp_path, image, steps))
    assert slide.downsamples == steps
    for step in steps:
        assert (np.argwhere(whole(slide, step)[..., 0] < 115).min(axis=0) * step).tolist() == [960, 1536]


def test_scanned_areas(tmp_path):
    plain = Slide(write_tiff(tmp_path / "a.tif", IMAGE))
    assert (plain.origin, plain.areas) == ((0, 0), ((0, 0, 320, 192),))
    one = Slide(write_leica(tmp_path / "one.scn", (900, 800), {(100, 200): IMAGE}))
    assert (one.origin, one.areas) == ((100, 200), ((100, 200, 320, 192),))
    two = Slide(write_leica(tmp_path / "two.scn", (900, 800), {(100, 200): IMAGE, (500, 50): IMAGE}))
    assert (two.origin, two.areas) == ((100, 50), ((100, 200, 320, 192), (500, 50, 320, 192)))


@pytest.mark.parametrize("options", [{}, {"colormap": COLOURMAP * 257}, {"photometric": "miniswhite"}])
def test_a_sparse_tiff_has_openslides_bounds_and_white_gaps(tmp_path, options):
    tiles = (imagecodecs.zlib_encode(bytes(64 * 64)) if number in (5, 11) else b"" for number in range(12))
    tifffile.imwrite(
        tmp_path / "a.tif", tiles, shape=(150, 230), dtype="u1", tile=(64, 64), compression="zlib", **options
    )
    slide, stated = Slide(tmp_path / "a.tif"), openslide.OpenSlide(tmp_path / "a.tif").properties
    assert slide.areas == (tuple(int(stated[f"openslide.bounds-{key}"]) for key in ("x", "y", "width", "height")),)
    assert slide.origin == (64, 64)
    assert slide.read(0, 0, 230, 64).min() == 255


def write_ome(path, *images):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for image, metadata in images:
            tiff.write(image, photometric="rgb" if image.shape[-1] == 3 else "minisblack", metadata=metadata)
    return path


def channels(*names):
    return {"axes": "CYX", "Channel": {"Name": list(names)}}


def write_qptiff(path, *pages):
    xml = "<PerkinElmer-QPI-ImageDescription><ImageType>FullResolution</ImageType></PerkinElmer-QPI-ImageDescription>"
    with tifffile.TiffWriter(path) as tiff:
        for page in pages:
            tiff.write(page, tile=(64, 64), software="PerkinElmer-QPI", description=xml, metadata=None)
    return path


def test_a_brightfield_qptiff(tmp_path):
    assert np.array_equal(whole(Slide(path := write_qptiff(tmp_path / "a.qptiff", IMAGE))), IMAGE)
    assert slide_name(path) == "a"


def test_an_ome_tiffs_scale_is_that_of_its_scan(tmp_path):
    overview = LEVELS[2], {"PhysicalSizeX": 4, "PhysicalSizeXUnit": "mm"}
    assert Slide(write_ome(tmp_path / "a.ome.tif", overview, (IMAGE, {"PhysicalSizeX": 0.5}))).mpp == 0.5
    assert Slide(write_ome(tmp_path / "b.ome.tif", (LEVELS[2], {"PhysicalSizeX": 4}), (IMAGE, {}))).mpp is None


def test_ome_channels_are_put_in_order_by_name(tmp_path):
    path = write_ome(tmp_path / "a.ome.tif", (PLANES[[2, 0, 1]], channels("Blue", "Red", "Green")))
    assert np.array_equal(whole(Slide(path)), IMAGE)


def test_imagejs_scale(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, imagej=True, resolution=(4, 4), metadata={"unit": "micron"})
    assert Slide(tmp_path / "a.tif").mpp == 0.25


def with_compression(path, number):
    with tifffile.TiffFile(write_tiff(path, IMAGE), mode="r+") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(number)


def pages(path, images, **options):
    tifffile.imwrite(path, images, photometric="rgb" if images.ndim == 4 else "minisblack", metadata=None, **options)


FINE, OBLONG = {"PhysicalSizeX": 0.5}, {"resolution": (5000, 2500), "resolutionunit": "centimeter"}
REFUSED = {
    "pages.tif": (lambda path: pages(path, PLANES), "3 pages"),
    "tiled-pages.tif": (lambda path: pages(path, PLANES, tile=(64, 64)), "3 pages"),
    "rgb-pages.tif": (lambda path: pages(path, np.stack([IMAGE] * 2)), "2 pages"),
    "imagej.tif": (lambda path: tifffile.imwrite(path, PLANES, imagej=True, metadata={"axes": "CYX"}), "3 pages"),
    "grey-samples.tif": (lambda path: pages(path, IMAGE, planarconfig="contig"), "3 channels"),
    "fourth-sample.tif": (lambda path: write_tiff(path, with_alpha(IMAGE), extrasamples=[0]), "4 channels"),
    "dyes.qptiff": (lambda path: write_qptiff(path, *PLANES), "fluorescence"),
    "one-dye.qptiff": (lambda path: write_qptiff(path, PLANES[0]), "fluorescence"),
    "dyes.ome.tif": (lambda path: write_ome(path, (PLANES, channels("DAPI", "FITC", "Cy5"))), "DAPI, FITC, Cy5"),
    "depths.ome.tif": (lambda path: write_ome(path, (PLANES, {"axes": "ZYX"})), "3 focal planes"),
    "scans.ome.tif": (lambda path: write_ome(path, (IMAGE, FINE), (IMAGE[:99], FINE)), "2 scanned images"),
    "deep.tif": (lambda path: write_tiff(path, IMAGE.astype(np.uint16) * 16), "8-bit"),
    "deep.png": (lambda path: path.write_bytes(imagecodecs.png_encode(IMAGE.astype(np.uint16) * 16)), "16 bits"),
    "deep.jpg": (lambda path: path.write_bytes(imagecodecs.jpeg8_encode(IMAGE.astype(np.uint16) * 16)), "8 bits"),
    "cmyk.jpg": (lambda path: Image.fromarray(IMAGE).convert("CMYK").save(path), "CMYK"),
    "cmyk-strips.tif": (lambda path: Image.fromarray(IMAGE).convert("CMYK").save(path), "SEPARATED"),
    "odd-colours.tif": (lambda path: write_tiff(path, IMAGE, photometric="icclab"), "ICCLAB"),
    "odd-codec.tif": (lambda path: with_compression(path, 34661), "JBIG"),
    "unknown-codec.tif": (lambda path: with_compression(path, 60123), "60123"),
    "oblong.tif": (lambda path: write_tiff(path, IMAGE, **OBLONG), "2 µm wide and 4 µm high"),
    "oblong.ome.tif": (lambda path: write_ome(path, (IMAGE, FINE | {"PhysicalSizeY": 0.51})), "0.51 µm high"),
    "1.dcm": (lambda path: write_dicom(path.parent, IMAGE, mpp=(2, 4)), "µm wide and"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_neither_reads_is_refused_with_its_cause(tmp_path, name):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(WsilabError, match=cause) as refusal:
        Slide(tmp_path / name)
    assert "damaged" not in str(refusal.value)


def test_pixels_that_are_nearly_square_pass(tmp_path):
    assert Slide(write_tiff(tmp_path / "a.tif", IMAGE, resolution=(5000, 4970), resolutionunit="centimeter")).mpp == 2


def test_a_pngs_transparent_colour_is_white(tmp_path):
    Image.fromarray(np.uint8([[[0, 0, 0], [9, 8, 7]]])).save(tmp_path / "a.png", transparency=(0, 0, 0))
    assert Slide(tmp_path / "a.png").read(0, 0, 2, 1).tolist() == [[[255, 255, 255], [9, 8, 7]]]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_orientation(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(image := smooth(700, 530)).save(tmp_path / name, exif=exif)
    stored = Image.fromarray(image if name == "a.tif" else np.asarray(Image.open(tmp_path / name)))
    stored.getexif()[274] = orientation
    slide, unturned = Slide(tmp_path / name), pickle.loads(pickle.dumps(Slide(tmp_path / name, upright=False)))
    assert slide.orientation == unturned.orientation == orientation
    assert np.array_equal(whole(slide), ImageOps.exif_transpose(stored))
    assert np.array_equal(whole(unturned), stored)
    assert slide.areas == ((0, 0, *slide.size),)


def test_orientation_stated_after_a_pngs_pixels(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(IMAGE).save(path := tmp_path / "a.png", exif=exif)
    content = path.read_bytes()
    start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
    path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert np.array_equal(whole(Slide(path)), np.rot90(IMAGE, -1))


def test_a_turned_pyramid_with_padded_levels(tmp_path):
    padded = np.pad(LEVELS[1], [(0, 32), (0, 32), (0, 0)])
    slide = Slide(write_tiff(tmp_path / "a.tif", IMAGE, padded, extratags=[(274, "H", 1, 6, False)]))
    assert np.array_equal(whole(slide, 2), np.rot90(LEVELS[1], -1))


@pytest.mark.filterwarnings("ignore:.*damaged tiles")
@pytest.mark.parametrize("downsample", [0.5, 1, 2, 2.5, 8, 13.7, 32])
@pytest.mark.parametrize("name", ["a.tif", "turned.tif", "1.dcm"])
def test_damage_stays_the_size_of_its_tile(tmp_path, name, downsample):
    image, path = smooth(640, 640), tmp_path / name
    if name == "1.dcm":
        write_dicom(tmp_path, image, steps=(1,))
    else:
        write_tiff(
            path, image, tile=128, compression="zlib", extratags=[(274, "H", 1, 6 if name == "turned.tif" else 1)]
        )
    expected = whole(Slide(path), downsample)
    (damage_frame if name == "1.dcm" else damage_tile)(path, 12)  # from 256 to 384, both ways
    slide = Slide(path)
    pixels, damaged = slide.salvage(0, 0, *slide.size_at(downsample), downsample)
    places, filter_reach = np.argwhere(damaged), 3 / min(1, downsample) + 0.5
    assert [*places.min(axis=0), *places.max(axis=0) + 1] == pytest.approx(
        np.divide([256, 256, 384, 384], downsample), abs=0 if downsample in (1, 2, 8, 32) else filter_reach
    )
    assert np.array_equal(pixels[~damaged], expected[~damaged])
    assert pixels[damaged].min() == 255
    assert np.array_equal(slide.read(0, 0, 4, 4, downsample), expected[:4, :4])
    with pytest.raises(DamagedError):
        slide.read(320, 320, 1, 1, downsample)


@pytest.mark.filterwarnings("ignore:.*damaged tiles")
def test_damage_on_a_level_of_an_odd_downsample(tmp_path):
    path = write_dicom(tmp_path, smooth(1664, 1152), steps=(1, 2))
    damage_frame(tmp_path / "2.dcm", 12)
    damaged = Slide(path).salvage(0, 0, 832, 576, 2)[1]
    assert damaged[128:256, 640:768].all()
    assert damaged.sum() < 1.2 * 128**2


def test_names_that_are_not_utf_8(tmp_path):
    try:
        (folder := tmp_path / os.fsdecode(b"d\xe9j\xe0")).mkdir()
    except (OSError, UnicodeError):
        pytest.skip("this file system has no such names")
    assert Slide(write_tiff(folder / "a.tif", IMAGE, tile=None)).size == (320, 192)
    with pytest.raises(WsilabError, match=r"caf\\xe9\.png .* Rename it") as refusal:
        Slide(write_png(folder / os.fsdecode(b"caf\xe9.png"), IMAGE))
    assert str(refusal.value).isascii()


@pytest.mark.parametrize("description", ["Label: tumour slide 3", "lymph node\nmacro metastasis"])
def test_a_scan_is_no_label_image_whatever_its_description(tmp_path, description):
    slide = Slide(write_tiff(tmp_path / "a.tif", *LEVELS, description=description))
    assert (slide.size, len(slide.downsamples)) == (IMAGE.shape[1::-1], len(LEVELS))
