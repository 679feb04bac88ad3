"""Simulations with a known answer. Run with -s to see the rates."""

import math

import numpy as np
import pandas as pd
import pytest
from simulated import simulated

from wsilab.scoring.intervals import Patients, differences, drawn_weights, over_patients, seed_interval
from wsilab.scoring.metrics import measure_calls
from wsilab.views.finding import study_finding
from wsilab.views.wording import gap_sentence


@pytest.mark.parametrize("validation", [8, 0], ids=["validation patients", "none"])
@pytest.mark.parametrize(
    ("natural", "verdict", "words"),
    [
        ((2.0, 0.2), "shift", "the gap is a moved threshold"),
        ((2.8, 0.5), "gain", "a real gain"),
        ((2.5, 0.1), "both", "part is a real gain"),
        ((1.5, 0.1), "reversed", "balanced that has learnt more"),
    ],
)
def test_a_shift_is_told_from_a_gain(natural, verdict, words, validation):
    analysis = simulated({"balanced": (2.0, 0.5), "natural": natural}, validation=validation)
    gap = analysis.gap()
    assert (gap.arm, gap.at_argmax.sign) == ("natural", 1)
    assert gap.verdict == verdict or (not validation and (gap.verdict, verdict) == ("both", "gain"))
    assert words in gap_sentence(gap)
    assert ("At equal recall" in gap_sentence(gap)) == bool(validation)
    if verdict == "shift":
        assert abs(gap.remaining.value) < 0.1 * gap.at_argmax.value
        assert study_finding(analysis).headline.startswith("No clear difference")


def test_thresholds_and_the_best_mix_are_chosen_without_the_test_patients():
    arms = dict.fromkeys(("balanced", "natural", "1:2:1", "1:1:2"), (2.0, 0.5))
    analysis = simulated(arms | {"3:1:1": (2.6, 0.5)})
    tables = analysis.results.tables
    for run, table in tables.items():  # on the test patients, natural finds nothing and 3:1:1 is upside down
        test = table["split"] == "test"
        if run.startswith("natural"):
            table.loc[test, "score"] /= 1000
        if run.startswith("3:1:1"):
            analysis.results.finished[run].metrics["pr_auc"] = 0.1
    assert analysis.equal_terms["recall at equal recall"]["natural"][0].max() == 0
    assert study_finding(analysis).headline.startswith("3:1:1 does best on the validation patients, but loses to")
    assert analysis.pairs == [(name, "balanced") for name in ("natural", "1:2:1", "1:1:2", "3:1:1")]


def test_stepped_scores_spread_as_exact_ones_do():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"patient": rng.integers(12, size=20_000).astype(str), "truth": rng.random(20_000) < 0.1})
    table["score"] = table["truth"] * (1 + table["patient"].astype(int) / 6) + rng.normal(size=len(table))
    patients = Patients(table["patient"])
    draws, owners = patients.measure(table.assign(decision=True)), patients.owners(table["patient"])
    for number, weights in enumerate(drawn_weights(12, stream=0)[:20]):
        rows = table.loc[table.index.repeat(weights[owners])]
        exact = measure_calls(rows["truth"].to_numpy(), rows["truth"].to_numpy(), rows["score"].to_numpy())
        for name in ("pr_auc", "roc_auc"):
            assert abs(draws[name][number] - exact[name]) < 0.05 * draws[name].std()


def rate_of_findings(patients, seeds, by_patient, by_seed, errors=0, arms=2):
    """Simulate 500 studies whose recall varies by patient and arm, and by seed and arm."""
    rng, sampler, regions = (
        np.random.default_rng([patients, seeds, arms]),
        Patients(list(map(str, range(patients)))),
        200,
    )
    owners, names = np.arange(patients), list("abcdef"[:arms])
    error = math.sqrt(2 * (by_patient**2 / patients + by_seed**2 / seeds + 0.23 / regions / patients / seeds))
    found = seeds_only = 0
    for _ in range(500):
        chance = 0.6 + rng.normal(0, 0.05, patients) + rng.normal(0, 0.02, (seeds, 1))
        chance = chance + rng.normal(0, by_patient, (arms, 1, patients)) + rng.normal(0, by_seed, (arms, seeds, 1))
        chance[1] += errors * error
        hits = rng.binomial(regions, chance.clip(0, 1)) / regions / patients
        draws = {
            name: pd.DataFrame([sampler.total(owners, run) for run in runs])
            for name, runs in zip(names, hits, strict=True)
        }
        ends = [one.ends for one in differences(draws, [(name, "a") for name in names[1:]], patients).values()]
        found += any(low > 0 or (high < 0 and not errors) for low, high in ends)
        low, high = seed_interval(draws["b"][0] - draws["a"][0])
        seeds_only += low > 0 or high < 0
    print(f"\n{patients} patients, {seeds} seeds, {by_patient}, {by_seed}: {found / 5}%; seeds alone {seeds_only / 5}%")
    return found / 500


def simulations(*cases):
    return [pytest.param(*case, marks=[pytest.mark.slow] * bool(number)) for number, case in enumerate(cases)]


SPREADS = simulations((0.04, 0.02), (0.05, 0.002), (0.005, 0.04))


@pytest.mark.parametrize(("by_patient", "by_seed"), SPREADS)
@pytest.mark.parametrize(("patients", "seeds"), simulations((5, 3), (20, 10), (5, 10), (50, 3), (3, 3)))
def test_intervals_seldom_find_what_is_not_there(patients, seeds, by_patient, by_seed):
    assert rate_of_findings(patients, seeds, by_patient, by_seed) <= 0.08


@pytest.mark.slow
def test_nor_do_they_among_many_arms():
    assert rate_of_findings(20, 10, 0.04, 0.02, arms=6) <= 0.08


@pytest.mark.parametrize(("by_patient", "by_seed"), SPREADS)
def test_intervals_find_a_difference_of_three_standard_errors(by_patient, by_seed):
    assert rate_of_findings(20, 10, by_patient, by_seed, errors=3) >= 0.6


def test_one_models_interval_covers_its_true_value():
    rng, sampler = np.random.default_rng(0), Patients(list("abcdefgh"))
    ends = [over_patients(sampler.total(np.arange(8), rng.normal(size=8)), 8).ends for _ in range(500)]
    assert 0.92 <= np.mean([low < 0 < high for low, high in ends]) <= 0.98


@pytest.mark.slow
def test_the_luck_of_few_validation_patients_is_no_gain():
    arms = dict.fromkeys(["balanced", "natural"], (2.0, 0.5))
    gaps = [simulated(arms, validation=3, quirks=0.5, seed=seed).gap() for seed in range(50)]
    assert sum(gap.remaining.sign != 0 for gap in gaps) <= 4
    assert sum(gap.verdict in ("gain", "both", "reversed") for gap in gaps) <= 4
