"""Timing rivals in turn, after checking that they agree."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wsilab.slides.raster import _cache

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("WSILAB_BENCH", HERE.parent / "data/bench")).absolute()
ROUNDS = int(os.environ.get("WSILAB_BENCH_ROUNDS", "3"))
Entrant = Callable[[Path], tuple[float, Any]]  # an empty folder -> seconds and output


def ours(work: Callable[[Path], Any]) -> Entrant:
    """Time work in this process, with no tile or count cached. It may return a function for its output."""

    def run(scratch: Path) -> tuple[float, Any]:
        _cache.clear()
        os.environ["WSILAB_CACHE"] = str(scratch / "cache")
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            started = time.perf_counter()
            output = work(scratch)
            seconds = time.perf_counter() - started
        return seconds, output() if callable(output) else output

    return run


@cache
def _peer_process() -> subprocess.Popen:
    python = os.environ.get("WSILAB_PEERS", FOLDER / "peers/bin/python")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (FOLDER / "peers.log").open("w")}
    return subprocess.Popen([python, HERE / "peer.py"], text=True, **pipes)


def peer(name: str, **arguments: Any) -> Entrant:
    """Time a function of `peer.py`. An argument `out` is made a folder for it."""

    def run(scratch: Path) -> tuple[float, Any]:
        given, process = {**arguments, **({"out": scratch} if "out" in arguments else {})}, _peer_process()
        print(json.dumps([name, given, scratch / "output.npy"], default=str), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise SystemExit(f"The peer failed: see {FOLDER / 'peers.log'}.")
        return float(answer), np.load(scratch / "output.npy")

    return run


@dataclass(frozen=True)
class Times:
    """An entrant's seconds in each round."""

    name: str
    seconds: list[float]

    @property
    def median(self) -> float:
        """The middle time."""
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        return f"{self.name} {self.median:.2f} s ({min(self.seconds):.2f} to {max(self.seconds):.2f})"


def _once(entrant: Entrant) -> tuple[float, Any]:
    with TemporaryDirectory(dir=FOLDER) as scratch:
        return entrant(Path(scratch))


def race(
    title: str,
    mine: Mapping[str, tuple[Entrant, float]],
    rivals: Mapping[str, Entrant],
    agree: Callable[[Any, Any], bool] | None = None,
) -> None:
    """Print how each of ours, given with its target, does against the quickest rival.

    A first round warms everything up, checks that the outputs agree, and picks that rival. A rival that
    is only a floor, and does not do the job, has no `agree`.
    """
    print(f"\n{title}", flush=True)
    if len(rivals) > 1:
        _once(next(iter(rivals.values())))  # so that the first does not pay for a cold start
    trial = {name: _once(entrant) for name, entrant in rivals.items()}
    for name, (entrant, _) in mine.items():
        output = _once(entrant)[1]
        if differing := [rival for rival, (_, theirs) in trial.items() if agree and not agree(output, theirs)]:
            raise SystemExit(f"{name} does not agree with {', '.join(differing)}.")
    best = min(trial, key=lambda name: trial[name][0])
    entrants = {best: rivals[best], **{name: entrant for name, (entrant, _) in mine.items()}}
    rounds = [[_once(entrant)[0] for entrant in entrants.values()] for _ in range(ROUNDS)]
    times = {
        name: Times(name, list(seconds)) for name, seconds in zip(entrants, zip(*rounds, strict=True), strict=True)
    }
    if len(trial) > 1:
        print("  first round:", "; ".join(f"{name} {seconds:.2f} s" for name, (seconds, _) in trial.items()))
    print(f"  {times[best]}")
    for name, (_, target) in mine.items():
        ratio = times[best].median / times[name].median
        print(
            f"  {times[name]}: {ratio:.2f}x; target {target:.2g}x, {'met' if ratio >= target else 'MISSED'}", flush=True
        )
