"""Whether the intervals from a small cohort of real patients cover what its models do on all the other patients."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from making_slides import real_data
from racing import FOLDER
from scipy import special

from wsilab.cohorts.splits import deal_folds
from wsilab.networks.features import Features
from wsilab.networks.frozen import fit_head, frozen_resnet, network_encoder
from wsilab.patches.sampling import Mix, draw, largest_total
from wsilab.patches.sources import Source, folder_source
from wsilab.scoring.comparisons import Runs
from wsilab.scoring.estimates import Metric
from wsilab.scoring.jackknife import NOBODY, jackknife

COHORTS, SIZES, FOLDS, TARGET = 100, (15, 40), 5, 0.92  # so many cohorts of each size
ARMS, METRICS = ("balanced", "natural"), ["pr_auc", "precision", "recall"]
DESIGNS = {"5 folds, 5 runs": (FOLDS, 5), "5 folds, 10 runs": (FOLDS, 10), "fixed fifth, 5 seeds": (1, 5)}


@dataclass(frozen=True)
class Run:
    """A model's scores on its test patients, and its metrics on the patients outside the cohort."""

    scores: pd.DataFrame
    elsewhere: pd.Series


def _train(source: Source, features: Features, folds: pd.Series, tested: int, seed: int) -> dict[str, Run]:
    """Fit each arm's head. One fold is tested, the next validates, and the others train."""
    patches, roles = source.patches, source.roles
    truth = (patches["class"] == roles.positive).to_numpy()
    place = (patches["patient"].map(folds).to_numpy(float) - tested) % FOLDS  # NaN outside the cohort
    training, test, others = patches[place > 1], place == 0, np.isnan(place)
    mixes = [Mix.of(arm, training["class"].value_counts().to_dict(), roles, mixed_as_positive=False) for arm in ARMS]
    runs = {}
    for mix in mixes:
        drawn = draw(training, mix.quota(largest_total(mixes, len(training))), roles, seed)
        learnt, validated = (
            (features[rows], truth[rows].astype(np.uint8)) for rows in (patches.index.isin(drawn.index), place == 1)
        )
        score = special.softmax(fit_head(*learnt, *validated, 2)[0].logits(features), axis=1)[:, 1]
        table = pd.DataFrame({"patient": patches["patient"], "truth": truth, "score": score, "decision": score > 0.5})
        runs[mix.name] = Run(table[test], jackknife(table[others].assign(patient=0)).loc[NOBODY, METRICS])
    return runs


def _study(source: Source, features: Features, size: int, number: int) -> dict[int, list[dict[str, Run]]]:
    """Draw a cohort, and return each seed's runs under folds and on a fixed test set, by the number of folds."""
    counts = pd.crosstab(source.patches["patient"], source.patches["class"])
    cohort = counts.sample(size, random_state=np.random.default_rng([size, number]))
    deals = [deal_folds(cohort, FOLDS, round_number) for round_number in range(2)]
    folded = [_train(source, features, deals[run // FOLDS], run % FOLDS, run + 1) for run in range(2 * FOLDS)]
    return {FOLDS: folded, 1: [folded[0], *(_train(source, features, deals[0], 0, seed) for seed in range(2, 6))]}


def _figures(study: dict[int, list[dict[str, Run]]], size: int) -> Iterator[dict[str, Any]]:
    """Yield each estimate of a study beside its truth, which is the mean of its models on the other patients."""
    for design, (folds, seeds) in DESIGNS.items():
        done = study[folds][:seeds]
        runs = Runs(
            dict.fromkeys(ARMS, range(1, seeds + 1)),
            lambda arm, seed, done=done: done[seed - 1][arm].scores,
            folds=folds,
        )
        truths = pd.DataFrame({arm: pd.DataFrame([each[arm].elsewhere for each in done]).mean() for arm in ARMS})
        truths["difference"] = truths[ARMS[0]] - truths[ARMS[1]]
        for metric in map(Metric, METRICS):
            found = {"difference": runs.compare(metric, [ARMS])[ARMS], **{arm: runs.mean(arm, metric) for arm in ARMS}}
            for figure, one in found.items():
                names = {"patients": size, "design": design, "metric": metric.name, "figure": figure}
                yield vars(one) | names | {"truth": truths.loc[metric.name, figure]}


def _report(figures: pd.DataFrame) -> None:
    """Print the share of intervals that cover the truth, and their median width over the known-variance one."""
    cells, shares = {}, []
    for key, rows in figures.groupby(["patients", "design", "metric", "figure"], sort=False):
        given = rows[rows["lack"].isna()]
        shares.append(given["truth"].between(given["low"], given["high"]).mean())
        known = 2 * special.ndtri(0.975) * np.sqrt(((given["value"] - given["truth"]) ** 2).mean())
        cells[key] = f"{shares[-1]:.0%} {(given['high'] - given['low']).median() / known:.2f}x of {len(given)}"
    print(pd.Series(cells).unstack(sort=False).to_string())
    missed = sum(share < TARGET for share in shares)
    outcome = f"MISSED in {missed} of {len(shares)}" if missed else "met"
    print(f"  {np.mean(shares):.1%} on average and {min(shares):.1%} at least; target {TARGET:.0%}, {outcome}")


def coverage() -> None:
    """Compare balanced with natural in many small cohorts of the IDC patches, on frozen features."""
    print("\nCoverage, width over the known-variance one, and the cohorts that had an interval", flush=True)
    if not (data := real_data("idc")):
        print("  Skipped: WSILAB_TEST_DATA names no folder that holds idc/.")
        return
    shutil.unpack_archive(data / "patches.zip", FOLDER / "idc")
    source = folder_source(FOLDER / "idc")
    features = network_encoder(frozen_resnet("imagenet", 0)).features(source, source.patches)
    studies = ((_study(source, features, size, number), size) for size in SIZES for number in range(COHORTS))
    _report(pd.DataFrame([row for study, size in studies for row in _figures(study, size)]))
