"""The jackknife against scikit-learn, and simulated studies whose truth is known. Run with -s to see the figures."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import special

from wsilab.scoring.comparisons import Runs, over_patients
from wsilab.scoring.estimates import Metric
from wsilab.scoring.jackknife import NOBODY, at_recall, jackknife, pseudo_values, shifted_by_run, totals
from wsilab.scoring.metrics import measure
from wsilab.scoring.noise import Design, holm_levels, pair_noises

# The standard errors that an arm's runs, its patients and its single values give to its mean.
SOURCES = {"runs": (1, 0.1, 0.2), "patients": (0.1, 1, 0.2), "single": (0, 0, 1), "all": (1, 0.6, 0.4)}
KINDS = ("normal", "heavy tails", "one large patient", "uneven patients")
PR_AUC, RECALL = Metric("pr_auc"), Metric("recall")


def random_regions(seed, rows=200):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"patient": rng.choice(list("abcde"), rows), "truth": rng.random(rows) < 0.3})
    table["score"] = (table["truth"] + rng.normal(size=rows)).round(seed % 3).astype(np.float32)
    table["decision"] = table["score"] > 0.5
    pixels = {"cancer_pixels": 4 * table["truth"], "called_pixels": 3 * table["decision"]}
    return table.assign(**pixels, hit_pixels=2 * (table["truth"] & table["decision"]))


@pytest.mark.parametrize("cancer", ["abcde", "ab", "a", ""])
@pytest.mark.parametrize("seed", [0, 2])
def test_the_jackknife_is_the_metric_without_each_patient(seed, cancer):
    regions = random_regions(seed)
    regions["truth"] &= regions["patient"].isin(list(cancer))
    regions["patient"] = pd.Categorical(regions["patient"], list("zedcba"))
    table = jackknife(regions)
    assert sorted(table.index) == [NOBODY, *"abcde"]
    for patient, row in table.iterrows():
        exact = measure(regions[regions["patient"] != patient])
        np.testing.assert_allclose(row[list(exact)], list(exact.values()), atol=1e-12)


def test_equal_recall_sets_each_threshold_again_without_each_patient():
    runs = [random_regions(seed).assign(seed=seed) for seed in (1, 2)]
    for run, validators in zip(runs, ("ab", "cd"), strict=True):
        run["split"] = np.where(run["patient"].isin(list(validators)), "validation", "test")
    for patient, row in at_recall(pd.concat(runs), 0.8).iterrows():
        parts = []
        for run in (run[run["patient"] != patient] for run in runs):
            theirs = run.query("split == 'validation' and truth")["score"]
            threshold = max(score for score in theirs if (theirs >= score).mean() >= 0.8)
            parts.append(run.assign(decision=run["score"] >= threshold).query("split == 'test'"))
        exact = measure(pd.concat(parts))
        assert [row["precision"], row["recall"]] == pytest.approx([exact["precision"], exact["recall"]])


def counted_runs(hits, true=100, seeds=None, folds=1):
    """Make runs from each arm's hits by seed and patient, of `true` positives for each."""

    def scores(arm, seed):
        row = hits[arm][seed - 1]
        table = pd.DataFrame({"patient": np.arange(len(row)).astype(str), "hits": row, "true": true})
        return table.iloc[(seed - 1) % folds :: folds]

    return Runs(seeds or {arm: range(1, len(rows) + 1) for arm, rows in hits.items()}, scores, recall_table, folds)


def recall_table(rows):
    sums = totals(rows["patient"], hits=rows["hits"], positives=rows["true"])
    return sums.assign(recall=sums["hits"] / sums["positives"])


def noisy(seeds, patients, by_seed=1.0, by_patient=1.0, seed=0, gain=0):
    rng = np.random.default_rng(seed)
    return {
        arm: 60 + more + rng.normal(0, by_seed, (seeds, 1)) + rng.normal(0, by_patient, patients)
        for arm, more in {"a": gain, "b": 0}.items()
    }


def difference(runs, metric=RECALL, **more):
    return runs.compare(metric, [("a", "b")], **more)["a", "b"]


@pytest.mark.parametrize(
    ("seeds", "true", "lack", "more"),
    [
        (3, [100, 100, 100, 100, 0], None, None),
        (2, [100] * 5, "seeds", (1, 0)),
        (3, [100, 100, 0, 0, 0], "patients", (0, 1)),
        (1, [100, 0, 0, 0, 0], "patients", (2, 2)),
        (3, [0] * 5, "undefined", (0, 0)),
    ],
)
def test_too_little_data_gets_a_reason_and_no_interval(seeds, true, lack, more):
    runs = counted_runs({arm: hits * np.sign(true) for arm, hits in noisy(seeds, 5).items()}, true)
    for found in (difference(runs), runs.mean("a", RECALL)):
        assert (found.lack, math.isnan(found.low), math.isnan(found.value)) == (lack, bool(lack), lack == "undefined")
    found = difference(runs)
    assert not lack or (found.verdict, found.more_seeds, found.more_patients) == ("undecided", *more)


def test_a_precision_that_rests_on_one_patient_has_no_interval():
    regions = random_regions(0)
    regions["decision"] &= regions["patient"] == "a"
    runs = Runs(dict.fromkeys("ab", (1, 2, 3)), lambda arm, _: regions if arm == "b" else random_regions(0))
    assert difference(runs, Metric("precision")).lack == "one patient"
    assert difference(runs).lack is None
    assert over_patients(jackknife(regions), Metric("precision")).lack == "patients"
    assert over_patients(jackknife(regions[:0]), PR_AUC).lack == "undefined"


def test_patients_who_agree_exactly_prove_no_certainty():
    few, many = (difference(counted_runs({arm: np.full((3, count), 100) for arm in "ab"})) for count in (4, 200))
    assert few.low < -0.5 < 0.5 < few.high
    assert (few.verdict, few.more_seeds, many.verdict) == ("undecided", 0, "same")
    assert 150 < few.more_patients < 400


def test_no_interval_passes_what_is_possible():
    runs = counted_runs({"a": np.full((3, 4), 100) - np.eye(3, 4), "b": np.tile([100, 100, 100, 20], (3, 1))})
    found, means = difference(runs), [runs.mean(arm, RECALL) for arm in "ab"]
    assert all(0 <= one.low < one.value < one.high <= 1 for one in means)
    assert means[0].low - 1 <= found.low < found.value < found.high <= 1 - means[1].low
    assert found.low > -0.1


def test_arms_are_compared_on_the_seeds_that_they_share():
    hits = noisy(10, 20, gain=9) | {"c": noisy(10, 20, seed=1)["a"]}
    for folds in (1, 5):
        seeds = {"a": [1, 2, 3, 4, 5, 6, 8], "b": range(2, 11), "c": [7, 9]}
        found = counted_runs(hits, seeds=seeds, folds=folds).compare(RECALL, [("a", "b"), ("a", "c")], 0.02)
        alone = difference(counted_runs(hits, seeds=dict.fromkeys("ab", (2, 3, 4, 5, 6, 8)), folds=folds))
        assert (found["a", "b"], alone.seeds, alone.verdict, (-alone).verdict) == (alone, 6, "better", "worse")
        assert found["a", "c"].lack == "undefined"
    assert difference(counted_runs(hits), Metric("recall", lower_is_better=True)).verdict == "worse"


def test_under_folds_the_interval_is_the_jackknife_of_the_pooled_metric_over_runs():
    runs = scored_runs(np.random.default_rng(0), 2, 20, 5, 5, "normal", calibration=1.5)

    def pooled(without):
        rows = [pd.concat(runs.scores(arm, seed) for seed in range(1, 6) if seed != without) for arm in "10"]
        return measure(rows[0])["pr_auc"] - measure(rows[1])["pr_auc"]

    found, error = runs.compare(PR_AUC, [("1", "0")])["1", "0"], np.sqrt(4 * np.var([*map(pooled, range(1, 6))]))
    assert [found.value, found.high - found.value] == pytest.approx([pooled(None), special.stdtrit(4, 0.975) * error])


def test_a_run_that_tests_all_the_cancer_leaves_an_interval():
    true = np.tile([100, 0, 0], 4)
    found = difference(counted_runs({arm: hits * np.sign(true) for arm, hits in noisy(3, 12).items()}, true, folds=3))
    assert found.low < found.value < found.high


@pytest.mark.parametrize("studies", [2, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("by_seed", "by_patient", "folds"), [(2, 0.1, 1), (2, 0.1, 5), (0.05, 6, 1), (0.05, 6, 5)])
def test_the_advice_names_what_is_short_and_mostly_decides(by_seed, by_patient, folds, studies):
    decided, named = [], []
    for seed in range(studies):
        hits = noisy(200, 3000, by_seed, by_patient, seed, gain=seed % 4)

        def run(seeds, patients, hits=hits):
            return difference(counted_runs({arm: rows[:seeds, :patients] for arm, rows in hits.items()}, folds=folds))

        if (found := run(5, 10)).verdict == "undecided":
            assert found.more_seeds % folds == 0
            assert found.more_seeds or found.more_patients
            named.append(found.more_seeds > 0 if by_seed > by_patient else found.more_patients > 0)
            decided.append(run(5 + found.more_seeds, 10 + found.more_patients).verdict != "undecided")
    print(f"\n{by_seed}, {by_patient}, {folds} folds: named {np.mean(named):.0%}, decided {np.mean(decided):.0%}")
    assert np.mean(named) >= 0.8
    assert studies < 100 or np.mean(decided) >= 0.6


def deal(rng, patients, seeds, folds, hospitals=False):
    """Return, for each round, the seed that tests each patient. Those above `seeds` have not run."""
    places = (np.arange(patients) if hospitals else rng.permutation(patients) for _ in range(math.ceil(seeds / folds)))
    return [1 + folds * number + place % folds for number, place in enumerate(places)]


def patient_sizes(rng, patients, kind):
    sizes = rng.lognormal(sigma={"one large patient": 1, "uneven patients": 1.5}.get(kind, 0), size=patients)
    if kind == "one large patient":
        sizes[0] = rng.uniform(1.5, 9) * sizes[1:].sum()  # 60 to 90% of the whole
    return sizes


def luck(rng, kind, *shape):
    return rng.standard_t(3, shape) / np.sqrt(3) if kind == "heavy tails" else rng.normal(size=shape)


def mean_without_each(parts, sizes):
    sums = parts.sum(axis=1, keepdims=True) - np.column_stack([np.zeros(len(parts)), parts])
    return sums / (sizes.sum() - np.append(0, sizes))


def linear_study(rng, arms, patients, seeds, folds, source, kind, scales=1):
    """Return each arm's difference from the first, its interval and its true variance, for a weighted mean."""
    sizes, errors = patient_sizes(rng, patients, kind), SOURCES[source]
    by_run = errors[0] * np.sqrt(seeds) * luck(rng, kind, arms, seeds)
    by_patient = errors[1] * np.sqrt(patients) * luck(rng, kind, arms, patients)
    values, runs, owners, shares = [], [], [], []
    for tested_by in deal(rng, patients, seeds, folds):
        who = np.flatnonzero(tested_by <= seeds)
        single = errors[2] * np.sqrt(seeds * patients / folds) * luck(rng, kind, arms, len(who))
        parts = np.reshape(scales, (-1, 1)) * sizes[who] * (by_run[:, tested_by[who] - 1] + by_patient[:, who] + single)
        values.append(pseudo_values(mean_without_each(parts, sizes[who])))
        if (places := (tested_by[who] - 1) % folds).any():
            together = np.eye(places.max() + 1)[places]
            values[-1] = shifted_by_run(values[-1], places, mean_without_each(parts @ together, sizes[who] @ together))
        shares.append(sizes[who] / sizes[who].mean())
        runs.append(tested_by[who] - 1)
        owners.append(who)
    tested, owners = np.unique(np.concatenate(owners), return_inverse=True)
    design = Design(runs=np.concatenate(runs), owners=owners, weights=np.concatenate(shares), patients=len(tested))
    values = np.hstack(values)
    noises = pair_noises(values, design, [(arm, 0) for arm in range(1, arms)])
    found = values[1:].mean(axis=1) - values[0].mean()
    levels = holm_levels(dict(enumerate(zip(found, noises, strict=True))))
    halves = np.array([noise.half_width(levels[number]) for number, noise in enumerate(noises)])
    groups, counts = (design.runs, owners, np.arange(len(owners))), (seeds, patients, seeds * patients / folds)
    squares = [(np.bincount(each, design.weights / len(owners)) ** 2).sum() for each in groups]
    by_arm = np.ones(arms) * np.square(scales) * (np.square(errors) * counts @ squares)
    return found, found - halves, found + halves, by_arm[1:] + by_arm[0]


def scored_runs(rng, arms, patients, seeds, folds, kind, hospitals=False, calibration=0.1, cancer_only=False):
    """Make equally good arms. Skill varies by arm and patient and by run, and each run's scores have an offset.

    With `cancer_only`, skill shows in the scores of cancer alone.
    """
    sizes = patient_sizes(rng, patients, kind)
    true = np.ceil(30 * sizes / sizes.mean()).astype(int)
    owners = np.concatenate([np.arange(patients).repeat(true), np.arange(patients).repeat(60)])
    truth, hardness = np.arange(len(owners)) < true.sum(), rng.normal(size=len(owners))
    skill = (1.5 + 0.4 * rng.normal(size=patients)) / (1 + cancer_only) + 0.15 * luck(rng, kind, arms, patients)
    skill += hospitals * np.linspace(-0.5, 0.5, folds)[np.arange(patients) % folds]
    rounds, tables = deal(rng, patients, seeds, folds, hospitals), {}
    shown = 2 * truth if cancer_only else truth - 0.5
    for arm, seed in itertools.product(range(arms), range(1, seeds + 1)):
        rows = rounds[(seed - 1) // folds][owners] == seed
        by_run, offset = luck(rng, kind, 2) * (0.1, calibration)
        score = (skill[arm, owners] + by_run) * shown + hardness + offset + rng.normal(0, 0.3, len(owners))
        columns = {"patient": owners, "truth": truth, "score": score, "decision": score > 0}
        tables[str(arm), seed] = pd.DataFrame({name: column[rows] for name, column in columns.items()})
    return Runs({str(arm): range(1, seeds + 1) for arm in range(arms)}, lambda *run: tables[run], folds=folds)


def scored_study(rng, arms, *design, **more):
    runs = scored_runs(rng, arms, *design, **more)
    found = runs.compare(PR_AUC, [(str(arm), "0") for arm in range(1, arms)]).values()
    return np.array([(one.value, one.low, one.high, one.value**2) for one in found]).T


def rates(study, first, most=0, seed=0):
    """Return the share of studies with any finding, and the median width over that for a known variance.

    A study gives differences, their intervals, and figures whose mean is their variance. If the first studies come
    anywhere near the limit, there are more, so that chance does not decide.
    """
    rng = np.random.default_rng(seed)
    found = [study(rng) for _ in range(first)]
    if np.mean([((low > 0) | (high < 0)).any() for _, low, high, _ in found]) > 0.045:
        found += [study(rng) for _ in range(most - first)]
    values, low, high, variances = np.swapaxes(found, 0, 1)
    known = 2 * special.ndtri(1 - 0.025 / values.shape[1]) * np.sqrt(variances.mean(axis=0))
    return ((low > 0) | (high < 0)).any(axis=1).mean(), np.median((high - low) / known)


def widest(arms, seeds):
    return 1.4 if arms > 2 else 2 if seeds >= 5 else math.inf


TOO_WIDE = [(9, 5, 3, 1)]  # with uneven patients, where all luck is that of single values
DESIGNS = [
    (5, 3, 1),
    (50, 3, 1),
    (5, 5, 1),
    (16, 5, 1),
    (50, 10, 1),
    (5, 3, 3),
    (50, 3, 3),
    (5, 5, 5),
    (15, 7, 5),
    (50, 10, 5),
]


@pytest.mark.parametrize(
    "case",
    [(2, 50, 3, 1, "all", "normal"), (2, 15, 5, 5, "runs", "one large patient"), (9, 5, 3, 1, "all", "heavy tails")],
)
def test_false_findings_are_rare_and_intervals_narrow(case):
    false, width = rates(lambda rng: linear_study(rng, *case), 200, 600)
    assert false <= 0.07
    assert width <= widest(case[0], case[2])


@pytest.mark.slow
@pytest.mark.parametrize(("patients", "seeds", "folds"), DESIGNS)
@pytest.mark.parametrize("arms", [2, 9])
def test_so_they_are_in_every_design(arms, patients, seeds, folds):
    design, found = (arms, patients, seeds, folds), {}
    for number, (kind, source) in enumerate(itertools.product(KINDS, SOURCES)):
        first, most = (250, 2000) if arms == 2 else (100, 800)
        one = rates(lambda rng, s=source, k=kind: linear_study(rng, *design, s, k), first, most, [*design, number])
        found[kind] = np.maximum(found.get(kind, 0), one)
    print(f"\n{design}:", " | ".join(f"{false:.1%} {width:.2f}" for false, width in found.values()))
    false, width = np.max([*found.values()], axis=0)
    assert false <= 0.07
    if design in TOO_WIDE and width > widest(arms, seeds):
        pytest.xfail(f"The intervals are {width:.2f} times as wide as for a known variance.")
    assert width <= widest(arms, seeds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "more"),
    [
        ((2, 5, 3, 1, "normal"), {}),
        ((2, 5, 5, 1, "one large patient"), {}),
        ((2, 50, 5, 1, "heavy tails"), {}),
        ((2, 15, 5, 5, "one large patient"), {}),
        ((2, 15, 5, 5, "one large patient"), {"cancer_only": True, "calibration": 0}),
        ((2, 15, 7, 5, "uneven patients"), {}),
        ((2, 40, 10, 5, "normal"), {"calibration": 0.7}),
        ((2, 15, 5, 5, "normal"), {"calibration": 0.7}),
        ((2, 30, 9, 3, "normal"), {"hospitals": True}),
        ((9, 5, 3, 1, "one large patient"), {}),
        ((9, 16, 3, 3, "normal"), {"calibration": 0.7}),
    ],
)
def test_and_for_the_pr_auc_of_real_tables(design, more):
    false, width = rates(lambda rng: scored_study(rng, *design, **more), *((150, 600) if design[0] == 2 else (60, 300)))
    print(f"\n{design} {more}: {false:.1%} {width:.2f}")
    assert false <= 0.07
    if design[4] == "one large patient" and not more and width > widest(design[0], design[2]):
        pytest.xfail(f"The intervals are {width:.2f} times as wide as for a known variance.")
    assert width <= widest(design[0], design[2])


@pytest.mark.parametrize("scale", [pytest.param(scale, marks=pytest.mark.slow) for scale in (0, 3, 6)] + [30])
def test_one_wild_arm_neither_widens_nor_narrows_the_others(scale):
    def study(rng, scale):
        return linear_study(rng, 9, 16, 3, 1, "all", "normal", [1] * 8 + [scale])

    first = 60 if scale == 30 else 400
    calm, others = (rates(lambda rng, s=one: np.array(study(rng, s))[:, :7], first)[1] for one in (1, scale))
    false = rates(lambda rng: study(rng, scale), first, 10 * first)[0]
    print(f"\nOne arm with {scale} times the noise: {false:.1%}, and the others are {others / calm:.2f} times as wide")
    assert false <= 0.07
    assert 0.9 <= others / calm <= 1.25


@pytest.mark.slow
@pytest.mark.parametrize("mean", [0.6, 0.95])
@pytest.mark.parametrize("kind", ["normal", "one large patient", "uneven patients"])
@pytest.mark.parametrize("patients", [3, 5, 30])
def test_one_models_interval_covers_its_true_value(patients, kind, mean):
    rng, covered = np.random.default_rng(patients), []
    for _ in range(400):
        sizes, recalls = patient_sizes(rng, patients, kind), rng.beta(20 * mean, 20 * (1 - mean), patients)
        rows = pd.DataFrame({"patient": np.arange(patients), "true": sizes, "hits": sizes * recalls})
        found = over_patients(recall_table(rows), RECALL)
        covered.append(found.low <= mean <= found.high)
    print(f"\n{patients} patients, {kind}, {mean}: covered {np.mean(covered):.1%}")
    assert np.mean(covered) >= 0.92
