"""Studies of simulated scores, held in memory, whose true answer is known."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from wsilab.cohorts.cohort import Scale
from wsilab.labels.classes import PAPER_CLASSES, Classes
from wsilab.patches.sampling import Quota
from wsilab.scoring.metrics import measure
from wsilab.scoring.score_files import Scoring, SlideScoring
from wsilab.studies.analysis import Analysis
from wsilab.studies.arms import Arm
from wsilab.studies.results import Results
from wsilab.studies.store import Result, SlideFacts, Split, Study
from wsilab.tasks.settings import SegmentSettings

PREVALENCE = 0.2


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InMemory(Results):
    tables: dict

    def scores(self, run, split="test", columns=None):
        return self.tables[run].query("split == @split")[list(columns or self.tables[run])]

    @property
    def scoring(self):
        return {run: Scoring(slides=dict(_slide_scorings(table))) for run, table in self.tables.items()}


def _slide_scorings(table):
    """Each region is one pixel, which is cancer or other."""
    sums = table.assign(regions=1).groupby("slide")[["regions", "cancer_pixels", "called_pixels", "hit_pixels"]].sum()
    for name, regions, true, called, hit in sums.itertuples():
        other = regions - true, regions - called, regions - true - called + hit
        pixels = {"other": other, "cancer": (true, called, hit), "normal": (0, 0, 0)}
        yield name, SlideScoring(score=1, called_regions=0, called_pixels=0, seconds=0, damage=0, pixels=pixels)


def _split(names, patients, folds, seed):
    if not folds:
        return Split({name: "test" if number < patients else "validation" for number, name in enumerate(names)})
    roles = ["test", "validation", *["train"] * (folds - 2)]
    return Split({name: roles[(n - seed + 1) % folds] for n, name in enumerate(names)}, str((seed - 1) % folds + 1))


def simulated(arms, patients=20, seeds=5, validation=8, seed=0, quirks=0, folds=0, changes=None, sites=()):
    """`arms` is name -> (skill, trained share of cancer). Scores are exact posteriors under that share,
    but for `quirks`: the standard deviation of an offset for each arm and patient.

    An arm is a distribution, unless it has `changes`. With class weights, it is they that move the share.
    """
    rng, count = np.random.default_rng(seed), patients + validation
    names = [f"p{number}" for number in range(count)]
    splits = {number: _split(names, patients, folds, number) for number in range(1, seeds + folds + 1)}
    base = pd.DataFrame({"patient": np.repeat(names, 300), "truth": rng.random(300 * count) < PREVALENCE})
    base["slide"], hardness = base["patient"], rng.normal(size=len(base))
    tables, finished = {}, {}
    for name, (skill, share) in arms.items():
        offsets, own = (
            np.repeat(quirks * rng.normal(size=count), 300),
            changes[name] if changes else {"distribution": name},
        )
        for number in range(1, seeds + 1):
            seen = skill * (base["truth"] - 0.5) + 0.9 * hardness + np.sqrt(0.19) * rng.normal(size=len(base))
            score = 1 / (1 + np.exp(-skill * seen - offsets) * (1 - share) / share)
            called, roles = score > 0.5, base["patient"].map(splits[number].roles)
            pixels = {"cancer_pixels": base["truth"], "called_pixels": called, "hit_pixels": called & base["truth"]}
            table = base.assign(split=roles, score=score, decision=called, normal_at_peak=0.0, **pixels)
            tables[f"{name}{number}"] = table
            finished[f"{name}{number}"] = Result(
                study="",
                arm=Arm(name, own),
                seed=number,
                fold=splits[number].fold,
                quota=Quota(distribution=own.get("distribution", "balanced"), counts={}, mixed_as_positive=True),
                trained_pixels=_pixels(PREVALENCE if "class_weights" in own else share),
                annotated_pixels=_pixels(PREVALENCE),
                metrics=measure(table[table["split"] == "test"]),
                validation_metrics=measure(table[table["split"] == "validation"]),
            )
    facts = {"given_split": "", "pixels": "", "labels": "", "mpp": None, "has_cancer": True, "complete": True}
    columns = {name: {"site": site} for name, site in zip(names, sites, strict=False)}
    study = Study(
        task="segment",
        identity="",
        cohort="",
        generated=True,
        classes=Classes.of(PAPER_CLASSES),
        slides={
            name: SlideFacts(patient=name, corrected=False, columns=columns.get(name, {}), **facts) for name in names
        },
        splits={} if folds else splits[1].roles,
        folds=splits if folds else {},
        settings=SegmentSettings.resolve({}),
        scale=Scale(mpp=None, downsample=1),
        region=1,
        patches={},
        pixels={},
    )
    return Analysis(InMemory(folder=Path(), facts=study, finished=finished, tables=tables, left_out={}))


def _pixels(share):
    return round(1000 * (1 - share)), round(1000 * share), 0
