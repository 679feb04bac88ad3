import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from wsilab import WsilabError, split_patients
from wsilab.cohorts.splits import worst_gap

FRACTIONS = {"train": 0.6, "validation": 0.2, "test": 0.2}


def random_cohort(seed, patients=None):
    """Three to five classes in amounts that vary by patient. The last is rare, and few patients have it."""
    rng = np.random.default_rng(seed)
    shape = patients or rng.integers(20, 60), rng.integers(3, 6)
    counts = rng.lognormal(3.5, 1, shape) * (rng.random(shape) < 0.8)
    counts[:, -1] = rng.lognormal(1.5, 0.8, shape[0]) * (rng.permutation(shape[0]) < max(5, shape[0] // 4))
    return pd.DataFrame(np.ceil(counts).astype(int)).rename(index="p{}".format)


def by_scikit_learn(counts):
    patients, classes = (places.ravel().repeat(counts.to_numpy().ravel()) for places in np.indices(counts.shape))
    sets = pd.Series("train", counts.index)
    for name, (_, fold) in zip(
        ["validation", "test"], StratifiedGroupKFold(5).split(classes, classes, patients), strict=False
    ):
        sets.iloc[np.unique(patients[fold])] = name
    return sets


@pytest.mark.filterwarnings("ignore:Only")
def test_the_search_beats_the_greedy_method_and_scikit_learn():
    gaps = []
    for counts in map(random_cohort, range(100)):
        splits = [
            split_patients(counts, FRACTIONS),
            split_patients(counts, FRACTIONS, "greedy"),
            by_scikit_learn(counts),
        ]
        gaps.append([worst_gap(counts, sets, FRACTIONS) for sets in splits])
    search, greedy, folds = np.transpose(gaps)
    print(f"Mean worst gap: search {search.mean():.4f}, greedy {greedy.mean():.4f}, scikit-learn {folds.mean():.4f}")
    assert (search <= greedy + 1e-12).all()
    assert search.mean() <= min(greedy.mean(), folds.mean()) / 2


def test_greedy_places_the_rarest_class_first_and_serves_training_first():
    counts = pd.DataFrame({"common": [0, 0, 0, 0, 0, 60, 20, 20], "rare": [1, 1, 1, 1, 1, 0, 0, 0]})
    expected = ["train"] * 3 + ["validation", "test"] + ["train", "validation", "test"]
    assert split_patients(counts, FRACTIONS, "greedy").tolist() == expected


def test_a_thousand_patients_are_split_the_same_way_each_time():
    counts = random_cohort(0, patients=1000)
    sets = split_patients(counts, (0.6, 0.2, 0.2))
    assert sets.equals(split_patients(counts, FRACTIONS))
    assert worst_gap(counts, sets, FRACTIONS) < 0.002


def test_a_class_with_too_few_patients_is_named_and_trained_on():
    counts = pd.DataFrame({"common": [10] * 10, "rare": [5] + [0] * 9})
    with pytest.warns(UserWarning, match="Only 1 patient.* 'rare'"):
        assert split_patients(counts, FRACTIONS)[0] == "train"


def test_no_set_is_left_empty():
    with warnings.catch_warnings(action="ignore"):
        assert set(split_patients(pd.DataFrame({"a": [900, 0, 1]}), FRACTIONS)) == set(FRACTIONS)
    with pytest.raises(WsilabError, match="cannot be split"):
        split_patients(pd.DataFrame({"a": [1, 1]}), FRACTIONS)
