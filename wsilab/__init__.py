"""Cancer detection on whole-slide images. Each name loads its module on first use, so importing is instant."""

from importlib import import_module
from typing import Any

_HOMES = {
    "Cohort": "cohorts.cohort",
    "Model": "inference.model",
    "Slide": "slides.slide",
    "WsilabError": "core.errors",
    "classify": "api",
    "compare": "widgets.explorer",
    "costs": "api",
    "dataset": "api",
    "design": "widgets.designer",
    "evaluate": "api",
    "explore": "widgets.explorer",
    "features": "api",
    "index_patches": "patches.index",
    "load_model": "inference.model",
    "load_study": "studies.results",
    "predict": "api",
    "read_annotations": "labels.shapes",
    "report": "api",
    "run_study": "studies.runner",
    "split_patients": "cohorts.splits",
    "study": "api",
    "train": "api",
    "view": "widgets.viewer",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wsilab' has no attribute {name!r}")
    return getattr(import_module(f"wsilab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
