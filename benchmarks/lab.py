"""How fast the widgets answer, in the kernel: the viewer on a 100,000 px slide, the threshold on a million regions."""

import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import tifffile
from huge import write_huge

import wsilab
from wsilab.cohorts.cohort import Scale
from wsilab.widgets.explorer import Explorer
from wsilab.widgets.subjects import Subject

SIDE = 100_000


def report(name: str, actions: Iterable[Callable[[], object]]) -> None:
    """Time each action, and print the median and the worst."""
    times = []
    for action in actions:
        started = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - started))
    print(f"{name:52} median {statistics.median(times):6.0f} ms, worst {max(times):6.0f} ms, n = {len(times)}")


def as_mask(folder: Path) -> Path:
    """Write the outlined cohort's labels as a full-resolution mask, and return a cohort that uses it."""
    classes = wsilab.Cohort.load(folder)["huge"].at_scale(1)
    tiles = (classes.read(x, y, 512, 512) for y in range(0, SIDE, 512) for x in range(0, SIDE, 512))
    tifffile.imwrite(folder / "mask.tif", tiles, shape=(SIDE, SIDE), dtype="u1", tile=(512, 512), compression="zlib")
    (folder / "mask.csv").write_text("slide,labels\nhuge.tif,mask.tif")
    (folder / "mask.yaml").write_text("slides: mask.csv\nclasses: {other: 0, cancer: 1, normal: 2}")
    return folder / "mask.yaml"


def time_viewer(kind: str, cohort: Path) -> None:
    """Jump to new places along the tumour's edge, at every zoom and between, with every layer on."""
    opened: list[Any] = []
    report(f"{kind}: first opening", [lambda: opened.append(wsilab.view(cohort))])
    [viewer] = opened
    for switch in viewer.switches.values():
        switch.value = True
    canvas, turns = viewer.canvas.map, np.random.default_rng(0).uniform(0, 2 * np.pi, (10, 6))
    canvas.set_trait("right", 1100)
    canvas.set_trait("bottom", 600)

    def move(zoom: float, turn: float) -> None:
        with canvas.hold_trait_notifications():
            canvas.center, canvas.zoom = [-SIDE * (0.5 + 0.2 * np.sin(turn)), SIDE * (0.25 + 0.2 * np.cos(turn))], zoom

    for zoom, some in zip(range(-8, 2), turns, strict=True):
        report(
            f"{kind}: redraw at zoom {zoom}",
            (partial(move, zoom - number % 4 / 4, turn) for number, turn in enumerate(some)),
        )
    assert not viewer.error.value, viewer.error.value


def time_threshold(folder: Path) -> None:
    """Move the slider over a million regions that all lie on the slide in view."""
    rng, (y, x) = np.random.default_rng(0), np.indices((1000, 1000)).reshape(2, -1) * 96
    truth = rng.random(len(x)) < 0.1
    scores = pd.DataFrame(
        {"slide": "huge", "x": x, "y": y, "truth": truth, "score": rng.beta(1 + 5 * truth, 6 - 5 * truth)}
    )
    subject = Subject(
        finding="",
        choices={"run": "run"},
        splits=["test"],
        scores=lambda *_: scores,
        draw_curves=lambda _: None,
        prediction=lambda *_: None,
        slides={"huge": replace(wsilab.Cohort.load(folder)["huge"], split="test")},
        makers={},
        source=folder,
        size=96,
        scale=Scale(mpp=None, downsample=1),
    )
    explorer = Explorer(subject)
    report(
        "threshold, a million regions", (partial(setattr, explorer.threshold, "value", n / 21) for n in range(1, 21))
    )
    assert not explorer.error.value, explorer.error.value


def widgets() -> None:
    """The viewer and the threshold."""
    print("\nWidgets")
    with TemporaryDirectory() as scratch:
        os.environ["WSILAB_CACHE"] = str(Path(scratch, "cache"))
        write_huge(Path(scratch), SIDE, (1, 4, 16, 64))
        time_viewer("outlines and tissue detection", Path(scratch))
        time_viewer("full-resolution mask", as_mask(Path(scratch)))
        time_threshold(Path(scratch))
