"""Encoders from the hub or a folder. The slow tests need the `encoders` extra; the others use a stand-in network.

PyTorch stays out of pytest's process, so this file is also the script that saves models with their libraries' outputs.
"""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import numpy as np
import psutil
import pytest
from huggingface_hub import errors
from PIL import Image
from processes import finished, marked, read_until, started, until
from pydantic import TypeAdapter

from wsilab.core.errors import WsilabError
from wsilab.networks import encoders
from wsilab.networks.encoders import EncoderReference, hub_id, open_encoder, pin_encoder, relocated

EXTRA = f"{sys.prefix}/encoders"  # where `make test-slow` puts it
COMMIT = "c0ffee" + "0" * 34
TIMM = {"config.json": '{"architecture": "resnet18"}', "model.safetensors": "weights"}
VIT = {"config.json": '{"model_type": "vit"}', "preprocessor_config.json": "{}"}
PATCHES = np.random.default_rng(0).integers(0, 256, (3, 24, 40, 3), np.uint8)
# Its features are a patch's mean colour and the number of threads. A patch's height can make it misbehave.
STAND_IN = """
import os, time, numpy as np
from wsilab.networks.encoder_worker import serve, threads

def load(files):
    print("A library's chatter.", flush=True)
    def encode(patches):
        if patches.shape[1] == 17:
            os._exit(3)
        if patches.shape[1] == 18:
            files[0].with_name("busy").touch()
            time.sleep(60)
        colours = patches.mean(axis=(1, 2)) + (files[1].read_text() == "noisy") * np.random.rand() * 100
        return np.c_[colours, np.full(len(patches), threads())].astype(np.float32)
    return encode

serve(load)
"""


def written(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return str(folder)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(encoders, "_WORKER", STAND_IN)
    monkeypatch.setattr(encoders, "find_spec", lambda name: True)


@pytest.fixture
def pinned(stand_in, tmp_path):
    return pin_encoder(written(tmp_path / "encoder", TIMM))


def answered(kind, status):
    return kind("Refused.", response=MagicMock(status_code=status))


@pytest.fixture
def hub(stand_in, monkeypatch, tmp_path):
    """A mock of the hub's client, over a real cache folder."""
    state = SimpleNamespace(files=dict(TIMM), commit=COMMIT, asked=[], failures={})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def download(repository, file, revision):
        state.asked.append((file, revision))
        if file in state.failures:
            raise state.failures[file]
        if file not in state.files:
            raise answered(errors.RemoteEntryNotFoundError, 404)
        commit = state.commit if revision == "main" else revision
        snapshot = tmp_path / "hub" / f"models--{repository.replace('/', '--')}" / "snapshots" / commit
        return f"{written(snapshot, {file: state.files[file]})}/{file}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def test_importing_loads_no_framework():
    code = "import sys, wsilab.networks.encoders, wsilab.networks.encoder_worker; print(*sys.modules)"
    assert not {"torch", "keras", "tensorflow", "huggingface_hub"} & set(finished([sys.executable, "-c", code]).split())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf_hub:timm/resnet50.a1_in1k", ("timm/resnet50.a1_in1k", "main")),
        (f"hf-hub:owkin/phikon@{COMMIT}", ("owkin/phikon", COMMIT)),
        ("https://huggingface.co/MahmoodLab/UNI2-h?library=timm", ("MahmoodLab/UNI2-h", "main")),
        ("https://huggingface.co/owkin/phikon/blob/v2/config.json", ("owkin/phikon", "v2")),
        ("/encoders/phikon", None),
        ("resnet50", None),
    ],
)
def test_spellings(name, expected):
    assert hub_id(name) == expected


def test_a_reference_survives_json_and_a_second_pin_starts_no_process(pinned, monkeypatch):
    stored = TypeAdapter(EncoderReference)
    assert {stored.validate_json(stored.dump_json(pinned))} == {pinned}
    assert (pinned.revision, pinned.features) == ("", 4)
    monkeypatch.setattr(encoders, "_WORKER", "raise SystemExit(1)")
    monkeypatch.chdir(Path(pinned.name).parent)
    assert pin_encoder("encoder") == pinned


def test_one_process_starts_late_serves_every_call_and_ends_when_dropped(pinned, monkeypatch):
    monkeypatch.setenv("WSILAB_THREADS", "7")
    monkeypatch.setenv("WSILAB_TEST_MARK", mark := f"encoder-{os.getpid()}")
    encode = open_encoder(pinned)
    assert encode(PATCHES[:0]).shape == (0, 4)
    assert not marked(mark)
    many = np.random.default_rng(1).integers(0, 256, (37, 16, 20, 3), np.uint8)
    with ThreadPoolExecutor(2) as pool:
        features, from_floats = pool.map(encode, [many, many[::-1] - 0.3])
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, np.c_[many.mean(axis=(1, 2)), [7] * 37], rtol=1e-6)
    np.testing.assert_array_equal(features, from_floats[::-1])
    assert len(marked(mark)) == 1
    del encode
    assert not marked(mark)


def test_a_death_is_reported_and_the_next_call_starts_afresh(pinned):
    encode = open_encoder(pinned)
    with pytest.raises(WsilabError, match=r"ended with status 3\.\nA library's chatter"):
        encode(np.zeros((1, 17, 17, 3)))
    assert encode(np.full((1, 16, 16, 3), 9))[0, 0] == 9


def test_a_busy_process_ends_when_its_parent_is_killed(pinned):
    code = (
        f"import numpy as np, wsilab.networks.encoders as e; e._WORKER = {STAND_IN!r}; e.find_spec = bool\n"
        f"encode = e.open_encoder(e.{pinned!r}); print('opened', flush=True); encode(np.zeros((1, 18, 18, 3)))"
    )
    with started([sys.executable, "-c", code]) as parent:
        read_until(parent, "opened")
        until(Path(pinned.name, "busy").exists, 30)
        assert psutil.Process(parent.pid).children()
        parent.kill()
        until(lambda: not marked(parent.mark), 10)


def test_features_that_vary_are_refused(stand_in, tmp_path):
    with pytest.raises(WsilabError, match="different features"):
        pin_encoder(written(tmp_path, TIMM | {"model.safetensors": "noisy"}))


def test_a_folder_that_moves_or_changes(pinned, tmp_path):
    moved = Path(pinned.name).rename(tmp_path / "moved")
    with pytest.raises(WsilabError, match=r"no longer there.*--encoder FOLDER"):
        open_encoder(pinned)
    found = relocated(pinned, str(moved))
    assert found == replace(pinned, name=str(moved))
    opened_before = open_encoder(found)
    (moved / "model.safetensors").write_text("tuned further")
    for use in (lambda: open_encoder(found), lambda: opened_before(PATCHES)):
        with pytest.raises(WsilabError, match="have changed"):
            use()
    with pytest.raises(WsilabError, match="does not hold the encoder"):
        relocated(pinned, str(moved))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": ""}, "has no config.json"),
        ({"config.json": "{"}, "damaged"),
        ({"config.json": "{}"}, "not one of timm or transformers"),
        ({"config.json": '{"model_type": "bert"}'}, "not an image encoder"),
        ({"config.json": '{"model_type": "vit", "auto_map": {"AutoModel": "own.Model"}}'}, "needs code"),
        (VIT, "its weights are missing"),
        (VIT | {"model.safetensors.index.json": '{"weight_map": {"a": "2.safetensors"}}'}, "has no 2.safetensors"),
        (VIT | {"model.safetensors.index.json": '{"weight_map": {"a": "../2.bin"}}'}, "not a file of weights beside"),
    ],
)
def test_folders_that_are_refused(stand_in, tmp_path, files, message):
    with pytest.raises(WsilabError, match=message):
        pin_encoder(written(tmp_path, files))


def test_the_hub_gives_a_folders_checksum_and_only_the_pinned_commit(hub, pinned):
    hub.files |= {"pytorch_model.bin": "another format", "modeling.py": "code"}
    reference = pin_encoder("hf-hub:maker/encoder")
    assert reference == replace(pinned, name="maker/encoder", revision=COMMIT)
    hub.commit, hub.files = "1" * 40, TIMM | {"model.safetensors": "newer"}
    open_encoder(reference)
    assert hub.asked == [("config.json", "main"), ("model.safetensors", COMMIT)]


def test_a_folder_wins_over_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = written(tmp_path / "maker/encoder", TIMM)
    assert (pin_encoder("maker/encoder").name, hub.asked) == (folder, [])


def test_the_extra_is_asked_for_before_weights_are_fetched(hub, monkeypatch):
    monkeypatch.setattr(encoders, "find_spec", lambda name: None)
    with pytest.raises(WsilabError, match=r'pip install "\.\[encoders\]"'):
        pin_encoder("maker/encoder")
    assert hub.asked == [("config.json", "main")]


@pytest.mark.parametrize("file", TIMM)
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (answered(errors.GatedRepoError, 403), "is gated. Accept its terms.*hf auth login.*HF_TOKEN"),
        (answered(errors.RepositoryNotFoundError, 401), "Check the spelling"),
        (errors.LocalEntryNotFoundError("No connection."), "offline, run `hf download maker/encoder"),
    ],
    ids=["gated", "missing", "offline"],
)
def test_what_the_hub_refuses(hub, file, failure, message):
    hub.failures[file] = failure
    with pytest.raises(WsilabError, match=message):
        pin_encoder("maker/encoder")


def save_timm_models(root):
    """Save small models as the pathology encoders are: with configs that leave out what their cards pass to timm."""
    import timm
    import torch

    mean, std = [0.7, 0.58, 0.7], [0.21, 0.23, 0.18]
    described = {"input_size": [3, 56, 56], "interpolation": "bilinear", "mean": mean, "std": std, "custom_load": True}
    small = {"embed_dim": 32, "num_heads": 4, "depth": 2}
    gated = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 1e-5}
    virchow = small | {"mlp_ratio": 5.3375, "global_pool": "", "reg_tokens": 4, "img_size": 56, "init_values": 1e-5}
    uni2 = {"embed_dim": 1536, "num_heads": 24, "depth": 1, "mlp_ratio": 2.66667 * 2, "reg_tokens": 8}
    cases = {
        "uni": ("vit_large_patch16_224", small, {"init_values": 1e-5, "dynamic_img_size": False}),
        "uni2": ("vit_giant_patch14_224", {}, uni2 | gated | {"no_embed_class": True, "dynamic_img_size": True}),
        "virchow": ("vit_huge_patch14_224", virchow, gated),
        "optimus": ("vit_giant_patch14_reg4_dinov2", small, {"init_values": 1e-5}),
        "unknown-heads": ("vit_large_patch16_224", {}, small),
    }
    pixels = np.stack([Image.fromarray(patch).resize((56, 56), Image.Resampling.BILINEAR) for patch in PATCHES])
    pixels = torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)
    for name, (architecture, in_config, on_card) in cases.items():
        model = timm.create_model(architecture, **{"img_size": 56, "num_classes": 0} | in_config | on_card).eval()
        for key, weight in model.named_parameters():
            if key.endswith(("gamma", "token")):  # or the blocks would hardly count
                weight.normal_()
        config = {
            "architecture": architecture,
            "model_args": in_config,
            "pretrained_cfg": described | {"fixed_input_size": name == "optimus"},
        }
        written(root / name, {"config.json": json.dumps(config)})
        torch.save(model.state_dict(), root / name / "pytorch_model.bin")
        output = model(pixels)
        np.save(
            root / f"{name}.npy", torch.cat([output[:, 0], output[:, 5:].mean(1)], 1) if name == "virchow" else output
        )
    weights = torch.load(root / "uni/pytorch_model.bin")
    for name, changed in {
        "timm-unfilled": {key: weight for key, weight in weights.items() if key != "norm.weight"},
        "timm-unused": weights | {"adapter.weight": torch.ones(1)},
        "not-plain": weights | {"rate": Fraction(1, 3)},
    }.items():
        shutil.copytree(root / "uni", root / name)
        torch.save(changed, root / name / "pytorch_model.bin")


def save_transformers_models(root):
    import transformers as library

    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    vision = small | {"image_size": 32, "patch_size": 8}
    processor = library.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.7, 0.5, 0.6])
    pixels = processor([Image.fromarray(patch).resize((32, 32), 2) for patch in PATCHES], return_tensors="pt")
    vit = library.ViTModel(library.ViTConfig(**vision), add_pooling_layer=False).eval()
    resnet = library.ResNetForImageClassification(library.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1])).eval()
    clip = library.CLIPModel(library.CLIPConfig(text_config=small, vision_config=vision, projection_dim=12)).eval()
    for name, model, output in [
        ("phikon", vit, vit(**pixels).last_hidden_state[:, 0]),
        ("resnet", resnet, resnet.resnet(**pixels).pooler_output.flatten(1)),
        ("clip", clip, clip.visual_projection(clip.vision_model(**pixels).pooler_output)),
        ("text", library.BertModel(library.BertConfig(**small)), []),
    ]:
        model.save_pretrained(root / name, max_shard_size="40KB")
        processor.save_pretrained(root / name)
        np.save(root / f"{name}.npy", output)
    shutil.copytree(root / "phikon", root / "unfilled")
    library.ViTConfig(**vision | {"num_hidden_layers": 3}).save_pretrained(root / "unfilled")


def save_outputs_of_hub_models(root):
    """Each library's own preprocessing, told to keep the whole patch, and its own output."""
    import timm
    import torch
    from transformers import AutoImageProcessor, AutoModel

    images = [Image.fromarray(patch) for patch in PATCHES]
    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small", backend="pil")
    pixels = processor(images, size={"height": 224, "width": 224}, return_tensors="pt")
    np.save(root / "dinov2-small.npy", AutoModel.from_pretrained("facebook/dinov2-small")(**pixels).pooler_output)
    model = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    whole = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
    transform = timm.data.create_transform(**whole)
    np.save(root / "resnet50.a1_in1k.npy", model(torch.stack([transform(image) for image in images])))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, EXTRA])
        finished([sys.executable, __file__, root], PYTHONPATH=os.pathsep.join(sys.path))
        yield root


def assert_close(features, expected):
    assert features.shape == expected.shape
    assert np.linalg.norm(features - expected) < 1e-3 * np.linalg.norm(expected - expected.mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uni", "uni2", "virchow", "optimus", "phikon", "resnet", "clip"])
def test_a_saved_model_gives_its_own_output(saved, name):
    encode = open_encoder(pin_encoder(str(saved / name)))
    assert_close(encode(PATCHES), np.load(saved / f"{name}.npy"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm-unfilled", "leave these weights random: norm.weight"),
        ("timm-unused", "no place for these weights: adapter.weight"),
        ("unknown-heads", "number of attention heads is unknown"),
        ("not-plain", "more than plain weights"),
        ("unfilled", r"leave these weights random: \S*layers?\.2\."),
        ("text", "not an image encoder"),
    ],
)
def test_a_saved_model_that_is_refused(saved, name, message):
    with pytest.raises(WsilabError, match=message):
        pin_encoder(str(saved / name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/resnet50.a1_in1k"])
def test_an_encoder_from_the_hub_agrees_with_its_library_and_then_works_offline(saved, name):
    reference = pin_encoder(name)
    encode = open_encoder(reference)
    features = encode(PATCHES)
    assert_close(features, np.load(saved / f"{Path(name).name}.npy"))
    assert_close(np.concatenate([encode(patch[None]) for patch in PATCHES]), features)
    code = f"from wsilab.networks.encoders import *; print(found := pin_encoder({name!r})); open_encoder(found)"
    offline = finished([sys.executable, "-c", code], HF_HUB_OFFLINE="1", PYTHONPATH=os.pathsep.join(sys.path))
    assert repr(reference) in offline


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for save in (save_timm_models, save_transformers_models, save_outputs_of_hub_models):
            save(Path(sys.argv[1]))
