"""A slide of 100,000 x 100,000 px. Run with -s to see the times."""

import math
import subprocess
import sys
import time

import pandas as pd
import pytest
from huge import write_huge

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")]
MEASURED = """
import atexit, pathlib, re
from wsilab.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
main()
"""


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
