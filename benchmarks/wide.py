"""Commands and entry points on inputs that nothing was tuned on. Each runs once, as a new process."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from huge import write_huge
from lab import as_mask
from made_up import made_up_study
from making import blobs, write_cohort
from making_slides import write_slide
from processes import COMMAND
from racing import FOLDER

from wsilab.studies.arms import run_name
from wsilab.studies.store import Result

_PEAK = """
import atexit, re, resource
def peak():
    own = re.findall(r"HWM:\\s*(\\d+)", open("/proc/self/status").read())[0]
    print(max(int(own), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
atexit.register(peak)
"""


def _time(title: str, code: str, *arguments: object) -> None:
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", f"{_PEAK}\n{code}", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{title} failed: {done.stderr}")
    print(
        f"  {title:44} {time.perf_counter() - started:6.1f} s {int(done.stdout.split()[-1]) * 1024 / 1e9:5.2f} GB",
        flush=True,
    )


def _command(title: str, *arguments: object) -> None:
    _time(title, COMMAND[-1], *arguments)


@contextmanager
def _fresh(title: str) -> Iterator[Path]:
    """An empty folder, and an empty cache."""
    print(f"\n{title}", flush=True)
    with TemporaryDirectory(dir=FOLDER) as scratch:
        os.environ["WSILAB_CACHE"] = str(Path(scratch, "cache"))
        yield Path(scratch)


_OPENING = """
import sys, numpy as np, wsilab
slide = wsilab.Slide(sys.argv[1])
corners = np.random.default_rng(0).random((500, 2)) * np.subtract(slide.size, 384)
"""
_READS = {
    "patches": "sum(1 for _ in slide.patches(size=384, stride=192))",
    "500 random reads": "[slide.read(*at, 384, 384).sum() for at in corners]",
    "overview": "slide.overview()",
}


def formats() -> None:
    """Slides that are not tiled JPEG pyramids. All have as many pixels."""
    kinds = {
        "JPEG tiles": {"tile": 256},
        "one level": {"tile": 256, "factors": (1,)},
        "JPEG 2000": {"tile": 256, "compression": "jpeg2000"},
        "strips": {"tile": None, "factors": (1,)},
    }
    with _fresh("Slides of 49,152 x 4,096 px, in Python") as folder:
        for kind, layout in kinds.items():
            path = write_slide(folder / "slide.tif", size=(49_152, 4096), **layout)
            for name, code in _READS.items():
                _time(
                    f"{kind}: {name}",
                    _OPENING + code,
                    path,
                )


def many_slides() -> None:
    """Cohorts of small slides with masks."""
    for count in (10, 500):
        with _fresh(f"{count} slides of 768 px") as folder:
            cohort = write_cohort(
                folder / "slides", {f"s{n}": blobs(768, 768, n, side=192) for n in range(count)}, mpp=2
            )
            _command("--help", "--help")
            _command("init", "init", cohort.parent, "--out", folder / "draft")
            _command("check", "check", cohort)
            _command("index", "index", cohort, "--out", folder / "index.csv", "--size", 64, "--downsample", 1)
            _command("study --dry-run", "study", cohort, "--out", folder / "study", "--preset", "quick", "--dry-run")
            _command("extract", "extract", cohort, "--out", folder / "patches", "--size", 192)
            _time("wsilab.view", "import sys, wsilab; wsilab.view(sys.argv[1])", cohort)
            _time("wsilab.design", "import sys, wsilab; wsilab.design(sys.argv[1], preset='quick')", cohort)


_TINY_MODEL = """
import sys, numpy as np
from wsilab.networks.backend import keras
from wsilab.inference.model import Card, Model
from wsilab.cohorts.cohort import Scale
network = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(3, 1, activation="softmax")])
network.set_weights([np.array([[[[0, 0, 0], [0, -0.1, 0], [0, 0, 0]]]]), np.array([0, 18, -9])])
scale = Scale(mpp=int(sys.argv[2]) / 4, downsample=int(sys.argv[2]))
card = Card(classes=("other", "cancer", "normal"), scale=scale, size=384)
Model(network, card).save(sys.argv[1])
"""


def huge_slide() -> None:
    """A slide of 100,000 px with an outline of 70,000 vertices. The tiny model calls all its tissue cancer."""
    with _fresh("A slide of 100,000 x 100,000 px") as folder:
        write_huge(folder, 100_000, (1, 4, 16, 64))
        _command("check", "check", folder)
        _command("index", "index", folder, "--out", folder / "index.csv")
        for suffix in ("parquet", "csv"):
            dense = ["--size", 64, "--downsample", 1]
            _command(
                f"index of 9.8 million rows, to {suffix}", "index", folder, "--out", folder / f"index.{suffix}", *dense
            )
        _command("index from a full-resolution mask", "index", as_mask(folder), "--out", folder / "index.csv")
        _command("the same, at downsample 1", "index", folder / "mask.yaml", "--out", folder / "index.csv", *dense[2:])
        _time("the framework alone, making a tiny model", _TINY_MODEL, model := folder / "model.keras", 8)
        _command("predict at 2 µm/px, with exports", "predict", model, folder / "huge.tif", "--out", folder / "maps")
        _command("evaluate, with its report", "evaluate", model, folder, "--out", folder / "scored")


def full_resolution() -> None:
    """All ten gigapixels of that slide through the tiny model."""
    with _fresh("A slide of 100,000 x 100,000 px, at full resolution") as folder:
        write_huge(folder, 100_000, (1, 4, 16, 64))
        _time("the framework alone, making a tiny model", _TINY_MODEL, model := folder / "model.keras", 1)
        _command("predict, with exports", "predict", model, folder / "huge.tif", "--out", folder / "maps")


def many_runs() -> None:
    """Reports on copies of made-up runs, each with 100,000 test regions."""
    for seeds in (3, 100):
        with _fresh(f"A study of {2 * seeds} runs") as folder:
            with redirect_stdout(None):
                out, rng = made_up_study(folder, {"balanced": [9], "natural": [3]}), np.random.default_rng(0)
            for arm in ("balanced", "natural"):
                first = out / "runs" / run_name(arm, 1)
                scores = pd.read_parquet(first / "scores.parquet").sample(120_000, replace=True, random_state=0)
                for seed in range(seeds, 0, -1):
                    run = shutil.copytree(first, out / "runs" / run_name(arm, seed)) if seed > 1 else first
                    scores.assign(score=scores["score"] + rng.uniform(0, 0.1, len(scores))).to_parquet(
                        run / "scores.parquet"
                    )
                    Result.load(first / "result.json").model_copy(update={"seed": seed}).save(run / "result.json")
            _command("report", "report", out)
            _command("costs, with the report", "costs", out, "--miss", "cancer", 5)
            _time("wsilab.explore", "import sys, wsilab; wsilab.explore(sys.argv[1])", out)
