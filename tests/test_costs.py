import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from making import TINY, options, small_cohort, wsilab

from wsilab import load_model
from wsilab.scoring.decisions import Costs, Rule, Smoothing, cheapest_threshold


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 0.1, 0.5, 0.9, 1])), min_size=1), st.integers(0, 9))
def test_no_threshold_is_cheaper(rows, miss):
    regions = pd.DataFrame(rows, columns=["truth", "score"])

    def cost(threshold):
        return sum((miss if truth else 2) for truth, score in rows if truth != (score >= threshold))

    assert cost(cheapest_threshold(regions, miss, 2)) == min(map(cost, [0, 0.05, 0.3, 0.7, 0.95, 2]))


def test_the_rule_has_the_least_expected_cost_also_when_smoothing():
    rng = np.random.default_rng(0)
    matrix = Costs(mistakes=[(a, b, rng.uniform(0, 9)) for a, b in product("abcd", repeat=2) if a != b]).matrix("abcd")
    rule, probabilities = Rule(costs=matrix.tolist()), rng.dirichlet(np.ones(4), (9, 9)).astype(np.float32)
    expected = [[min(range(4), key=lambda call: cell @ matrix[:, call]) for cell in row] for row in probabilities]
    assert rule.decide(probabilities).tolist() == expected
    assert Smoothing(kind="average", threshold=1).apply(probabilities, rule).tolist() == expected


@pytest.mark.slow
def test_a_studys_cheapest_model_is_saved_with_its_rule_and_predict_follows_it(tmp_path):
    cohort, out, saved = small_cohort(tmp_path / "cohort"), tmp_path / "out", tmp_path / "careful.keras"
    assert wsilab("study", cohort, "--out", out, "--seeds", 1, *options({**TINY, "epochs": 1})).status == 0
    before = {path: path.read_bytes() for path in out.glob("runs/*/model.keras")}
    done = wsilab("costs", out, "--miss", "cancer", 20, "--save", saved)
    assert done.status == 0, done.err
    assert before == {path: path.read_bytes() for path in before}
    table = pd.read_csv(out / "figures/costs.csv", index_col="arm")
    best, threshold = table["validation"].idxmin(), load_model(saved).card.rule.threshold
    assert threshold == pytest.approx(table.loc[best, "threshold"])

    scores = pd.read_parquet(out / f"runs/{best}-seed-1/scores.parquet").assign(ruled=lambda t: t["score"] >= threshold)
    paid = (scores["ruled"] != scores["truth"]) * np.where(scores["truth"], 20_000, 1000)
    assert table.loc[best, "validation"] == pytest.approx(paid[scores["split"] == "validation"].mean())
    assert wsilab("predict", saved, tmp_path / "cohort/s6.tif", "--out", tmp_path / "maps").status == 0
    regions, scores = pd.read_csv(tmp_path / "maps/s6.regions.csv"), scores[scores["slide"] == "s6"]
    assert regions["decision"].tolist() == scores["ruled"].tolist() != scores["decision"].tolist()
    assert (tifffile.imread(tmp_path / "maps/s6.classes.tif") == 1).sum() == regions["called_pixels"].sum()

    for wrong, words in {
        ("--save", saved): "give a new file's name",
        ("--miss", "normal", 2): "scored on cancer alone",
        ("--miss", "cancer", -1): "0 or more",
        ("--miss", "cancer", "nan"): "0 or more",
    }.items():
        assert words in wsilab("costs", out, *wrong).err
    assert json.loads((out / "costs.json").read_text())["misses"] == [["cancer", 20]]
