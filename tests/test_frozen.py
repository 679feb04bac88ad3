"""The cache of features, the head, and the network that joins them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from wsilab.cohorts.cohort import Scale
from wsilab.core.errors import WsilabError
from wsilab.inference.model import Card, Model, load_model
from wsilab.networks.frozen import Encoder, fit_head
from wsilab.patches.batches import Examples
from wsilab.slides.raster import UNKNOWN

TARGETS = np.arange(12, dtype=np.uint8) % 3
PATCHES = (np.random.default_rng(0).integers(0, 90, (12, 18, 18, 3)) + 80 * TARGETS[:, None, None, None]).astype("u1")
NONE = np.empty((0, 1), np.float32), np.empty(0, np.uint8)


@pytest.fixture(scope="module")
def encoder():
    return Encoder(None, seed=1)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSILAB_CACHE", str(tmp_path))


def source(reads=None, damaged=(), failing=()):
    def read(number):
        if reads is not None:
            reads.append(number)
        if number in failing:
            raise OSError("The share has gone.")
        if number in damaged:
            examples.damaged.add(int(number))
        return PATCHES[number], np.array(UNKNOWN if number in damaged else TARGETS[number], np.uint8)

    examples = Examples(len(PATCHES), read)
    return examples


def test_features_are_computed_once_for_each_key_and_weights(encoder):
    reads = []
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: encoder.features(source(reads), "key")[0], range(3))
    assert (first.shape, reads.count(0)) == ((12, 448), 1)
    assert all(np.array_equal(first, other) for other in others)
    assert not np.allclose(Encoder(None, seed=2).features(source(), "key")[0], first)
    with pytest.raises(OSError, match="gone"):
        encoder.features(source(failing=[0]), "another key")


def test_neither_a_failed_read_nor_mended_damage_stays_in_the_cache(encoder, tmp_path):
    with pytest.raises(OSError, match="gone"):
        encoder.features(source(failing=[5]), "key")
    assert not list(tmp_path.rglob("*.npz"))
    for examples in (source(damaged=[5]), source(damaged=[5], failing=[0])):  # the second comes from the cache
        assert (encoder.features(examples, "key")[1][5], examples.damaged) == (UNKNOWN, {5})
    assert np.array_equal(encoder.features(source(), "key")[1], TARGETS)


def test_a_saved_network_answers_as_its_head_does(encoder, tmp_path):
    features, targets = encoder.features(source(), "key")
    head, history = fit_head(features[:9], targets[:9], features[9:], targets[9:], 4)
    assert list(history) == ["epoch", "loss", "validation_loss", "seconds", "waiting"]
    card = Card(classes=tuple("abcd"), scale=Scale(mpp=None, downsample=1), size=18, answers="patches")
    Model(encoder.with_head(head), card).save(tmp_path / "model.keras")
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
