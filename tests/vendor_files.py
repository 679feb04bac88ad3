"""Small slides in vendors' formats, and what OpenSlide makes of a file."""

import struct

import imagecodecs
import numpy as np
import openslide
import tifffile
from PIL import Image

WSI = "1.2.840.10008.5.1.4.1.1.77.1.6"


def smooth(width, height, seed=0):
    """A colourful picture that lossy codecs keep well."""
    coarse = np.random.default_rng(seed).integers(40, 220, (height // 32 + 2, width // 32 + 2, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def tiles_of(image, side):
    image = np.pad(image, [(0, -length % side) for length in image.shape[:2]] + [(0, 0)], constant_values=255)
    return [
        image[y : y + side, x : x + side] for y in range(0, len(image), side) for x in range(0, image.shape[1], side)
    ]


def by_openslide(path, level, size):
    with openslide.OpenSlide(path) as slide:
        region = slide.read_region((0, 0), level, size)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))[..., :3]


def write_svs(path, *levels, code=None, tile=64, **options):
    """`code` turns a tile's pixels into its bytes, given the level's and the tile's number."""
    with tifffile.TiffWriter(path) as tiff:
        for level, image in enumerate(levels):
            coded = code and (code(one, level, number) for number, one in enumerate(tiles_of(image, tile)))
            layout = {"shape": image.shape, "dtype": "u1", "tile": (tile, tile), "metadata": None}
            tiff.write(coded or image, description="Aperio Image Library\n|MPP = 0.5", **layout, **options)
    return path


def write_leica(path, size, areas, mpp=0.5):
    """Write a Leica slide of `size` with an image at each `(x, y)` of `areas`."""
    nm, images = round(mpp * 1000), ""
    pages = [*areas.values(), smooth(64, 64)]  # the last is the macro image
    views = [*((*corner, *image.shape[1::-1]) for corner, image in areas.items()), (0, 0, *size)]
    for number, (image, (x, y, width, height)) in enumerate(zip(pages, views, strict=True)):
        sizes = f'sizeX="{image.shape[1]}" sizeY="{len(image)}"'
        images += (
            f'<image><pixels {sizes}><dimension {sizes} r="0" ifd="{number}"/></pixels>'
            f'<view sizeX="{width * nm}" sizeY="{height * nm}" offsetX="{x * nm}" offsetY="{y * nm}"/>'
            "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{size[0] * nm}" sizeY="{size[1] * nm}">{images}</collection></scn>'
    )
    scale = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path) as tiff:
        for image in pages:
            tiff.write(image, tile=(64, 64), compression="zlib", description=xml, metadata=None, **scale)
    return path


def _item(content):
    return struct.pack("<HHI", 0xFFFE, 0xE000, len(content)) + content


def _element(tag, kind, value):
    if kind in ("US", "UL"):
        value = struct.pack("<H" if kind == "US" else "<I", value)
    elif kind == "SQ":
        value = _item(value)
    else:
        value = value.encode() + (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
    length = struct.pack("<2xI" if kind == "SQ" else "<H", len(value))
    return struct.pack("<HH", tag >> 16, tag & 0xFFFF) + kind.encode() + length + value


def write_dicom(folder, image, steps=(1, 2, 4), tile=128, mpp=(0.25, 0.25), padded=True):
    """Write a file of JPEG tiles for each downsample in `steps`, and return the finest."""
    folder.mkdir(exist_ok=True)
    for step in steps:
        level = np.asarray(Image.fromarray(image).reduce(step))
        height, width = (length + -length % tile * padded for length in level.shape[:2])
        frames = [imagecodecs.jpeg8_encode(one, level=95) for one in tiles_of(level, tile)]
        meta = _element(0x00020002, "UI", WSI) + _element(0x00020010, "UI", "1.2.840.10008.1.2.4.50")
        spacing = _element(0x00280030, "DS", f"{mpp[1] * step / 1000:g}\\{mpp[0] * step / 1000:g}")
        elements = [
            (0x00080008, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
            (0x00080016, "UI", WSI),
            (0x00080018, "UI", f"1.2.3.{step}"),
            (0x0020000E, "UI", "1.2.4"),
            (0x00209311, "CS", "TILED_FULL"),
            (0x00280002, "US", 3),
            (0x00280004, "CS", "YBR_FULL_422"),
            (0x00280006, "US", 0),
            (0x00280008, "IS", str(len(frames))),
            *((0x00280000 + low, "US", value) for low, value in [(0x10, tile), (0x11, tile), (0x100, 8), (0x101, 8)]),
            (0x00280102, "US", 7),
            (0x00280103, "US", 0),
            (0x00480006, "UL", width),
            (0x00480007, "UL", height),
            (0x52009229, "SQ", _element(0x00289110, "SQ", spacing)),
        ]
        parts = [bytes(128), b"DICM", _element(0x00020000, "UL", len(meta)), meta]
        parts += [_element(*element) for element in elements]
        parts += [b"\xe0\x7f\x10\x00OB\0\0\xff\xff\xff\xff", _item(b"")]
        parts += [*(_item(frame + bytes(len(frame) % 2)) for frame in frames), b"\xfe\xff\xdd\xe0\0\0\0\0"]
        (folder / f"{step}.dcm").write_bytes(b"".join(parts))
    return folder / f"{steps[0]}.dcm"


def damage_frame(path, number):
    content = bytearray(path.read_bytes())
    start = -1
    for _ in range(number + 1):
        start = content.index(b"\xff\xd8\xff", start + 1)
    content[start : start + 100] = bytes(100)
    path.write_bytes(content)
