"""The peers' side of each benchmark. It runs in their own environment, and does not import wsilab.

Each line of input names a function and its arguments. The answer is the seconds that it took, with imports and
models already loaded. The function's output is saved for comparison.
"""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import fastslide
import numpy as np
import openslide
import tiffslide
import torch
import zarr
from tiatoolbox.models.architecture.vanilla import CNNModel
from tiatoolbox.models.engine.io_config import IOPatchPredictorConfig, IOSegmentorConfig
from tiatoolbox.models.engine.patch_predictor import PatchPredictor
from tiatoolbox.models.engine.semantic_segmentor import SemanticSegmentor
from tiatoolbox.models.models_abc import ModelABC
from tiatoolbox.wsicore.wsireader import WSIReader
from torch import nn

CORES, CACHE = len(os.sched_getaffinity(0)), 256 << 20  # the cache is as large as wsilab's


def _reader(library, path, size):
    if library == "OpenSlide":
        slide = openslide.OpenSlide(path)
        slide.set_cache(openslide.OpenSlideCache(CACHE))
        return lambda x, y: np.asarray(slide.read_region((x, y), 0, (size, size)))[..., :3]
    if library == "fastslide":
        slide = fastslide.FastSlide.from_file_path(path)
        slide.set_cache(fastslide.CacheManager.create(CACHE))
        return lambda x, y: slide.read_region((x, y), 0, (size, size)).numpy()
    if library == "tiffslide":
        slide = tiffslide.TiffSlide(path)
        return lambda x, y: slide.read_region((x, y), 0, (size, size), as_array=True)
    slide = WSIReader.open(path)
    return lambda x, y: slide.read_rect((x, y), (size, size))


def patches(library, path, size, corners, threads):
    """Read patch by patch, each thread a run of them. Return every hundredth."""
    read = _reader(library, path, size)

    def run(numbers):
        return [patch for n in numbers if (patch := read(*corners[n])) is not None and n % 100 == 0]

    with ThreadPoolExecutor(threads) as pool:
        return np.array(
            [one for part in pool.map(run, np.array_split(np.arange(len(corners)), threads)) for one in part]
        )


def extract(path, size, corners, out, threads):
    """Save patches with OpenSlide and Pillow, with deflate and a predictor."""
    slide = openslide.OpenSlide(path)
    slide.set_cache(openslide.OpenSlideCache(CACHE))

    def save(corner):
        patch = slide.read_region(corner, 0, (size, size)).convert("RGB")
        patch.save(
            Path(out, "{}_{}.tif".format(*corner)), compression="tiff_adobe_deflate", tiffinfo={317: 2, 65557: 1}
        )

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(save, corners))
    return np.zeros(0)


class UNet(ModelABC):
    """The paper's U-Net, with the weights of a Keras one in their order."""

    def __init__(self, weights):
        super().__init__()
        self.layers = nn.ModuleList()
        for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
            side, kernel = len(kernel), torch.from_numpy(kernel).permute(3, 2, 0, 1).contiguous()
            up = side == 2
            layer = (
                nn.ConvTranspose2d(*kernel.shape[:2], 2, 2)
                if up
                else nn.Conv2d(*kernel.shape[1::-1], side, padding=side // 2)
            )
            layer.load_state_dict({"weight": kernel, "bias": torch.from_numpy(bias)})
            self.layers.append(layer)

    def forward(self, x):
        """Return probabilities for the central half."""
        layers, skips, x = iter(self.layers), [], x / 255
        for _ in range(4):
            skips.append(_twice(layers, x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = _twice(layers, x)
        while skips:
            x = _twice(layers, torch.cat([skips.pop(), next(layers)(x)], 1))
        return next(layers)(x)[..., 96:-96, 96:-96].softmax(1)

    @staticmethod
    def infer_batch(model, batch_data, device):
        """Run a batch, with channels last, which is quickest on a CPU."""
        with torch.inference_mode():
            return model(batch_data.float().permute(0, 3, 1, 2)).permute(0, 2, 3, 1).numpy()

    @staticmethod
    def postproc(image):
        """Take the most probable class."""
        return image.argmax(-1)


def _twice(layers, x):
    for _ in range(2):
        x = next(layers)(x).relu_()
    return x


@cache
def _unet(path):
    return nn.Module.to(UNet(list(np.load(path).values())).eval(), memory_format=torch.channels_last)


@cache
def _resnet(path):
    model = CNNModel("resnet18", num_classes=3)
    saved = np.load(path)
    names = {"conv1": "0", "bn1": "1", "layer1": "4", "layer2": "5", "layer3": "6", "layer4": "7"}
    state = {}
    for name, array in saved.items():
        first, rest = name.split(".", 1)
        state[f"classifier.{rest}" if first == "fc" else f"feat_extract.{names[first]}.{rest}"] = torch.from_numpy(
            array
        )
    model.load_state_dict(state)
    model.preproc_func = _normalised
    return nn.Module.to(model.eval(), memory_format=torch.channels_last)


def _normalised(image):
    return (np.asarray(image, np.float32) / 255 - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])


def _run(engine, path, config, out):
    options = {"patch_mode": False, "auto_get_mask": False, "return_probabilities": True, "overwrite": True}
    [saved] = engine.run([Path(path)], ioconfig=config, save_dir=Path(out), output_type="zarr", **options).values()
    return zarr.open(saved, mode="r")


def segment(weights, path, mpp, out, batch, workers):
    """Segment a slide, file to file. Return the cancer probabilities."""
    scale = [{"units": "mpp", "resolution": mpp}]
    config = IOSegmentorConfig(
        input_resolutions=scale,
        output_resolutions=scale,
        patch_input_shape=[384, 384],
        patch_output_shape=[192, 192],
        stride_shape=[192, 192],
        save_resolution=scale[0],
    )
    saved = _run(SemanticSegmentor(_unet(weights), batch, workers, verbose=False), path, config, out)
    return lambda: saved["probabilities"][:][..., 1]


def classify(weights, path, mpp, out, batch, workers):
    """Classify a slide's cells, file to file. Return their probabilities."""
    scale = [{"units": "mpp", "resolution": mpp}]
    config = IOPatchPredictorConfig(input_resolutions=scale, patch_input_shape=[256, 256], stride_shape=[256, 256])
    saved = _run(PatchPredictor(_resnet(weights), batch, workers, verbose=False), path, config, out)
    return lambda: saved["probabilities"][:]


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        name, arguments, output = json.loads(line)
        for load in {"segment": [_unet], "classify": [_resnet]}.get(name, []):
            load(arguments["weights"])
        started = time.perf_counter()
        result = globals()[name](**arguments)
        seconds = time.perf_counter() - started
        np.save(output, result() if callable(result) else result)
        print(seconds, file=answers, flush=True)
