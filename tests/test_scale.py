"""A slide of 100,000 x 100,000 px. Run with -s to see the times."""

import functools
import io
import math
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import tifffile
from making import stained
from outline_files import annotation, asap
from PIL import Image

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")]
YAML = "slides: slides.csv\nclasses: {other: [], cancer: Tumor, normal: []}\nunlabelled: {tissue: normal, glass: other}"
MEASURED = """
import atexit, pathlib, re
from wsilab.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
main()
"""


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


@pytest.mark.parametrize("factors", [(1, 4, 16, 64), (1,)], ids=["pyramid", "one level"])
@pytest.mark.parametrize("side", [25_000, 50_000, 100_000])
def test_checked_and_indexed_in_under_2_gb(tmp_path, side, factors):
    write_huge(tmp_path, side, factors)
    index = ["index", tmp_path, "--out", tmp_path / "index.parquet"]
    for name, command in {
        "check": ["check", tmp_path],
        "index": index,
        "index at 1": [*index, "--downsample", "1"],
    }.items():
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", MEASURED, *command], capture_output=True, text=True, check=True)
        peak = int(done.stdout.split()[-1]) * 1024
        print(
            f"\n{side:,} px, {len(factors)} levels, {name}: {time.perf_counter() - started:.1f} s, {peak / 1e9:.2f} GB",
            end="",
        )
        assert peak < 2e9
    table = pd.read_parquet(tmp_path / "index.parquet")
    assert len(table) == ((side - 384) // 192 + 1) ** 2
    assert table["cancer_pixels"].sum() / 4 == pytest.approx(math.pi * (0.2 * side) ** 2, rel=1e-4)
    assert (table["category"] == "other").mean() == pytest.approx(0.5, abs=0.03)
    (tmp_path / "huge.tif").unlink()
