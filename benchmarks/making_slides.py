"""Large slides for the benchmarks, from real texture where it is at hand, with a mask and outlines."""

import os
from pathlib import Path

import numpy as np
import shapely
import tifffile
from outline_files import annotation, asap
from PIL import Image

from wsilab.cohorts.painting import paint
from wsilab.labels.outlines import Areas

SIDE, MPP, FACTORS = 20_480, 0.25, (1, 4, 8, 32)
_CLASSES = "classes: {other: 0, cancer: [1, tumor], normal: [2, node]}\nunlabelled: other"


def real_data(name: str) -> Path | None:
    """Return a folder of the test data, if there is any."""
    folder = Path(os.environ.get("WSILAB_TEST_DATA", "")) / name
    return folder.absolute() if "WSILAB_TEST_DATA" in os.environ and folder.exists() else None


def _texture() -> Image.Image:
    breast = real_data("breast/images")
    fields = (
        [Image.open(path) for path in sorted(breast.iterdir())]
        if breast
        else [Image.fromarray(paint(1, cancer=0.5, distinctness=0.5)[0])]
    )
    height = min(field.height for field in fields) // 32 * 32
    return Image.fromarray(np.hstack([np.asarray(one)[:height, : one.width // 32 * 32] for one in fields]))


def write_slide(
    path: Path, tile: int | None, compression: str = "jpeg", factors: tuple = FACTORS, size: tuple = (SIDE, SIDE)
) -> Path:
    """Write the texture, repeated, as an Aperio slide; in strips if there is no `tile`."""
    texture = _texture()
    with tifffile.TiffWriter(path, bigtiff=not tile) as tiff:
        for factor in factors:
            small, (width, height) = np.asarray(texture.reduce(factor)), (side // factor for side in size)
            level = np.pad(
                small, [(0, max(0, height - len(small))), (0, max(0, width - small.shape[1])), (0, 0)], "wrap"
            )
            tiff.write(
                level[:height, :width],
                tile=tile and (tile, tile),
                compression=compression,
                compressionargs={"level": 80 if compression == "jpeg" else 38},
                photometric="rgb" if compression != "jpeg" else None,
                description=f"Aperio Image Library\n{width}x{height} JPEG/RGB Q=80|AppMag = 40|MPP = {MPP}",
                metadata=None,
            )
    return path


def _ring(x: float, y: float, radius: float, seed: int) -> np.ndarray:
    turn, rng = np.linspace(0, 2 * np.pi, 2000, endpoint=False), np.random.default_rng(seed)
    length = radius * (1 + sum(0.15 / n * np.sin(n * turn + rng.uniform(0, 7)) for n in range(2, 30)))
    return (SIDE * np.stack([x + length * np.cos(turn), y + length * np.sin(turn)], axis=1)).round(1)


def rings() -> list[tuple[str, np.ndarray]]:
    """Two nodes, each with a tumour inside."""
    places = [("node", 0.3, 0.3, 0.18), ("node", 0.72, 0.7, 0.17), ("tumor", 0.3, 0.3, 0.1), ("tumor", 0.7, 0.7, 0.06)]
    return [(name, _ring(*place, seed)) for seed, (name, *place) in enumerate(places)]


def _detailed() -> np.ndarray:
    """Labels with borders all over: the texture's own where it is real."""
    breast = real_data("breast/masks")
    fields = (
        [np.asarray(Image.open(path)) // 255 for path in sorted(breast.iterdir())]
        if breast
        else [paint(1, cancer=0.5, distinctness=0.5)[1]]
    )
    row = np.hstack([one[: min(map(len, fields))] for one in fields])
    return np.pad(row, [(0, max(0, SIDE - side)) for side in row.shape], "wrap")[:SIDE, :SIDE]


def make_slides(folder: Path) -> None:
    """Write `256.svs`, `240.svs`, and the cohorts `mask.yaml`, `detailed.yaml` and `outlines.yaml` on the first."""
    if (folder / "outlines.yaml").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    for tile in (256, 240):
        write_slide(folder / f"{tile}.svs", tile)
    (folder / "labels.xml").write_text(asap(*(annotation(name, ring.tolist()) for name, ring in rings())))
    nodes, tumours = (
        shapely.MultiPolygon([shapely.Polygon(ring) for one, ring in rings() if one == name])
        for name in ("node", "tumor")
    )
    areas, centres = Areas({1: tumours, 2: nodes - tumours}), np.arange(SIDE) + 0.5
    mask = np.vstack([areas.at(centres, band) for band in np.split(centres, 40)])
    mask[mask > 2] = 0
    tifffile.imwrite(folder / "labels.tif", mask, tile=(512, 512), compression="zlib")
    tifffile.imwrite(folder / "detailed.tif", _detailed(), tile=(512, 512), compression="zlib")
    for kind, labels in {"mask": "labels.tif", "detailed": "detailed.tif", "outlines": "labels.xml"}.items():
        (folder / f"{kind}.csv").write_text(f"slide,labels\n256.svs,{labels}")
        (folder / f"{kind}.yaml").write_text(f"slides: {kind}.csv\n{_CLASSES}")
