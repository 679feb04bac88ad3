"""Garbled outline and cohort files are read, or refused with our own error. WSILAB_FUZZ sets the number of tries."""

import os
import random
import re
from contextlib import suppress

import pytest
from making import blobs, write_cohort
from outline_files import annotation, asap, feature, imagescope, layer, qupath, region, square

from wsilab import WsilabError
from wsilab.cohorts.checks import checked_cohort

OUTER, INNER = square(2, 2, 40), square(9, 9, 8)
YAML = """slides: slides.csv
classes:
  other: [0]
  cancer: [2, tumor, "#ff0000", [1, 2, 3]]
  normal: [1]
ignore: [9]
cut_out: [hole]
roi: [frame]
unlabelled: {tissue: normal, glass: normal}
unlabelled_values: [7]
corrections: corrections
mpp: 0.5
format: 1
"""
FILES = {
    "ASAP": (
        "outlines",
        asap(annotation("tumor", OUTER), annotation("hole", INNER, "Spline"), annotation("frame", OUTER)),
    ),
    "ImageScope": (
        "outlines",
        imagescope(layer("tumor", region(OUTER, values=["a"]), region(INNER[::2], 2, negative=True))),
    ),
    "QuPath": ("outlines", qupath(feature("tumor", OUTER, INNER), feature(None, INNER, name="hole"))),
    "cohort": ("cohort.yaml", YAML),
    "table": (
        "slides.csv",
        "slide,labels,patient,split,mpp,complete\na.tif,a_mask.png,7,train,1,true\nb.tif,outlines,8,test,,false\n",
    ),
}
ODD = [
    *'" \' < > & , ; : [ ] { } [] {} [[]] "" - . / \\ * ? # |'.split(),  # noqa: SIM905
    *"null true nan inf -1 0 1e999 1e308 1e-320 é ² &a *a".split(),  # noqa: SIM905
    *["", " ", "\n", "\t", "\0", "\r", "9" * 30, "9" * 5000, "\\ud800", "MultiPolygon", "GeometryCollection"],
]


def garbled(text, rng):
    tokens = re.findall(r"[\w.]+|.", text, re.DOTALL)
    for _ in range(rng.choice([1, 1, 2, 4])):
        place, other = rng.randrange(len(tokens) + 1), rng.randrange(len(tokens) + 1)
        new = [rng.choice(ODD)] if rng.random() < 0.7 else tokens[other : other + rng.randrange(12)]
        tokens[place : place + rng.choice([0, 1, 1, 1, 3, 9])] = new
    return "".join(tokens)


@pytest.mark.parametrize("kind", FILES)
def test_only_our_own_errors_come_out(tmp_path, kind):
    write_cohort(tmp_path, {"a": blobs(48, 48, side=8), "b": blobs(48, 48)})
    for name, text in FILES.values():
        (tmp_path / name).write_text(text, encoding="utf-8")
    (name, text), tries, read = FILES[kind], int(os.environ.get("WSILAB_FUZZ", "100")), 0
    for seed in range(tries):
        (tmp_path / name).write_text(garbled(text, random.Random(seed)), encoding="utf-8")
        with suppress(WsilabError):
            read += all(one.classes(0, 0, 48, 48).any() for one in checked_cohort(tmp_path))
    assert 0 < read < tries
