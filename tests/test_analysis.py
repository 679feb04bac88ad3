"""Simulations with a known answer. Run with -s to see the rates."""

import math

import numpy as np
import pandas as pd
import pytest
from simulated import simulated

from wsilab.scoring.comparisons import Runs, over_patients
from wsilab.scoring.estimates import Metric, seed_interval
from wsilab.scoring.jackknife import totals
from wsilab.scoring.metrics import measure
from wsilab.views.finding import study_finding
from wsilab.views.wording import Words, gap_sentence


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
    gap = analysis.gap
    assert (gap.arm, gap.at_argmax.sign) == ("natural", 1)
    assert gap.verdict == verdict or (not validation and (gap.verdict, verdict) == ("both", "gain"))
    assert words in gap_sentence(gap, Words())
    assert ("At equal recall" in gap_sentence(gap, Words())) == bool(validation)
    if verdict == "shift":
        assert abs(gap.remaining.value) < 0.1 * gap.at_argmax.value
        assert study_finding(analysis).verdict == "same"
        assert words in study_finding(analysis).detail


def test_thresholds_and_the_best_mix_are_chosen_without_the_test_patients():
    arms = dict.fromkeys(("balanced", "natural", "1:2:1", "1:1:2"), (2.0, 0.5))
    analysis = simulated(arms | {"3:1:1": (2.6, 0.5)})
    tables = analysis.results.tables
    for run, table in tables.items():  # on the test patients, natural finds nothing and 3:1:1 is upside down
        test = table["split"] == "test"
        if run.startswith("natural"):
            table.loc[test, "score"] /= 1000
        if run.startswith("3:1:1"):
            table.loc[test, "score"] = 1 - table.loc[test, "score"]
    assert analysis.lead(("natural", "balanced"), "recall", "at equal recall").means[0] == 0
    assert (analysis.recommended, analysis.recommended_on) == ("3:1:1", "validation")
    assert study_finding(analysis).headline.startswith("3:1:1 does best on the validation patients, but loses to")
    assert analysis.pairs == [(name, "balanced") for name in ("natural", "1:2:1", "1:1:2", "3:1:1")]


def test_among_few_arms_a_clear_loser_is_not_recommended():
    analysis = simulated({"balanced": (2.0, 0.5), "natural": (2.6, 0.5)})
    for run, table in analysis.results.tables.items():
        if run.startswith("natural"):
            table.loc[table["split"] == "test", "score"] *= -1
    assert (analysis.recommended, analysis.recommended_on) == ("balanced", "test")
    assert study_finding(analysis).winner == "balanced"


def test_class_weights_count_in_the_prior_that_is_corrected_for():
    changes = {"plain": {"class_weights": "none"}, "weighted": {"class_weights": "inverse"}}
    analysis = simulated({"plain": (2.0, 0.2), "weighted": (2.0, 0.5)}, validation=0, changes=changes)
    assert (analysis.gap.arm, analysis.gap.verdict) == ("plain", "shift")
    assert abs(analysis.gap.remaining.value) < 0.1 * analysis.gap.at_argmax.value


def test_arms_that_are_no_distributions_get_no_words_of_a_mix():
    changes = {"plain": {"stain": 0}, "jittered": {"stain": 0.2}}
    analysis = simulated({"plain": (2.0, 0.5), "jittered": (2.5, 0.5)}, changes=changes)
    finding = study_finding(analysis)
    assert (finding.headline, analysis.gap) == ("The arm jittered detects cancer better than plain.", None)
    assert "mix" not in finding.detail


@pytest.mark.parametrize("seeds", [5, 7], ids=["one round", "an unfinished second"])
def test_under_folds_means_pool_a_round_and_differences_add_up(seeds):
    analysis = simulated({"balanced": (2.0, 0.5), "natural": (2.4, 0.2)}, validation=0, folds=5, seeds=seeds)
    results, rounds = analysis.results, [range(1, 6), range(6, seeds + 1)][: 1 + (seeds > 5)]
    pooled = [pd.concat(results.scores(f"natural{seed}") for seed in own) for own in rounds]
    expected = np.average([measure(rows)["pr_auc"] for rows in pooled], weights=[len(rows) for rows in pooled])
    assert analysis.mean("natural", "pr_auc").value == pytest.approx(expected)
    assert results.means.loc["natural", "pr_auc"] == pytest.approx(expected)

    table = results.differences.set_index("metric")
    assert list(table.index) == [name for name in results.runs.select_dtypes("float") if name != "seed"]
    gaps = results.means.loc["natural"] - results.means.loc["balanced"]
    assert table["difference"].to_dict() == pytest.approx(gaps.to_dict(), nan_ok=True)
    assert table.loc[["pr_auc", "dice_other", "dice_normal"], "verdict"].tolist() == ["better", "better", "undecided"]
    assert (analysis.recommended, analysis.recommended_on, analysis.gap.terms) == ("natural", "test", "at equal recall")


def test_a_sweep_gets_each_verdict():
    arms = dict.fromkeys(("balanced", "natural", "1:2:1", "1:1:2"), (2.0, 0.5))
    same, mixed = (simulated(arms | {"3:1:1": (skill, 0.5)}, patients=60, validation=0, folds=5) for skill in (2, 2.6))
    assert study_finding(same).headline == "Every mix is the same as balanced in PR AUC, to within 0.02."
    assert study_finding(mixed).headline == "3:1:1 does best on the test patients, and beats balanced."
    few = study_finding(simulated(arms | {"3:1:1": (2, 0.5)}, patients=4, quirks=1))
    assert few.verdict == "undecided" and "would decide it" in few.detail


def mean_table(rows):
    sums = totals(rows["patient"], value=rows["value"], positives=np.ones(len(rows)))
    return sums.assign(mean=sums["value"] / sums["positives"])


def rate_of_findings(patients, seeds, by_patient, by_seed, errors=0, arms=2):
    """Simulate 500 studies whose recall varies by patient and arm, and by seed and arm."""
    rng, regions = np.random.default_rng([patients, seeds, arms]), 200
    owners, names = np.arange(patients).astype(str), list("abcdef"[:arms])
    error = math.sqrt(2 * (by_patient**2 / patients + by_seed**2 / seeds + 0.23 / regions / patients / seeds))
    found = seeds_only = 0
    for _ in range(500):
        chance = 0.6 + rng.normal(0, 0.05, patients) + rng.normal(0, 0.02, (seeds, 1))
        chance = chance + rng.normal(0, by_patient, (arms, 1, patients)) + rng.normal(0, by_seed, (arms, seeds, 1))
        chance[1] += errors * error
        hits = dict(zip(names, rng.binomial(regions, chance.clip(0, 1)) / regions, strict=True))
        runs = Runs(
            dict.fromkeys(names, range(1, seeds + 1)),
            lambda arm, seed, hits=hits: pd.DataFrame({"patient": owners, "value": hits[arm][seed - 1]}),
            mean_table,
        )
        leads = runs.compare(Metric("mean"), [(name, "a") for name in names[1:]]).values()
        found += any(one.low > 0 or (one.high < 0 and not errors) for one in leads)
        low, high = seed_interval(pd.Series((hits["b"] - hits["a"]).mean(axis=1)))
        seeds_only += low > 0 or high < 0
    print(f"\n{patients} patients, {seeds} seeds, {by_patient}, {by_seed}: {found / 5}%; seeds alone {seeds_only / 5}%")
    return found / 500


SPREADS = [(0.04, 0.02), (0.05, 0.002), (0.005, 0.04)]


@pytest.mark.slow
@pytest.mark.parametrize(("by_patient", "by_seed"), SPREADS)
@pytest.mark.parametrize(("patients", "seeds"), [(5, 3), (20, 10), (5, 10), (50, 3), (3, 3)])
def test_intervals_seldom_find_what_is_not_there(patients, seeds, by_patient, by_seed):
    assert rate_of_findings(patients, seeds, by_patient, by_seed) <= 0.08


@pytest.mark.slow
def test_nor_do_they_among_many_arms():
    assert rate_of_findings(20, 10, 0.04, 0.02, arms=6) <= 0.08


@pytest.mark.slow
@pytest.mark.parametrize(("by_patient", "by_seed"), SPREADS)
def test_intervals_find_a_difference_of_three_standard_errors(by_patient, by_seed):
    assert rate_of_findings(20, 10, by_patient, by_seed, errors=3) >= 0.6


def test_one_models_interval_covers_its_true_value():
    rng, unbounded = np.random.default_rng(0), Metric("mean", lowest=-math.inf, highest=math.inf)
    tables = (mean_table(pd.DataFrame({"patient": list("abcdefgh"), "value": rng.normal(size=8)})) for _ in range(500))
    assert 0.92 <= np.mean([not over_patients(table, unbounded).sign for table in tables]) <= 0.98


@pytest.mark.slow
def test_the_luck_of_few_validation_patients_is_no_gain():
    arms = dict.fromkeys(["balanced", "natural"], (2.0, 0.5))
    gaps = [simulated(arms, validation=3, quirks=0.5, seed=seed).gap for seed in range(50)]
    assert sum(gap.remaining.sign != 0 for gap in gaps) <= 4
    assert sum(gap.verdict in ("gain", "both", "reversed") for gap in gaps) <= 4
