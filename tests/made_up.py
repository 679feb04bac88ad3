"""A study whose scores are made up here, so that what reports and widgets should show is known."""

import numpy as np
import pandas as pd
from making import TINY, blobs, write_cohort
from plans import joined

from wsilab import Cohort
from wsilab.core.files import file_name
from wsilab.scoring.regions import CoarseMap
from wsilab.scoring.score_files import Scoring, SlideScoring
from wsilab.studies.run import Run

ODD = "=<b>a&$x^$"


def made_up_study(folder, false_positives, validated=None, **changes):
    """`false_positives` is arm -> how many regions each seed calls wrongly on the slide ODD and on its two twins.

    `validated` is arm -> the same on the validation slide, where that is not 3.
    """
    small = np.ones((96, 96), np.uint8)
    small[:8, :8] = 2
    large = small.copy()
    large[:16] = 2
    masks = {f"s{n}": blobs(192, 192, n) for n in range(3)} | {"held": large}
    masks |= {ODD: large, "twin1": large, "twin2": large, "small": small, "free": small * 0}
    cohort = Cohort.load(write_cohort(folder / "cohort", masks, ["train"] * 3 + ["validation"] + ["test"] * 5, mpp=2))
    plan = joined(cohort, folder / "out", **{**TINY, "metric": "precision", **changes}, distribution=[*false_positives])
    for arm, counts in zip(plan.arms, false_positives.values(), strict=True):
        for seed, count in enumerate(counts, 1):
            run = Run.start(plan, arm, seed)
            wrong = {"held": (validated or {}).get(arm.name, 3), ODD: count, "twin1": count, "twin2": count}
            splits = {name: role for name, role in plan.study.splits.items() if role != "train"}
            parts = [_scored(cohort[name], split, wrong.get(name, 0), run.folder) for name, split in splits.items()]
            pd.concat(parts).to_parquet(run.folder / "scores.parquet")
            lesions = {"slide": [ODD, "free"], "kind": ["micro", "false"], "score": [0.9, 0.4], "called": True}
            pd.DataFrame(lesions).to_parquet(run.folder / "lesions.parquet")
            told = {"seconds": 1, "score": 0.5, "called_regions": 0, "called_pixels": 0}
            slides = {name: SlideScoring(damage=0.25 * (name == "small"), **told) for name in splits}
            Scoring(slides=slides).save(run.folder / "scoring.json")
            (run.folder / "history.csv").write_text("seconds,waiting\n1,0")
            run.finish("")
    return folder / "out"


def _scored(labelled, split, wrong, folder):
    truth, name = labelled.classes(0, 0, 96, 96), labelled.name
    CoarseMap(probability=truth, called=truth, truth=truth, downsample=1).save(folder / f"maps/{file_name(name)}.npz")
    y, x = 16 * np.indices((6, 6)).reshape(2, -1)
    true, number = truth[y, x] == 1, np.arange(36)
    called = true | (number >= 36 - wrong)
    calls = {"truth": true, "score": 0.86 * called + 0.04 - number / 1000, "decision": called, "normal_at_peak": 0.0}
    pixels = {"cancer_pixels": true, "called_pixels": called, "hit_pixels": true}
    return pd.DataFrame({"slide": name, "patient": name, "split": split, "x": x, "y": y, **calls, **pixels})
