"""Studies of simulated scores, held in memory, whose true answer is known."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from wsilab.cohorts.cohort import Scale
from wsilab.scoring.metrics import measure
from wsilab.studies.analysis import Analysis
from wsilab.studies.folder import Arm, Result, SlideFacts, Study
from wsilab.studies.results import StudyResults
from wsilab.studies.settings import study_settings

PREVALENCE = 0.2


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InMemory(StudyResults):
    tables: dict

    def scores(self, run, split="test", columns=None):
        return self.tables[run].query("split == @split")


def simulated(arms, patients=20, seeds=5, validation=8, seed=0, quirks=0):
    """`arms` is name -> (skill, trained share of cancer). Scores are exact posteriors under that share,
    but for `quirks`: the standard deviation of an offset for each arm and patient.
    """
    rng, count = np.random.default_rng(seed), patients + validation
    splits = {f"p{number}": "test" if number < patients else "validation" for number in range(count)}
    base = pd.DataFrame({"patient": np.repeat(list(splits), 300), "truth": rng.random(300 * count) < PREVALENCE})
    base["split"], hardness = base["patient"].map(splits), rng.normal(size=len(base))
    tables, finished = {}, {}
    for name, (skill, share) in arms.items():
        offsets = np.repeat(quirks * rng.normal(size=count), 300)
        for number in range(seeds):
            seen = skill * (base["truth"] - 0.5) + 0.9 * hardness + np.sqrt(0.19) * rng.normal(size=len(base))
            score = 1 / (1 + np.exp(-skill * seen - offsets) * (1 - share) / share)
            called = score > 0.5
            pixels = {"cancer_pixels": base["truth"], "called_pixels": called, "hit_pixels": called & base["truth"]}
            tables[f"{name}{number}"] = table = base.assign(score=score, decision=called, normal_at_peak=0.0, **pixels)
            finished[f"{name}{number}"] = Result(
                study="",
                arm=Arm(name=name, counts={}, mixed_as_cancer=True, steps=1),
                seed=number,
                cancer_patients=1,
                patches=1,
                trained_pixels=(round(1000 * (1 - share)), round(1000 * share), 0),
                annotated_pixels=(),
                metrics=measure(table[table["split"] == "test"]),
                validation_metrics=measure(table[table["split"] == "validation"]),
            )
    facts = {"given_split": "", "pixels": "", "labels": "", "mpp": None, "has_cancer": True, "complete": True}
    study = Study(
        cohort="",
        generated=True,
        slides={name: SlideFacts(patient=name, corrected=False, **facts) for name in splits},
        splits={**splits, "trained": "train"},
        settings=study_settings({}),
        mpp=None,
        patches={},
        pixels={"trained": (round(1000 * (1 - PREVALENCE)), round(1000 * PREVALENCE), 0)},
    )
    runs = pd.DataFrame([{"distribution": run.arm.name, "folder": folder} for folder, run in finished.items()])
    shared = {"scale": Scale(mpp=None, downsample=1), "region": 1, "left_out": {}}
    return Analysis(InMemory(folder=Path(), facts=study, runs=runs, finished=finished, tables=tables, **shared))
