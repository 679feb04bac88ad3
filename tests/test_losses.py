"""What every loss must do. The notebook checks each one's values against sums worked out by hand."""

from typing import get_args

import numpy as np
import pytest

from wsilab.networks.backend import keras
from wsilab.networks.choices import LossName
from wsilab.networks.losses import loss_named
from wsilab.slides.raster import UNKNOWN

pytestmark = pytest.mark.parametrize("name", get_args(LossName))
WEIGHTS = [0.5, 2, 0]


def test_pixels_count_as_patches_do_and_unknown_ones_not_at_all(name):
    rng = np.random.default_rng(0)
    targets = rng.choice(np.array([0, 1, 2, UNKNOWN], np.uint8), (2, 4, 4))
    logits, known = rng.normal(0, 50, (2, 4, 4, 3)).astype(np.float32), targets != UNKNOWN
    for loss in (loss_named(name), loss_named(name, WEIGHTS)):
        assert float(loss(targets, logits)) == pytest.approx(float(loss(targets[known], logits[known])), rel=1e-5)


@pytest.mark.parametrize("shape", [(), (2, 2)], ids=["patches", "pixels"])
def test_only_known_targets_have_a_gradient(name, shape):
    """Each example has weights of its own, so a step shows which of them had a gradient."""
    network = keras.Sequential([keras.Input((*shape, 2)), keras.layers.Dense(3, use_bias=False)])
    loss = loss_named(name, WEIGHTS)
    network.compile(keras.optimizers.SGD(1.0), lambda targets, logits: loss(targets, logits))
    inputs = np.stack([np.broadcast_to(row, (*shape, 2)) for row in np.eye(2, dtype=np.float32)])
    targets, (before,) = np.full((2, *shape), UNKNOWN, np.uint8), network.get_weights()
    assert network.train_on_batch(inputs, targets) == 0
    assert np.array_equal(network.get_weights()[0], before)
    targets[0] = 1
    network.train_on_batch(inputs, targets)
    (after,) = network.get_weights()
    assert after[0, 1] > before[0, 1]
    assert np.array_equal(after[1], before[1])
