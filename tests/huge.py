"""A generated slide of any size that is quick to write."""

import functools
import io
import math

import numpy as np
import tifffile
from making import stained
from outline_files import annotation, asap
from PIL import Image

YAML = "slides: slides.csv\nclasses: {other: [], cancer: Tumor, normal: []}\nunlabelled: {tissue: normal, glass: other}"


def write_huge(folder, side, factors):
    """Tissue fills the left half, and a round tumour of 70,000 vertices lies in it."""

    @functools.cache
    def tile(tissue):
        mask = np.tile(np.arange(512) < tissue, (512, 1)).astype(int)
        Image.fromarray(stained(mask)).save(packed := io.BytesIO(), "jpeg", quality=60)
        return packed.getvalue()

    with tifffile.TiffWriter(folder / "huge.tif", bigtiff=True) as tiff:
        for factor in factors:
            length, count = side // factor, math.ceil(side // factor / 512)
            tiff.write(
                (tile(np.clip(length // 2 - 512 * column, 0, 512)) for _ in range(count) for column in range(count)),
                shape=(length, length, 3),
                dtype="u1",
                tile=(512, 512),
                compression="jpeg",
                subfiletype=int(factor > 1),
                resolution=(4e4, 4e4),
                resolutionunit="centimeter",
                metadata=None,
            )
    turn = np.linspace(0, 2 * np.pi, 70_000, endpoint=False)
    ring = side * np.stack([0.25 + 0.2 * np.cos(turn), 0.5 + 0.2 * np.sin(turn)], axis=1)
    (folder / "huge.xml").write_text(asap(annotation("Tumor", ring.round(3).tolist())))
    (folder / "slides.csv").write_text("slide,labels\nhuge.tif,huge.xml")
    (folder / "cohort.yaml").write_text(YAML)
