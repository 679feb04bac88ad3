import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import noise, write_tiff
from scipy import ndimage

from wsilab import Slide, WsilabError
from wsilab.cohorts.cohort import Scale
from wsilab.inference.cell_maps import decode
from wsilab.inference.model import Card, Model
from wsilab.networks.backend import keras
from wsilab.networks.converting import in_float32
from wsilab.networks.resnet import fill, resnet18
from wsilab.networks.training import Recipe, train
from wsilab.networks.weights import read_weights
from wsilab.patches.batches import Examples, training_batches
from wsilab.patches.sampling import subsample
from wsilab.scoring.decisions import Smoothing, class_map
from wsilab.slides.raster import UNKNOWN
from wsilab.tasks.classify import Classify
from wsilab.tasks.settings import ClassifySettings

# Every 200th logit of torchvision 0.28's resnet18 (PyTorch 2.13, eval mode) with the same safetensors file, for
# `pattern(side)` scaled to 0..1 and normalised by ImageNet's mean and standard deviation.
PYTORCH_LOGITS = {
    224: [-1.90453, -0.18726, 1.64001, 2.26750, 3.47747],
    96: [-6.02399, -0.27728, 3.11436, 9.02634, 12.83147],
    75: [-6.09214, -1.11487, 4.18153, 6.66442, 10.35793],
}
SKEWED = pd.DataFrame({"class": ["common"] * 2000 + ["rare"] * 2})


def pattern(side):
    y, x, colour = np.indices((side, side, 3))
    return ((x * (colour + 2) + y * y // 7 + 40 * colour) % 256).astype(np.float32)


def test_logits_match_pytorchs():
    try:
        weights = read_weights("imagenet")
    except WsilabError as error:
        pytest.skip(str(error))
    network = resnet18(1000, seed=1, precision="mixed_bfloat16")
    fill(network, weights, head=True)
    network = in_float32(network)
    logits = keras.Model(network.input, network.get_layer("fc").output)
    for side, expected in PYTORCH_LOGITS.items():
        assert logits.predict_on_batch(pattern(side)[None])[0, ::200] == pytest.approx(expected, abs=1e-3)


def test_without_a_network_the_message_says_what_to_do(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(WsilabError, match="-p weights FILE"):
        read_weights("imagenet")


def blank_examples(patches):
    targets = (patches["class"] == "rare").to_numpy(np.uint8)
    return Examples(len(targets), lambda number: (np.zeros((1, 1, 3), np.uint8), np.array(targets[number])))


@pytest.mark.parametrize(
    ("weighting", "most", "odds"),
    [
        ("none", 2000, 1 / 1000),
        ("inverse", 2000, 1),
        ("softmax", 2000, np.exp(999 / 1001) / 1000),
        ("none", 20, 1 / 10),
        ("inverse", 20, 1),
    ],
)
def test_each_remedy_moves_what_the_network_learns_by_the_documented_amount(weighting, most, odds):
    """On blank patches, the odds that a network settles on are the rare class's share of all that it sees and pays."""
    patches = subsample(SKEWED, most, seed=1)
    loss = Classify(ClassifySettings(class_weights=weighting)).loss(patches, ("common", "rare"))
    examples = blank_examples(patches)
    [(pixels, targets)] = training_batches(examples, len(patches), seed=1, epoch=0)
    assert np.bincount(targets).tolist() == [most, 2]

    network = keras.Sequential([keras.Input((1, 1, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
    network.set_weights([np.zeros((3, 2)), np.log([1, odds * 3])])
    recipe = Recipe(steps=100, batch_size=len(patches), learning_rate=0.05, schedule=True)
    train(network, examples, Examples(0, None), recipe, seed=1, loss=loss)
    common, rare = network.predict_on_batch(pixels[:2])[0]
    assert rare / common == pytest.approx(odds, rel=0.05)


@given(st.integers(0, 999), st.sampled_from(["average", "gaussian"]), st.integers(1, 3), st.floats(0, 0.9))
def test_smoothing_yields_only_classes_of_the_neighbourhood(seed, kind, radius, threshold):
    rng = np.random.default_rng(seed)
    probabilities = np.float32([[0.5, 0.45, 0.05, 0], [0.05, 0.45, 0.5, 0], [0, 0.4, 0, 0.6]])[
        rng.integers(3, size=(9, 12))
    ]
    probabilities[rng.random((9, 12)) < 0.3] = np.nan
    raw, smoothed = (
        class_map(probabilities),
        Smoothing(kind=kind, radius=radius, threshold=threshold).apply(probabilities),
    )
    assert np.array_equal(raw == UNKNOWN, smoothed == UNKNOWN)
    for (row, column), number in np.ndenumerate(smoothed):
        assert number in raw[max(0, row - radius) : row + radius + 1, max(0, column - radius) : column + radius + 1]


@given(st.integers(0, 999), st.integers(2, 6))
def test_no_region_is_left_under_the_minimum(seed, least):
    raw = np.random.default_rng(seed).integers(4, size=(12, 12))
    raw[0] = 0
    tidied = Smoothing(min_cells=least).apply(np.eye(4, dtype=np.float32)[raw])
    for number in range(4):
        before, after = (ndimage.label(classes == number, np.ones((3, 3)))[0] for classes in (raw, tidied))
        assert np.bincount(after.ravel())[1:].min(initial=least) >= least
        assert (tidied[(before > 0) & (np.bincount(before.ravel())[before] >= least)] == number).all()


def test_decoding_gives_each_cell_its_own_answer_at_the_models_scale(tmp_path):
    cells = noise(11, 7)
    slide = Slide(write_tiff(tmp_path / "a.tif", cells.repeat(32, 0).repeat(32, 1)[:, :-20], mpp=0.5))
    network = keras.Sequential([keras.Input((None, None, 3)), keras.layers.GlobalAveragePooling2D()])
    card = Card(classes=tuple("rgb"), scale=Scale(mpp=1, downsample=1), size=16, answers="patches", glass="r")
    means = decode(Model(network, card), slide)
    assert means.shape == (7, 11, 3)
    assert np.array_equal(means[:, :-1], cells[:, :-1])
