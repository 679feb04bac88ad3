"""Mining, and the augmentations that move or soften a patch."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import TINY, small_cohort
from plans import joined, planned

from wsilab import Cohort
from wsilab.networks import training
from wsilab.networks.backend import keras
from wsilab.networks.training import Recipe, train
from wsilab.patches.batches import Examples, training_batches
from wsilab.patches.mining import Miner
from wsilab.slides.raster import UNKNOWN
from wsilab.studies.run import Run


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return Cohort.load(small_cohort(tmp_path_factory.mktemp("cohort")))


@given(st.integers(0, 1000), st.integers(1, 4))
def test_mining_keeps_the_mix_and_takes_only_mistakes(seed, rounds):
    rng = np.random.default_rng(seed)
    categories, logits = rng.integers(3, size=200), rng.normal(size=(200, 3)).astype(np.float32)
    targets = np.where(rng.random(200) < 0.1, UNKNOWN, categories).astype(np.uint8)
    miner = Miner(categories=categories, chosen=np.arange(60), rounds=rounds, seed=seed)
    for number in range(rounds):
        miner.mine(number, lambda numbers: [(logits[numbers], targets[numbers])])
    mined = miner.chosen[miner.chosen >= 60]
    assert np.array_equal(categories[miner.chosen], categories[:60])
    assert len(set(miner.chosen)) == 60
    assert 0 < len(mined) <= 30
    assert (logits[mined].argmax(axis=1) != targets[mined]).all()
    assert (targets[mined] != UNKNOWN).all()


def test_training_that_mines_takes_the_same_steps_and_resumes_to_the_same_weights(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    shades = rng.integers(0, 256, 160, np.uint8)
    dark = (shades + rng.normal(0, 40, 160) < 128).astype(np.uint8)
    toy = Examples(160, lambda number: (np.full((2, 2, 3), shades[number]), np.array(dark[number])))
    recipe, save = Recipe(steps=12, batch_size=8, learning_rate=0.1, blur=1, zoom=0.2), training._save

    def trained(**options):
        layers = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Flatten()]
        layers.append(keras.layers.Dense(2, "softmax", kernel_initializer="zeros"))
        network = keras.Sequential([keras.Input((2, 2, 3)), *layers])
        miner = Miner(categories=dark, chosen=np.arange(32), rounds=3, seed=1)
        history = train(network, toy, replace(toy, count=8), recipe, seed=1, miner=miner, **options)
        return network.get_weights()[0], miner.chosen, history["swapped"].tolist()

    def save_and_stop(path, network, best, history, *rest):
        save(path, network, best, history, *rest)
        assert int(network.optimizer.iterations) == 4 * len(history)
        if len(history) == 2:
            raise KeyboardInterrupt

    unbroken = trained()
    assert all(unbroken[2])
    monkeypatch.setattr(training, "_save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        trained(state=tmp_path / "state.npz")
    assert all(map(np.array_equal, trained(state=tmp_path / "state.npz"), unbroken))


@pytest.mark.parametrize("more", [{}, {"validation": "patches"}, {"distribution": "natural@50%-cancer"}])
def test_only_windows_that_the_run_might_have_drawn_are_mined(cohort, tmp_path, more):
    plan = planned(cohort, tmp_path, **{**TINY, "distribution": "balanced", "mining": 2, **more})
    arm = plan.arms[0]
    lesson = plan.ready(arm, 1, plan.lessons(arm, 1)[0])
    others = lesson.windows[len(lesson.patches) :]
    assert len(others) > len(lesson.patches)
    assert lesson.windows.index.is_unique
    assert set(others["slide"]) <= set(plan.study.split(1).slides("train"))
    assert others.index.intersection(lesson.validation.index).empty
    assert not others.loc[others["patient"].isin(plan.cut_patients(arm, 1)), "cancer_pixels"].any()


def test_a_run_records_the_patches_on_which_it_ended(cohort, tmp_path):
    plan = joined(cohort, tmp_path, **TINY, distribution="balanced", mining=1)
    run = Run.start(plan, plan.arms[0], 1)
    run.score(model := run.train())
    result, patches = run.finish(model.fingerprint), pd.read_parquet(run.folder / "patches.parquet")
    assert patches["mined"].sum() == pd.read_csv(run.folder / "history.csv")["swapped"].sum() > 0
    assert patches["category"].replace("mixed", "cancer").value_counts().loc[list(cohort.classes)].tolist() == [12] * 3
    assert (result.steps, result.trained_pixels[1]) == (18, patches["cancer_pixels"].sum())


def test_labels_follow_their_pixels_under_zoom_and_blur():
    labels = np.random.default_rng(0).integers(2, size=(4, 4), dtype=np.uint8).repeat(12, 0).repeat(12, 1)
    patches = Examples(32, lambda _: (np.stack([labels * 200] * 3, axis=-1), labels))
    [(pixels, targets)] = training_batches(patches, 32, seed=1, epoch=0, zoom=0.4, blur=1)
    assert ((pixels[..., 0] > 100) == targets).mean() > 0.98
    assert (targets == labels).mean() < 0.92
    [(pixels, targets)] = training_batches(patches, 32, seed=1, epoch=0, blur=2)
    assert (targets == labels).all()
    assert 8 < sum(np.array_equal(one[..., 0], labels * 200) for one in pixels) < 24
