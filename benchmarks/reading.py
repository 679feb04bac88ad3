"""Reading, indexing and extracting patches."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, product

import imagecodecs
import numpy as np
import pandas as pd
import tifffile
from making_slides import SIDE, rings
from PIL import Image, ImageDraw
from racing import FOLDER, ours, peer, race

from wsilab import Cohort, Slide, index_patches
from wsilab.cli import app
from wsilab.core.threads import CORES
from wsilab.patches.batches import ordered_batches, windows

ROWS = 6144  # of each slide's pixels, from the top


def _close(mine, theirs):
    """JPEG decoders may differ in how they smooth colour."""
    return mine.shape == theirs.shape and np.abs(mine.astype(int) - theirs).mean() < 1.5


def _readers(path, size, corners, libraries=("fastslide", "OpenSlide", "tiffslide", "TIAToolbox")):
    return {
        f"{library} on {threads}": peer(
            "patches", library=library, path=path, size=size, corners=corners, threads=threads
        )
        for library in libraries
        for threads in ({1, CORES} if library == "fastslide" else {CORES})
    }


def _sweep(tile, size, stride, target):
    path = FOLDER / f"{tile}.svs"
    corners = [(x, y) for y, x in product(range(0, ROWS - size + 1, stride), range(0, SIDE - size + 1, stride))]

    def patches(_):
        found = islice(Slide(path).patches(size=size, stride=stride), 0, len(corners))
        return np.array([patch.copy() for number, (_, _, patch) in enumerate(found) if number % 100 == 0])

    title = f"Slide.patches: {len(corners):,} of {size} px at stride {stride}, on JPEG tiles of {tile}"
    race(title, {"wsilab": (ours(patches), target)}, _readers(path, size, corners), _close)
    return path, patches


def overlapping():
    """Patches of 384 px at a stride of 192, beside the peers and beside decoding alone."""
    path, patches = _sweep(256, 384, 192, 6)
    with tifffile.TiffFile(path) as tiff, path.open("rb") as file:
        page = tiff.pages[0]
        places = islice(zip(page.dataoffsets, page.databytecounts, strict=True), SIDE * ROWS // 256**2)
        tiles = [(file.seek(offset), file.read(length))[1] for offset, length in places]

    def decode(_):
        with ThreadPoolExecutor(CORES) as pool:
            list(
                pool.map(
                    lambda first: sum(len(imagecodecs.jpeg8_decode(one)) for one in tiles[first::CORES]), range(CORES)
                )
            )

    race(
        "The same, beside decoding its tiles from memory",
        {"wsilab": (ours(patches), 0.7)},
        {"decoding": ours(decode)},
    )


def misaligned():
    """Patches of 256 px on tiles of 240."""
    _sweep(240, 256, 256, 2.5)


def shuffled():
    """Batches of patches in random order."""
    rows = index_patches(Cohort.load(FOLDER / "mask.yaml"), downsample=1).sample(1000, random_state=0)

    def batches(_):
        cohort = Cohort.load(FOLDER / "mask.yaml")
        found = ordered_batches(windows(cohort, rows, 384, cohort.scale(1), np.zeros(len(rows), np.uint8)), 5)
        return np.array([pixels[0] for number, (pixels, _) in enumerate(found) if number % 20 == 0])

    rivals = _readers(FOLDER / "256.svs", 384, rows[["x", "y"]].to_numpy().tolist(), ["OpenSlide"])
    race("Shuffled batches: 1,000 patches of 384 px", {"wsilab": (ours(batches), 2)}, rivals, _close)


def _count_each(mask):
    def count(y):
        patches = (mask[y : y + 384, x : x + 384] for x in range(0, SIDE - 383, 192))
        return [(np.count_nonzero(patch == 1), np.count_nonzero(patch == 2)) for patch in patches]

    with ThreadPoolExecutor(CORES) as pool:
        return np.concatenate(list(pool.map(count, range(0, SIDE - 383, 192))))


def _drawn():
    mask = Image.new("L", (SIDE, SIDE))
    for name, ring in rings():
        ImageDraw.Draw(mask).polygon((ring - 0.5).ravel().tolist(), fill=1 if name == "tumor" else 2)
    return np.asarray(mask)


def index():
    """The patch index at full resolution, from a cold cache."""
    for kind, mask in {
        "mask": partial(tifffile.imread, FOLDER / "labels.tif", maxworkers=CORES),
        "detailed": partial(tifffile.imread, FOLDER / "detailed.tif", maxworkers=CORES),
        "outlines": _drawn,
    }.items():
        mine = ours(
            lambda _, kind=kind: index_patches(Cohort.load(FOLDER / f"{kind}.yaml"), downsample=1)[
                ["cancer_pixels", "normal_pixels"]
            ]
        )
        rivals = {"NumPy on threads": ours(lambda _, mask=mask: _count_each(mask()))}
        slack = 0.01 * 384**2 * (kind == "outlines")  # Pillow also fills the pixels that an outline touches
        race(
            f"Patch index from {kind.replace('detailed', 'a mask with borders all over')}",
            {"wsilab": (mine, 5)},
            rivals,
            lambda a, b, most=slack: np.abs(a - b).max().max() <= most,
        )


def extract():
    """`wsilab extract`, beside a loop that is given the windows."""

    def command(out):
        app(["extract", str(FOLDER / "nodes.yaml"), "--out", str(out / "patches")], standalone_mode=False)
        return lambda: _sample(out)

    def _sample(out):
        files = sorted(out.rglob("*_*.tif"), key=lambda path: path.name)
        return np.array([tifffile.imread(path) for path in files[::50]]), sum(path.stat().st_size for path in files)

    def loop(threads, out):
        return peer("extract", path=FOLDER / "256.svs", size=256, corners=corners, out=None, threads=threads)(out)[
            0
        ], _sample(out)

    (FOLDER / "nodes.yaml").write_text("slides: outlines.csv\nclasses: {cancer: tumor, normal: node}")
    if not (listing := FOLDER / "extracted/patches/patches.csv").exists():
        ours(command)(FOLDER / "extracted")
    corners = pd.read_csv(listing)[["x", "y"]].to_numpy().tolist()
    race(
        f"wsilab extract: {len(corners):,} TIFF files of 256 px",
        {"wsilab": (ours(command), 2)},
        {f"OpenSlide and Pillow on {threads}": partial(loop, threads) for threads in {1, CORES}},
        lambda mine, theirs: _close(mine[0], theirs[0]) and mine[1] < 1.05 * theirs[1],
    )
