"""Small slides, masks and cohorts for tests, and a way to call the command."""

import io
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import numpy as np
import tifffile
from PIL import Image

from wsilab.cli import main

YAML = "slides: slides.csv\nclasses:\n  other: [0]\n  cancer: [2]\n  normal: [1]\nignore: [9]\n"
CLASS_OF_VALUE = np.array([0, 2, 1, *[255] * 7], np.uint8)
TINY = {"preset": "quick", "size": 32, "width": 4, "epochs": 2, "batch_size": 4, "total": 36, "learning_rate": 0.02}


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def blobs(width, height, seed=0, values=(0, 0, 1, 2), side=48):
    coarse = np.random.default_rng(seed).choice(values, (height // side + 1, width // side + 1))
    return coarse.astype(np.uint8).repeat(side, 0).repeat(side, 1)[:height, :width]


def stained(mask, seed=0):
    colours = np.array([[240, 240, 240], [90, 60, 150], [220, 120, 170], *[[160, 100, 160]] * 7])
    return (colours[mask] + np.random.default_rng(seed).integers(-8, 9, (*mask.shape, 3))).astype(np.uint8)


def write_tiff(path, *levels, mpp=None, tile=64, **options):
    scale = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"} if mpp else {}
    with tifffile.TiffWriter(path) as tiff:
        for number, level in enumerate(levels):
            tiles = (tile, tile) if tile else None
            tiff.write(level, tile=tiles, subfiletype=int(number > 0), metadata=None, **scale, **options)
    return path


def write_png(path, pixels):
    Image.fromarray(pixels).save(path)
    return path


def write_cohort(folder, masks, splits=None, mpp=None, yaml=YAML):
    """Write a slide and a mask for each name -> mask, and return the cohort.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = ["slide,labels" + (",split" if splits else "")]
    for number, (name, mask) in enumerate(masks.items()):
        write_tiff(folder / f"{name}.tif", stained(mask, number), mpp=mpp, compression="zlib")
        write_png(folder / f"{name}_mask.png", mask)
        rows.append(f"{name}.tif,{name}_mask.png" + (f",{splits[number]}" if splits else ""))
    (folder / "slides.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    (folder / "cohort.yaml").write_text(yaml)
    return folder / "cohort.yaml"


def small_cohort(folder, splits=("train",) * 5 + ("test",) * 3):
    masks = {f"s{number}": blobs(240, 200, number) for number in range(7)}
    return write_cohort(folder, {**masks, "=free": blobs(240, 200, 7, (0, 1))}, splits, mpp=2)


def damage_tile(path, number):
    with tifffile.TiffFile(path) as tiff:
        offset, length = tiff.pages[0].dataoffsets[number], tiff.pages[0].databytecounts[number]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length))


def options(settings):
    return [text for name, value in settings.items() for text in ("-p", name, str(value))]


def wsilab(*arguments):
    """Run the command in this process. Any exception but our own errors fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return SimpleNamespace(status=stop.code, out=out.getvalue(), err=err.getvalue())
