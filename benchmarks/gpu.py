"""The paper's U-Net on whatever device Keras has: its rate, and its share of time spent waiting for data.

It trains on JPEG slides that it generates, through the study's own loader and loop.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from wsilab.cohorts.cohort import Cohort
from wsilab.cohorts.demo import demo_cohort
from wsilab.core.machine import processor, threads
from wsilab.inference.model import Card, Model, load_model
from wsilab.inference.pixel_maps import score_slides
from wsilab.networks.backend import gpu_in_use, keras
from wsilab.networks.converting import in_float32
from wsilab.networks.training import Recipe, train
from wsilab.networks.unet import UNet
from wsilab.patches.batches import windows
from wsilab.patches.index import index_patches
from wsilab.scoring.metrics import measure
from wsilab.scoring.score_files import read_scores
from wsilab.slides.raster import _cache

SIZE, BATCH, EPOCHS = 384, 5, 4


def main() -> None:
    """Print a line for each precision."""
    cohort, gpu = Cohort.load(demo_cohort()), gpu_in_use()
    print(f"{gpu.name if gpu else processor()}, {threads()} threads, on {keras.backend.backend()}")
    rows, scale = index_patches(cohort, size=SIZE, stride=SIZE // 2, downsample=1), cohort.scale(1)
    rows, plan = rows[rows["split"] == "train"], UNet(widths=(64, 128, 256, 512, 1024), compact=False)
    examples, few = windows(cohort, rows, SIZE, scale), windows(cohort, rows[:BATCH], SIZE, scale)
    for policy in ("float32", "mixed_bfloat16"):
        network, steps = plan.build(3, 1, policy), len(rows) // BATCH
        recipe = Recipe(steps=EPOCHS * steps, batch_size=BATCH, learning_rate=1e-4)
        # Real cohorts are far larger than the cache of tiles, so each epoch starts with none.
        warm = train(network, examples, few, recipe, seed=1, watch=lambda _: _cache.clear())[1:]
        rate, waiting = len(warm) * steps * BATCH / warm["seconds"].sum(), warm["waiting"].sum() / warm["seconds"].sum()
        card = Card(classes=cohort.classes, scale=scale, size=SIZE, reach=plan.reach, multiple=plan.multiple)
        with TemporaryDirectory() as scratch:
            Model(in_float32(network), card).save(path := Path(scratch, "model.keras"))
            model, tested = load_model(path), cohort.tested()
            for attempt in ("compiling", "timed"):
                started = time.perf_counter()
                score_slides(model, cohort, dict.fromkeys(tested.slides, "test"), Path(scratch, attempt))
            speed = sum(one.slide.size[0] * one.slide.size[1] for one in tested) / (time.perf_counter() - started)
            area = measure(read_scores(Path(scratch, "timed"), "test"))["roc_auc"]
        print(f"{policy}: {rate:.0f} patches/s, {waiting:.1%} waiting; {speed / 1e6:.1f} Mpx/s, ROC AUC {area:.3f}")


if __name__ == "__main__":
    main()
