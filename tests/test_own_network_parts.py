"""A user's own network: building and probing it, and converting networks that are nested or averaged."""

import random
import sys
from zipfile import ZipFile

import numpy as np
import pytest

from wsilab.core.errors import WsilabError
from wsilab.networks.backend import keras
from wsilab.networks.converting import averaged, for_prediction, in_float32, in_precision
from wsilab.networks.own import build_own
from wsilab.networks.probing import geometry
from wsilab.networks.unet import UNet
from wsilab.networks.vetting import vet_model

layers, slow = keras.layers, pytest.mark.slow
PICTURES = np.random.default_rng(0).uniform(0, 255, (2, 16, 16, 3)).astype(np.float32)


def chain(*steps, side=None):
    x = pixels = keras.Input((side, side, 3))
    for step in steps:
        x = step(x)
    return keras.Model(pixels, x)


def conv(width=2, size=1, **options):
    return layers.Conv2D(width, size, **{"padding": "same", **options})


def scaled(x):
    return x / 255


def shaken(network):
    rng = np.random.default_rng(1)
    network.set_weights([one + rng.uniform(0.1, 0.3, one.shape) * (one.ndim == 1) for one in network.get_weights()])
    return network


def answers(network, pictures=PICTURES):
    return keras.ops.convert_to_numpy(network(pictures, training=False))


def cases(table, quick=()):
    return [pytest.param(value, id=name, marks=() if name in quick else slow) for name, value in table.items()]


@pytest.fixture
def own(monkeypatch):
    def build(function, per_pixel=True, seed=1, size=16):
        monkeypatch.setattr(sys.modules["__main__"], "mine", function, raising=False)
        return build_own("__main__:mine", 2, seed, size, per_pixel)

    return build


SOURCE = """
import keras
def build(n, *, size, seed):
    assert (size, seed) in [(16, 1), (16, 2)]
    return keras.Sequential([keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(n)])
def broken(n):
    return keras.layers.Dense(n, activation="rellu")
def demanding(n, depth): ...
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "nets").mkdir()
    for name, text in {"my_net": SOURCE, "nets/mine": SOURCE, "needy": "import not_there", "garbled": "def ("}.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_net", None)


def test_the_seed_alone_decides_the_weights_and_the_dropout(folder):
    def state():
        return sys.path[:], random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002

    before = state()
    asked = [("my_net:build", 1), ("nets/mine.py:build", 1), ("my_net:build", 2)]
    networks = [build_own(reference, 2, seed, 16, False) for reference, seed in asked]
    assert state() == before
    first, twin, other = (np.array(in_float32(one)(PICTURES / 255, training=True)) for one in networks)
    assert np.array_equal(first, twin) and not np.array_equal(networks[0].weights[0], networks[2].weights[0])
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("my_net", "Write module:function"),
        ("absent.inner:build", "no module 'absent.inner'"),
        ("absent.py:build", "no file"),
        ("my_net:biuld", "Did you mean 'build'"),
        ("needy:build", r"needy.py, line 1, with ModuleNotFoundError: No module named 'not_there'"),
        ("garbled:build", r"SyntaxError.*garbled.py, line 1"),
        ("nets/mine.py:broken", r"mine.py, line 7, with ValueError.*rellu"),
        ("my_net:demanding", "depth"),
    ],
)
def test_a_reference_that_fails_names_the_cause(folder, reference, message):
    with pytest.raises(WsilabError, match=message):
        build_own(reference, 2, 1, 16, False)


ENDINGS = {  # the last layers, and whether they give probabilities
    "softmax within": (lambda: [conv(activation="softmax")], True),
    "softmax layer": (lambda: [conv(), layers.Softmax()], True),
    "softmax operation": (lambda: [conv(), keras.ops.softmax], True),
    "nested softmax": (lambda: [keras.Sequential([conv(), layers.Activation("softmax")])], True),
    "logits": (lambda: [conv()], False),
    "logarithms": (lambda: [conv(activation="log_softmax")], False),
    "positive logits": (lambda: [conv(activation="softplus")], False),
    "halves": (lambda: [conv(kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(0.5))], False),
}


@pytest.mark.parametrize("case", cases(ENDINGS, ["softmax within", "halves"]))
def test_a_softmax_is_added_only_where_there_is_none(own, case):
    theirs = chain(scaled, *case[0](), side=16)
    network = own(lambda: theirs)
    assert network.input.shape == (None, None, None, 3) and network.layers[-1].activation is keras.activations.softmax
    expected = answers(theirs) if case[1] else keras.ops.softmax(answers(theirs))
    np.testing.assert_allclose(answers(network), expected, atol=1e-6)


def test_probabilities_that_are_pooled_are_left_as_they_are(own):
    theirs = chain(scaled, conv(), layers.Activation("softmax"), lambda x: keras.ops.mean(x, (1, 2)))
    network = own(lambda: theirs, per_pixel=False)
    np.testing.assert_allclose(answers(network), answers(theirs), atol=1e-6)
    assert network.layers[-1].activation is not keras.activations.softmax


class Doubling(layers.Layer):
    def call(self, x):
        return 2 * x


class Subclassed(keras.Model):
    def call(self, x):
        return x


@keras.saving.register_keras_serializable("tests")
def registered(x):
    return 2 * x


def frozen():
    network = chain(conv())
    network.trainable = False
    return network


def excited(x):
    return x * conv(3, kernel_initializer="zeros")(layers.GlobalAveragePooling2D(keepdims=True)(x))


REFUSED = {
    "nothing": (lambda: None, "returned NoneType"),
    "subclassed": (lambda: Subclassed(), "subclassed"),
    "subclassed within": (lambda: chain(Subclassed(), conv()), "holds Subclassed"),
    "two outputs": (lambda: chain(lambda x: [conv()(x), conv()(x)]), "It has 1 and 2"),
    "three classes": (lambda: chain(conv(3)), "There are 2 classes"),
    "one sigmoid": (lambda: chain(conv(1, activation="sigmoid")), "single sigmoid"),
    "sigmoids": (lambda: chain(conv(activation="sigmoid", kernel_initializer="zeros")), "as sigmoids do"),
    "classifier": (lambda: chain(conv(), layers.GlobalMaxPooling2D()), "an answer for each pixel"),
    "unpadded": (lambda: chain(conv(size=3, padding="valid")), "gives 14 by 14"),
    "halved": (lambda: chain(conv(strides=2)), "gives 8 by 8"),
    "off the grid": (lambda: chain(conv(strides=3), layers.UpSampling2D(3)), "such as 18"),
    "frozen": (frozen, "no trainable weights"),
    "NaN": (lambda: chain(lambda x: keras.ops.sqrt(-x), conv()), "gives NaN"),
    "Lambda": (lambda: chain(keras.Sequential([layers.Lambda(scaled)]), conv()), "holds Lambda"),
    "own layer": (lambda: chain(Doubling(), conv()), "holds Doubling"),
    "own activation": (lambda: chain(conv(activation=registered)), "the activation registered"),
    "own initialiser": (lambda: chain(conv(bias_initializer=lambda shape, dtype: np.ones(shape))), "holds"),
    "weights by place": (lambda: chain(layers.PReLU(), conv(), side=16), "any size"),
    "constant by place": (lambda: chain(lambda x: x + np.ones((16, 16, 1), "float32"), conv(), side=16), "in tiles"),
    "excited": (lambda: chain(excited, conv()), "GlobalAveragePooling2D.*in tiles"),
    "groups": (lambda: chain(layers.GroupNormalization(1, gamma_initializer="zeros"), conv()), "in tiles"),
    "attention": (lambda: chain(lambda x: layers.MultiHeadAttention(1, 2)(x, x), conv(), side=16), "in tiles"),
    "resized": (lambda: chain(conv(strides=2), layers.Resizing(16, 16)), "Resizing.*in tiles"),
    "centred": (lambda: chain(lambda x: x - keras.ops.mean(x, 1, keepdims=True), conv()), "in tiles"),
    "softmax by place": (lambda: chain(conv(), layers.Softmax(1)), "in tiles"),
    "flipped": (lambda: chain(layers.RandomFlip(), conv()), "not their labels"),
}


@pytest.mark.parametrize("case", cases(REFUSED, ["one sigmoid", "sigmoids", "unpadded", "Lambda", "excited"]))
def test_a_network_that_would_not_work_is_refused(own, case):
    with pytest.raises(WsilabError, match=f"__main__:mine: .*{case[1]}"):
        own(case[0])


def test_a_classifier_must_give_one_answer_for_a_patch_of_our_size(own):
    with pytest.raises(WsilabError, match="one answer for each patch"):
        own(lambda n: chain(conv(n)), per_pixel=False)
    with pytest.raises(WsilabError, match="only 8 by 8 px"):
        own(lambda n: chain(layers.Flatten(), layers.Dense(n), side=8), per_pixel=False)


@slow
def test_ordinary_layers_are_taken(own):
    adapted = layers.Normalization()
    adapted.adapt(PICTURES)
    block = keras.Sequential([layers.SeparableConv2D(3, 3, padding="same"), layers.LayerNormalization()])
    others = [layers.SpatialDropout2D(0.1), keras.activations.relu, keras.ops.gelu, layers.PReLU(shared_axes=(1, 2))]
    leaky = conv(4, activation=layers.LeakyReLU(), kernel_regularizer="l2")
    prepared = keras.applications.resnet50.preprocess_input
    theirs = chain(prepared, adapted, block, block, *others, lambda x: x[..., ::-1], leaky, layers.Dense(2, "softmax"))
    network = own(lambda: theirs)
    np.testing.assert_allclose(answers(network), answers(theirs), atol=1e-5)
    assert geometry(network, 16) == (2, 1) and for_prediction(network) is not network


@slow
@pytest.mark.parametrize("name", ["MobileNetV2", "MobileNetV3Small", "EfficientNetB0"])
def test_a_backbone_of_keras_is_taken(own, name):
    def classifier(n, size):
        backbone = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=(size, size, 3))
        return keras.Sequential([backbone, layers.GlobalAveragePooling2D(), layers.Dense(n)])

    network = own(classifier, per_pixel=False, size=32)
    assert not any(isinstance(layer, keras.Model) for layer in network.layers)
    assert for_prediction(network) is not network


@pytest.mark.parametrize(
    ("depth", "compact"), [(2, False), *(pytest.param(5, one, marks=slow) for one in (False, True))]
)
def test_the_geometry_of_our_own_networks_is_found(depth, compact):
    plan = UNet(widths=(2,) * depth, compact=compact)
    assert geometry(plan.build(2, seed=1), 64) == (plan.reach, plan.multiple)


def up(size, strides, **options):
    return layers.Conv2DTranspose(2, size, strides, **{"padding": "same", **options})


BODIES = {
    "dilated": lambda: [conv(size=3, dilation_rate=3), layers.DepthwiseConv2D((1, 4), padding="same")],
    "strided": lambda: [conv(size=3, strides=2), conv(size=5, strides=2), up(3, 2), up(4, 2)],
    "odd strides": lambda: [conv(size=4, strides=(3, 2)), up(5, (3, 2))],
    "sparse": lambda: [conv(strides=2), conv(size=3), up(1, 2), conv(size=2)],
    "output padding": lambda: [conv(strides=2), up(3, 2, output_padding=1)],
    "bilinear": lambda: [
        layers.AveragePooling2D(3, 4, "same"),
        conv(),
        layers.UpSampling2D(4, interpolation="bilinear"),
    ],
    "bicubic": lambda: [conv(size=2, strides=2), layers.UpSampling2D(interpolation="bicubic")],
    "lanczos": lambda: [conv(size=2, strides=2), layers.UpSampling2D(interpolation="lanczos3")],
    "finer": lambda: [layers.UpSampling2D(), conv(size=7), layers.MaxPooling2D()],
    "padded": lambda: [layers.ZeroPadding2D(3), conv(size=7, strides=2, padding="valid"), layers.UpSampling2D()],
    "cropped": lambda: [conv(), layers.Cropping2D(3), layers.ZeroPadding2D(((1, 5), (6, 0)))],
    "unpadded": lambda: [conv(size=5, padding="valid"), conv(size=3, strides=2), up(6, 2, padding="valid")],
    "mirrored": lambda: [lambda x: keras.ops.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect"), layers.Conv2D(2, 5)],
}


@pytest.mark.parametrize("body", cases(BODIES, ["strided"]))
def test_a_tile_gives_what_the_whole_picture_gives(body):
    network = chain(*body())
    reach, multiple = geometry(network, 24)
    picture = np.random.default_rng(0).normal(size=(1, 96, 96, 3)).astype(np.float32)
    cell, margin = slice(48, 48 + multiple), -(-reach // multiple) * multiple
    whole = answers(network, picture)[:, cell, cell]

    near, tile = slice(48 - reach, 48 + multiple + reach), slice(48 - margin, 48 + multiple + margin)
    changed = np.full_like(picture, 100)
    changed[:, near, near] = picture[:, near, near]
    centre = slice(margin, margin + multiple)
    np.testing.assert_allclose(answers(network, changed[:, tile, tile])[:, centre, centre], whole, atol=1e-4)
    assert reach <= 12

    network.set_weights([np.zeros_like(one) for one in network.get_weights()])
    assert geometry(network, 24) == (reach, multiple)


def nested():
    block = keras.Sequential([conv(3, 3, name="same"), layers.BatchNormalization(), layers.ReLU()])
    return shaken(chain(scaled, chain(block), conv(name="same"), layers.Activation("softmax")))


def precisions(network):
    return [layer.compute_dtype for layer in network.layers]


def test_a_nested_network_is_converted():
    network = nested()
    quick = for_prediction(network)
    assert not quick.weights
    np.testing.assert_allclose(answers(quick), answers(network), atol=1e-5)

    network.layers[1].trainable = False
    mixed = in_precision(network, "mixed_bfloat16")
    assert precisions(mixed) == ["float32", *["bfloat16"] * 3, "float32", "float32"]
    assert [one.shape for one in mixed.trainable_weights] == [(1, 1, 3, 2), (2,)]
    np.testing.assert_allclose(answers(in_float32(mixed)), answers(network), atol=1e-6)


@slow
@pytest.mark.parametrize("options", [{}, {"training": False}])
def test_a_backbone_that_is_kept_from_training_stays_so(own, options):
    backbone = chain(keras.Sequential([layers.Dropout(0.5)]))
    theirs = chain(scaled, lambda x: backbone(x, **options), conv())
    drops = [
        not np.array_equal(network(PICTURES, training=True), answers(network))
        for network in (theirs, in_float32(own(lambda: theirs)))
    ]
    assert drops[0] == drops[1]


@slow
def test_an_average_is_saved_and_rewritten_like_any_network(tmp_path):
    first = nested()
    members = [first, shaken(in_float32(first)), chain(scaled, conv(activation="softmax", name="same"))]
    averaged(members).save(path := tmp_path / "mean.keras")
    with ZipFile(path) as archive:
        vet_model(archive, path)
    loaded = keras.saving.load_model(path)
    quick = for_prediction(loaded)
    assert not quick.weights
    np.testing.assert_allclose(answers(quick), np.mean([answers(one) for one in members], axis=0), atol=1e-5)
    assert precisions(for_prediction(loaded, "bfloat16")).count("bfloat16") == 2 * 3


def test_heads_are_averaged():
    heads = [keras.Sequential([keras.Input((width,)), layers.Dense(2, "softmax", name="fc")]) for width in (3, 3, 4)]
    features = PICTURES[0, 0] / 255
    for count in (1, 2):
        expected = np.mean([answers(head, features) for head in heads[:count]], axis=0)
        np.testing.assert_allclose(answers(averaged(heads[:count]), features), expected, atol=1e-6)
    with pytest.raises(WsilabError, match="the same input"):
        averaged(heads)
