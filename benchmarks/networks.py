"""Segmenting, classifying and training, and what a run costs before it does any of those."""

import math
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import tifffile
from making import TINY, small_cohort
from making_slides import MPP, real_data
from racing import FOLDER, HERE, ours, peer, race
from scipy import ndimage

from wsilab import Cohort, Slide, index_patches
from wsilab.cohorts.cohort import Scale
from wsilab.core.machine import has_bfloat16, onednn_by_default
from wsilab.execution.jobs import Link
from wsilab.execution.kernels import run_notebook
from wsilab.inference.model import Card, Model
from wsilab.labels.classes import PAPER_CLASSES
from wsilab.networks.backend import keras
from wsilab.networks.resnet import _PARTS, resnet18
from wsilab.networks.training import Recipe, train
from wsilab.networks.unet import UNet
from wsilab.patches.batches import Examples, ordered_batches, windows
from wsilab.slides.raster import UNKNOWN, _cache
from wsilab.studies.arms import read_request
from wsilab.studies.notebooks import lab_notebook
from wsilab.studies.planning import plan_study
from wsilab.studies.predictions import Options, predict_once
from wsilab.tasks.segment import Segment
from wsilab.tasks.settings import SegmentSettings
from wsilab.views.classes import save_overview

CANCER = PAPER_CLASSES.index("cancer")
PAPER, SLIDE = UNet(widths=(64, 128, 256, 512, 1024), compact=False), FOLDER / "256.svs"
NARROW = UNet(widths=(16, 32, 64, 128, 256), compact=False)
_TRIED = {"segment": [(1, 0), (2, 0), (4, 2), (8, 1)], "classify": [(8, 0), (16, 2), (32, 1)]}  # batch, workers
AT_DEFAULTS = Link(print, variables={"TF_ENABLE_ONEDNN_OPTS": str(int(onednn_by_default()))})


def _predicting(model, read, targets):
    """Ours in each precision that this machine has, file to file."""

    def entrant(precision):
        ready = replace(model, precision=precision)
        return ours(
            lambda out: (
                predict_once(ready, Slide(SLIDE), out, Options(skip_glass=False), save_overview) and (lambda: read(out))
            )
        )

    precisions = ["float32", *["bfloat16"] * has_bfloat16()]
    return {f"wsilab in {name}": (entrant(name), target) for name, target in zip(precisions, targets, strict=False)}


def _settings(name, **arguments):
    return {
        f"TIAToolbox with batches of {batch} and {workers} workers": peer(
            name, path=SLIDE, out=None, batch=batch, workers=workers, **arguments
        )
        for batch, workers in _TRIED[name]
    }


def _alike(mine, theirs):
    """Alike to within a fiftieth of how much the answers vary, and 8-bit rounding."""
    return np.abs(mine - theirs).mean() < 0.02 * theirs.std() + 0.002 < 0.3 * theirs.std()


def _taught(plan):
    """Teach a network to tell dark tissue from pale, so that it finds lesions and not only specks."""
    pixels = Slide(SLIDE).read(0, 0, 1024, 1024, downsample=8)
    shade = ndimage.gaussian_filter(pixels.mean(axis=2), 6)
    classes = np.uint8([1, 2, 0])[np.digitize(shade, np.quantile(shade, [0.25, 0.6]))]
    places = [np.s_[y : y + 32, x : x + 32] for y in range(0, 1024, 32) for x in range(0, 1024, 32)]
    examples, network = Examples(len(places), lambda n: (pixels[places[n]], classes[places[n]])), plan.build(3, seed=1)
    for layer in network.layers:
        if layer.weights:  # the paper's own start is too faint for a narrow network
            layer.kernel.assign(keras.initializers.HeNormal(seed=1)(layer.kernel.shape))
    recipe = Recipe(steps=384, batch_size=8, learning_rate=2e-3, schedule=True)
    ours(lambda _: train(network, examples, replace(examples, count=0), recipe, seed=1))(FOLDER)
    return network


def segment():
    """The paper's U-Net, 16 channels wide, at 2 µm/px."""
    network = _taught(NARROW)
    np.savez(weights := FOLDER / "unet.npz", *network.get_weights())
    card = Card(
        classes=PAPER_CLASSES, scale=Scale(mpp=8 * MPP, downsample=8), size=384, reach=NARROW.reach, multiple=16
    )
    mine = _predicting(Model(network, card), lambda out: tifffile.imread(out / "256.probability.ome.tif") / 255, (4, 8))
    inner = np.s_[96:2400, 96:2400]  # past the slide's edge, they pad with another colour
    race(
        "Segmenting a slide",
        mine,
        _settings("segment", weights=weights, mpp=8 * MPP),
        lambda a, b: _alike(a[inner], b[inner]),
    )


def classify():
    """ResNet18 at 1 µm/px."""
    network = resnet18(3, seed=1)
    patches = np.float32([one for *_, one in Slide(SLIDE).patches(size=256, stride=1024, downsample=4)])
    for _ in range(30):  # gives the normalisation layers this slide's statistics
        network(patches[:8], training=True)
    head = network.get_layer("fc")
    head.set_weights([100 * head.get_weights()[0], np.zeros(3)])
    head.bias.assign(-np.log(network.predict_on_batch(patches) + 1e-30).mean(axis=0))
    named = {
        f"{layer.name}.{part}": array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        for layer in network.layers
        for part, array in zip(_PARTS.get(type(layer).__name__, ()), layer.get_weights(), strict=False)
    }
    np.savez(weights := FOLDER / "resnet.npz", **named)
    card = Card(classes=PAPER_CLASSES, scale=Scale(mpp=4 * MPP, downsample=4), size=256, answers="patches")
    mine = _predicting(
        Model(network, card), lambda out: pd.read_csv(out / "256.cells.csv").filter(regex="^p_").to_numpy(), (1.5, 2)
    )
    race("Classifying a slide's 400 cells", mine, _settings("classify", weights=weights, mpp=4 * MPP), _alike)


def _weights(network):
    return np.concatenate([one.numpy().ravel() for one in network.trainable_weights]).astype(float)


def _moved_alike(mine, theirs):
    """The weights went the same way, and as far. Not exactly, since the two shuffle differently."""
    lengths = np.linalg.norm(mine), np.linalg.norm(theirs)
    print(f"  cosine between the two changes of weights: {(cosine := mine @ theirs / np.prod(lengths)):.3f}")
    return cosine > 0.9 and 0.75 < lengths[0] / lengths[1] < 1.33


def _training(title, plan, size, batch, steps, targets):
    """Time the second epoch, so that neither side pays for tracing. Plain Keras has its patches in memory."""
    cohort = Cohort.load(FOLDER / "mask.yaml")
    rows = index_patches(cohort, size=size, stride=size, downsample=1).sample(batch * steps, random_state=0)
    examples, none = (windows(cohort, part, size, cohort.scale(1)) for part in (rows, rows[:0]))
    pixels, classes = next(ordered_batches(examples, examples.count))
    pixels, start = pixels.astype(np.float32), _weights(plan.build(3, 1))

    def plain(scratch):
        (network := plan.build(3, 1)).save(scratch / "network.keras")
        np.savez(scratch / "patches.npz", pixels=pixels, classes=classes)
        command = [sys.executable, HERE / "plain_fit.py", scratch, str(batch)]
        done = subprocess.run(command, env=AT_DEFAULTS.environment, capture_output=True, text=True, check=True)
        network.load_weights(scratch / "trained.weights.h5")
        return float(done.stdout), _weights(network) - start

    def mine(policy):
        def run(scratch):
            recipe = Recipe(steps=2 * steps, batch_size=batch, learning_rate=1e-4)
            network = plan.build(3, 1, policy)
            history = ours(lambda _: train(network, examples, none, recipe, seed=1, watch=_forget))(scratch)[1]
            waits.append(history["waiting"][1] / history["seconds"][1])
            return history["seconds"][1], _weights(network) - start

        return run

    waits, policies = [], ["float32", *["mixed_bfloat16"] * has_bfloat16()]
    entrants = {
        f"wsilab in {policy}": (mine(policy), target) for policy, target in zip(policies, targets, strict=False)
    }
    race(title, entrants, {"Keras fit": plain}, _moved_alike)
    print(f"  waiting for data: at most {max(waits):.1%} of the time")


def _forget(_):
    """Empty the cache of tiles, which a real cohort would not fit in."""
    _cache.clear()


def training():
    """The paper's U-Net."""
    _training("Training the paper's U-Net: a batch of 5 x 384 px", PAPER, 384, 5, 1, (1, 2))


def compact_training():
    """The U-Net that `standard` uses."""
    _training(
        "Training the compact U-Net: 10 batches of 32 x 128 px",
        UNet(widths=(24, 48, 72, 96), compact=True),
        128,
        32,
        10,
        (1.5, 1.5),
    )


class _TimeIsUpError(Exception):
    pass


_LIMIT = 900  # seconds


def _dice_by_time(plan, settings, goal=math.inf):
    """Train until `goal` or the time limit. Note the seconds and validation Dice after each epoch, and at the end."""
    [arm], task, found = plan.arms, Segment(settings), []
    [lesson] = plan.lessons(arm, 1)
    whole = lesson.all_validation.query("x % 64 == 0 and y % 64 == 0")
    examples, validation, scored = (
        lesson.source.examples(rows, lesson.classes) for rows in (lesson.patches, lesson.validation, whole)
    )
    network = task.network(lesson)

    clock = [0.0, time.perf_counter()]  # seconds trained before, and when training last carried on

    def trained():
        return clock[0] + time.perf_counter() - clock[1]

    def read(number):
        if trained() > _LIMIT:
            raise _TimeIsUpError
        return examples.read(number)

    def score():
        seconds, hits, sizes = trained(), 0, 0
        for pixels, truth in ordered_batches(scored, 32):
            called = (network.predict_on_batch(pixels).argmax(axis=-1) == CANCER) & (truth != UNKNOWN)
            hits, sizes = hits + (called & (truth == CANCER)).sum(), sizes + called.sum() + (truth == CANCER).sum()
        found.append((seconds, 2 * hits / sizes))
        clock[:] = seconds, time.perf_counter()

    def watch(_):
        score()
        if found[-1][1] >= goal:
            raise _TimeIsUpError

    with suppress(_TimeIsUpError):
        timed, recipe = replace(examples, read=read), task.recipe(settings.epochs * (3600 // settings.batch_size), 3600)
        ours(lambda _: train(network, timed, validation, recipe, seed=1, watch=watch))(FOLDER)
    if trained() > _LIMIT:
        score()
    print(f"  {settings.preset}:", ", ".join(f"{dice:.3f} at {seconds:.0f} s" for seconds, dice in found), flush=True)
    return found


def learning():
    """How soon `standard` reaches the best validation Dice that the paper's recipe has in 15 minutes."""
    print("\nLearning on the lymph nodes: validation Dice")
    if not (nodes := real_data("nodes")):
        return print("  Left out: WSILAB_TEST_DATA holds no nodes/.")
    shared = {"size": 64, "downsample": 1, "total": 3600, "mixed": "cancer", "validation": "patients"}
    paper = SegmentSettings.resolve({"preset": "paper", **shared})
    standard = SegmentSettings.resolve({"network": "compact", **shared})
    plan = plan_study(nodes, read_request({**shared, "distribution": "balanced"}), FOLDER / "no study")
    goal = max(dice for _, dice in _dice_by_time(plan, paper))
    seconds, dice = _dice_by_time(plan, standard, goal)[-1]
    outcome = f"{_LIMIT / seconds:.1f}x" if dice >= goal else "never reached"
    print(
        f"  {goal:.3f}: {outcome}; target 10x, {'met' if dice >= goal > 0.1 and seconds * 10 <= _LIMIT else 'MISSED'}"
    )


_BARE = """
import keras, numpy as np
from wsilab.networks.unet import UNet
network = UNet(widths=(4, 8, 12, 16), compact=True).build(3, 1)
network.compile("adam", "sparse_categorical_crossentropy")
network.train_on_batch(np.zeros((4, 32, 32, 3), "float32"), np.zeros((4, 32, 32), "uint8"))
network.predict_on_batch(np.zeros((1, 368, 400, 3), "float32"));
"""


def fixed_cost():
    """A run of one step on a tiny cohort, beside a notebook that only imports Keras, takes a step and predicts."""
    cohort = small_cohort(FOLDER / "tiny")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(_BARE)], metadata={"kernelspec": kernel}),
        FOLDER / "bare.ipynb",
    )

    def run(out: Path):
        parameters = {**TINY, "total": 4, "epochs": 1, "cohort": str(cohort), "out": str(out / "study")}
        run_notebook(lab_notebook("study"), out / "study.ipynb", parameters, Link(print))

    bare = ours(lambda out: run_notebook(FOLDER / "bare.ipynb", out / "bare.ipynb", {}, AT_DEFAULTS))
    race("A run's fixed cost", {"wsilab": (ours(run), 1 / 1.3)}, {"a bare notebook": bare})
