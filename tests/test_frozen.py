"""The cache of features, the head, and the network that joins them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from wsilab.cohorts.cohort import Scale
from wsilab.core.errors import WsilabError
from wsilab.inference.model import Card, Model, load_model
from wsilab.networks.features import Encoder
from wsilab.networks.frozen import fit_head, frozen_resnet, network_encoder
from wsilab.patches.batches import Examples
from wsilab.slides.raster import UNKNOWN

TARGETS = np.arange(12, dtype=np.uint8) % 3
PATCHES = (np.random.default_rng(0).integers(0, 90, (12, 18, 18, 3)) + 80 * TARGETS[:, None, None, None]).astype("u1")
NONE = np.empty((0, 1), np.float32), np.empty(0, np.uint8)


MEAN_COLOUR = Encoder(key="mean colour", width=3, encode=lambda batch: batch.mean(axis=(1, 2)))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSILAB_CACHE", str(tmp_path))


def features_of(encoder, reads=None, damaged=(), failing=()):
    def read(number):
        if reads is not None:
            reads.append(number)
        if number in failing:
            raise OSError("The share has gone.")
        return PATCHES[number], np.array(UNKNOWN if number in damaged else 0, np.uint8)

    keys = [f"patch {number}" for number in range(len(PATCHES))]
    return encoder.cached(keys, lambda numbers: Examples(len(numbers), lambda place: read(numbers[place])))


def test_features_are_computed_once_for_each_patch_and_encoder():
    reads = []
    with ThreadPoolExecutor(3) as pool:
        each = list(pool.map(lambda _: features_of(MEAN_COLOUR, reads), range(3)))
    assert reads.count(0) == 1
    assert all(np.allclose(one, PATCHES.mean(axis=(1, 2))) for one in each)
    with pytest.raises(OSError, match="gone"):
        features_of(replace(MEAN_COLOUR, key="another"), failing=[0])


def test_no_failed_read_mended_damage_or_spoilt_file_stays_in_the_cache(tmp_path):
    with pytest.raises(OSError, match="gone"):
        features_of(MEAN_COLOUR, failing=[5])
    assert not list(tmp_path.rglob("*.npz"))
    for failing in ([], [0]):  # the second time, only the damaged patch is read
        assert np.flatnonzero(np.isnan(features_of(MEAN_COLOUR, damaged=[5], failing=failing)[:, 0])).tolist() == [5]
    assert np.allclose(features_of(MEAN_COLOUR), PATCHES.mean(axis=(1, 2)))
    for path in tmp_path.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert np.allclose(features_of(MEAN_COLOUR), PATCHES.mean(axis=(1, 2)))


def test_a_saved_network_answers_as_its_head_does(tmp_path):
    encoder = network_encoder(resnet := frozen_resnet("random", seed=1))
    assert len({encoder.key, *(network_encoder(frozen_resnet("random", *own)).key for own in [[2], [1, 32]])}) == 3
    features, targets = features_of(encoder), TARGETS
    head, history = fit_head(features[:9], targets[:9], features[9:], targets[9:], 4)
    assert list(history) == ["epoch", "loss", "validation_loss", "seconds", "waiting"]
    card = Card(classes=tuple("abcd"), scale=Scale(mpp=None, downsample=1), size=18, answers="patches")
    Model(head.on(resnet), card).save(tmp_path / "model.keras")
    answers = load_model(tmp_path / "model.keras").predict(PATCHES)
    assert answers == pytest.approx(head.probabilities(features), abs=1e-4)
    assert np.array_equal(answers.argmax(axis=1), TARGETS)


@pytest.mark.parametrize(("weights", "expected"), [(None, [0, 0.75, 0.25]), ([0, 1, 3], [0, 0.5, 0.5])])
def test_features_that_say_nothing_give_the_weighted_shares_of_the_known_targets(weights, expected):
    targets = np.array([1, 1, 1, 2, UNKNOWN] * 5, np.uint8)
    features = np.ones((len(targets), 1), np.float32)
    head, history = fit_head(features, targets, *NONE, 3, weights)
    assert head.probabilities(features)[0] == pytest.approx(expected, abs=0.01)
    assert history["validation_loss"].isna().all()


def test_the_head_of_lowest_validation_loss_is_kept():
    features = np.random.default_rng(0).normal(size=(200, 60)).astype(np.float32)
    targets = (features[:, 0] + np.random.default_rng(1).normal(size=200) > 0).astype(np.uint8)
    head, history = fit_head(features[:100], targets[:100], features[100:], targets[100:], 2)
    loss = -np.log(head.probabilities(features[100:])[np.arange(100), targets[100:]]).mean()
    assert loss == pytest.approx(history["validation_loss"].min(), rel=1e-4)
    assert loss < history["validation_loss"].iloc[-1]


def test_one_class_is_refused():
    with pytest.raises(WsilabError, match="fewer than two classes"):
        fit_head(np.ones((2, 1), np.float32), np.array([0, UNKNOWN], np.uint8), *NONE, 2)
