import json
import re

import numpy as np
import openslide
import pytest
import tifffile
from making import blobs, damage_tile, noise, write_cohort, write_tiff

from wsilab import Cohort, Slide, WsilabError, index_patches, load_model
from wsilab.cohorts.cohort import Scale
from wsilab.inference.model import Card, Model
from wsilab.inference.pixel_maps import predict_slide, score_slides
from wsilab.inference.tiling import Tiling, predict_tiles
from wsilab.labels.classes import PAPER_CLASSES
from wsilab.networks.backend import keras
from wsilab.networks.training import Recipe, train, validation_loss
from wsilab.patches.batches import Examples, training_batches, windows
from wsilab.scoring.score_files import read_scores
from wsilab.slides.raster import UNKNOWN
from wsilab.tasks.segment import Segment
from wsilab.tasks.settings import SegmentSettings

LEVEL_0 = Scale(mpp=None, downsample=1)


def by_colour(scale=LEVEL_0):
    """A model that knows the colours of `making.stained`."""
    network = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(3, 1, activation="softmax")])
    colours = np.array([[240, 240, 240], [220, 120, 170], [90, 60, 150]]) / 30
    network.set_weights([colours.T.reshape(1, 1, 3, 3) / 30, -(colours**2).sum(axis=1) / 2])
    return Model(network, Card(classes=PAPER_CLASSES, scale=scale, size=32, reach=0, multiple=1))


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("standard", "resnet18"),
        ("quick", "resnet18"),
        ("quick", "compact"),
        pytest.param("paper", "paper", marks=pytest.mark.slow),
    ],
)
def test_large_tiles_equal_single_patches(tmp_path, preset, name):
    settings = SegmentSettings.resolve({"preset": preset, "network": name, "precision": "float32"})
    unet, network, region = Segment(settings).unet, Segment(settings).unet.build(3, seed=1), settings.size // 2
    network.layers[-2 if preset == "paper" else -3].kernel.assign(
        network.get_weights()[-2] / {"paper": 200, "resnet18": 20, "compact": 1}[name]
    )
    model = Model(
        network,
        Card(classes=PAPER_CLASSES, scale=LEVEL_0, size=settings.size, reach=unet.reach, multiple=unet.multiple),
    )
    image = noise(2 * region + 21, region + 7)
    slide = Slide(write_tiff(tmp_path / "a.tif", image))
    tiling = Tiling.of(model, slide)
    [tile], margin = predict_tiles(model, slide, tiling), tiling.margin
    assert margin == 96 if preset == "paper" else margin >= max(unet.reach, settings.size / 4)
    assert tile.probabilities.std(axis=(0, 1)).min() > 0.01  # neither flat nor saturated: a seam would show
    assert ((tile.probabilities > 0.01) & (tile.probabilities < 0.99)).mean() > 0.3

    for small in predict_tiles(model, slide, Tiling.of(model, slide, longest=region)):
        part = tile.probabilities[small.row :, small.column :][:region, :region]
        np.testing.assert_allclose(small.probabilities, part, atol=2e-5)

    padded = np.pad(image, [(margin, margin + region)] * 2 + [(0, 0)], constant_values=255).astype(np.float32)
    for y in range(0, image.shape[0], region):
        for x in range(0, image.shape[1], region):
            patch = padded[None, y : y + region + 2 * margin, x : x + region + 2 * margin]
            single = network.predict_on_batch(patch)[0, margin:-margin, margin:-margin]
            np.testing.assert_allclose(tile.probabilities[y : y + region, x : x + region], single, atol=2e-5)


@pytest.mark.slow
def test_the_papers_network_takes_steps(tmp_path):
    settings = SegmentSettings.resolve({"preset": "paper"})
    network = Segment(settings).unet.build(3, seed=1)
    kernels = np.concatenate([weights.ravel() for weights in network.get_weights() if weights.ndim == 4])
    assert round(network.count_params() / 1e6, 1) == 31.0
    assert (kernels.mean(), kernels.std()) == pytest.approx((0, 0.05), abs=1e-4)

    cohort = Cohort.load(write_cohort(tmp_path, {"a": blobs(160, 32)}))
    examples = windows(cohort, index_patches(cohort, size=32, stride=32, downsample=1), 32, LEVEL_0)
    recipe = Segment(settings).recipe(steps=4, patches=examples.count)
    history = train(network, examples, examples, recipe, seed=1)
    assert not recipe.keep_best
    assert history["loss"].iloc[-1] < history["loss"].iloc[0]


@pytest.mark.parametrize("network", ["resnet18", "compact"])
def test_initial_weights_follow_the_seed_alone(network):
    settings = SegmentSettings.resolve({"preset": "quick", "network": network})
    one, again, two = (
        np.concatenate([w.ravel() for w in Segment(settings).unet.build(3, seed).get_weights()]) for seed in (1, 1, 2)
    )
    assert np.array_equal(one, again)
    assert not np.array_equal(one, two)


def test_pixels_of_unknown_class_change_no_weight():
    def weights(hidden):
        pixels, targets = noise(8, 8), blobs(8, 8, side=2).copy()
        pixels[:4], targets[:4] = hidden, UNKNOWN
        examples, network = Examples(2, lambda _: (pixels, targets)), by_colour().network
        train(network, examples, examples, Recipe(steps=3, batch_size=2, learning_rate=0.01), seed=1)
        return network.get_weights()[0]

    assert np.array_equal(weights(0), weights(200))
    assert not np.array_equal(weights(0), by_colour().network.get_weights()[0])


@pytest.mark.parametrize("keep_best", [False, True])
def test_best_or_last_epoch(keep_best):
    black, network = np.zeros((2, 2, 3), np.uint8), by_colour().network
    taught, opposite = (Examples(2, lambda _, n=n: (black, np.full((2, 2), n, np.uint8))) for n in (1, 0))
    recipe = Recipe(steps=3, batch_size=2, learning_rate=0.1, keep_best=keep_best)
    network.set_weights([np.zeros((1, 1, 3, 3)), np.zeros(3)])
    losses = train(network, taught, opposite, recipe, seed=1)["validation_loss"]
    assert losses.is_monotonic_increasing
    assert losses.is_unique
    assert validation_loss(network, opposite, 2) == pytest.approx(losses.iloc[0 if keep_best else -1])


def test_a_loss_of_nan_fails_with_that_cause():
    examples, network = Examples(2, lambda _: (noise(2, 2), np.ones((2, 2), np.uint8))), by_colour().network
    with pytest.raises(WsilabError, match="NaN"):
        train(network, examples, examples, Recipe(steps=4, batch_size=2, learning_rate=1e38), seed=1)


def test_batches_stream_and_turn_labels_with_their_pixels():
    reads, pixels = [], noise(8, 8)
    examples = Examples(100_000, lambda number: reads.append(number) or (pixels, pixels[..., 0]))
    batch, targets = next(training_batches(examples, 32, seed=1, epoch=0, turns=True))
    assert len(reads) < 1000
    assert np.array_equal(batch[..., 0], targets)
    assert len({target.tobytes() for target in targets}) > 4


def test_regions_match_a_naive_scoring_at_the_models_own_scale(tmp_path):
    mask = blobs(2600, 150, values=(0, 0, 1, 2, 9), side=22)
    cohort = Cohort.load(write_cohort(tmp_path, {"a": mask}, mpp=0.5))
    score_slides(by_colour(Scale(mpp=1, downsample=8)), cohort, {"a": "test"}, tmp_path)
    scores = read_scores(tmp_path, "test")
    squares = {(x, y): mask[y : y + 32, x : x + 32] for y in range(0, 150, 32) for x in range(0, 2600, 32)}
    expected = [[x, y, (part == 2).sum() // 4] for (x, y), part in squares.items() if (part != 9).any()]
    assert scores[["x", "y", "hit_pixels"]].to_numpy().tolist() == expected
    assert scores["truth"].equals(scores["decision"])
    assert scores["truth"].equals(scores["score"] > 0.5)


def test_a_damaged_tile_is_unknown_in_training_scoring_and_prediction(tmp_path):
    path = write_cohort(tmp_path, {"a": np.full((128, 128), 2, np.uint8)})
    damage_tile(tmp_path / "a.tif", 3)
    cohort = Cohort.load(path)
    rows = index_patches(cohort, size=128, stride=128, downsample=1)
    with pytest.warns(UserWarning, match="damaged"):
        targets = windows(cohort, rows, 128, LEVEL_0).read(0)[1]
        score_slides(by_colour(), cohort, {"a": "test"}, tmp_path)
        scores = read_scores(tmp_path, "test")
        predict_slide(by_colour(), cohort["a"].slide, tmp_path)
    expected = np.kron([[1, 1], [1, UNKNOWN]], np.ones((64, 64), int))
    assert np.array_equal(targets, expected)
    assert np.array_equal(tifffile.imread(tmp_path / "a.classes.tif"), expected)
    assert json.loads((tmp_path / "scoring.json").read_text())["slides"]["a"]["damage"] == 0.25
    assert (len(scores), scores["decision"].all()) == (48, True)


def test_a_model_with_a_physical_scale_needs_the_slides(tmp_path):
    with pytest.raises(WsilabError, match=r"a\.tif states no µm/px"):
        predict_slide(
            by_colour(Scale(mpp=2, downsample=8)), Slide(write_tiff(tmp_path / "a.tif", noise(64, 64))), tmp_path
        )


def test_files_that_are_no_model_of_ours(tmp_path):
    by_colour().network.save(tmp_path / "plain.keras")
    (tmp_path / "text.keras").write_text("hello")
    for name in ("plain.keras", "text.keras", "missing.keras"):
        with pytest.raises(WsilabError, match=name):
            load_model(tmp_path / name)


def test_skipping_glass_changes_nothing_on_tissue(tmp_path):
    mask = np.zeros((300, 2400), np.uint8)
    mask[50:250, 100:300] = 2
    slide = Cohort.load(write_cohort(tmp_path, {"a": mask}, mpp=4))["a"].slide
    full, quick = (predict_slide(by_colour(), slide, tmp_path / str(skip), skip)[0] for skip in (False, True))
    assert len(quick) < len(full) / 3
    assert quick[quick["decision"]].to_numpy().tolist() == full[full["decision"]].to_numpy().tolist() != []
    assert tifffile.imread(tmp_path / "True/a.classes.tif")[0, -1] == UNKNOWN


@pytest.mark.parametrize("name", ["aperio/CMU-1-Small-Region.svs", "dicom/highdicom/sm_image.dcm"])
def test_no_scanner_metadata_reaches_an_output(data, tmp_path, name):
    path = data / "formats/slides" / name
    predict_slide(by_colour(Scale(mpp=2, downsample=4)), Slide(path), tmp_path)
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*.*"))
    private = [
        value
        for key, value in openslide.OpenSlide(path).properties.items()
        if re.search("Patient|User|ScanScope|Date", key)
    ]
    assert len(private) >= 3
    assert [value for value in private if len(value) > 5 and value.encode() in written] == []
