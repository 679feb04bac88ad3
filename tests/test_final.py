"""From a study that goes round folds, to its groups and its final model."""

import math
import shutil

import pandas as pd
import pytest
from making import TINY, options, wsilab
from plans import joined, make_runs_here
from test_folds import NAMES, cohort_with

from wsilab import WsilabError, load_model, load_study, train
from wsilab.scoring.decisions import Costs, Rule
from wsilab.studies.evaluation import evaluate


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    cohort = cohort_with(folder / "cohort", split=["test"] * 2 + ["train"] * 10)
    given = {"task": "classify", "preset": "quick", "size": 16, "weights": "random", "frozen": True, "batch_size": 4}
    make_runs_here(joined(cohort, folder / "study", **given, folds=2, seeds=2, vary={"total": [6, 60]}))
    return folder


def test_each_fold_is_scored_as_test_by_a_run_that_never_saw_it(home):
    results = load_study(home / "study")
    assert results.runs[["arm", "fold"]].to_numpy().tolist() == [[f"total={n}", fold] for n in (6, 60) for fold in "12"]
    tested = {run: set(results.scores(run, "test")["patient"]) for run in results.finished}
    for run, patients in tested.items():
        assert patients.isdisjoint(pd.read_parquet(home / "study" / run / "patches.parquet")["patient"])
        assert patients.isdisjoint(results.scores(run, "validation")["patient"])
    assert sorted(name for patients in tested.values() for name in patients) == sorted(NAMES[2:] * 2)


def test_the_final_model_trains_on_all_but_the_test_split_and_says_what_it_rests_on(home, tmp_path):
    results = load_study(home / "study")
    model = train(results, tmp_path / "final")
    origin, arm = model.card.origin, results.only([model.card.origin.arm])
    pooled = pd.concat(arm.scores(run) for run in arm.finished)

    def f1(threshold):
        called = pooled["score"] >= threshold
        return 2 * (called & pooled["truth"]).sum() / (called.sum() + pooled["truth"].sum())

    assert f1(model.card.rule.threshold) == max(map(f1, pooled["score"].unique()))
    assert (origin.tested_itself, origin.same_scores_chose_arm, 0.5 < origin.estimate <= 1) == (False, True, True)
    assert "not tested itself" in repr(load_model(tmp_path / "final/model.keras"))
    assert "accuracy" in evaluate(model, home / "cohort", tmp_path / "scored")
    table = pd.read_csv(home / "cohort/slides.csv").assign(split="test")
    for row in range(2, 12, 3):
        shutil.copytree(home / "cohort", tmp_path / "one", dirs_exist_ok=True)
        table.iloc[[row]].to_csv(tmp_path / "one/slides.csv", index=False)
        with pytest.raises(WsilabError, match="would flatter it"):
            evaluate(model, tmp_path / "one", tmp_path / "leaky")

    shutil.copytree(home, tmp_path / "priced")
    Costs(misses=[("cancer", 1000)]).save(tmp_path / "priced/study/costs.json")
    train(tmp_path / "priced/study", tmp_path / "final")
    careful = load_model(tmp_path / "final/model.keras").card
    assert careful.rule.threshold <= model.card.rule.threshold and "lowest cost" in careful.origin.threshold

    named = train(home / "study", tmp_path / "named", arm="total=6").card.origin
    assert (named.arm, named.same_scores_chose_arm) == ("total=6", False)
    changed = train(home / "study", tmp_path / "changed", total=9).card
    assert (changed.rule, math.isnan(changed.origin.estimate)) == (Rule(), True)
    with (tmp_path / "priced/cohort/cohort.yaml").open("a") as file:
        file.write("positive: normal\n")
    other = train(tmp_path / "priced/study", tmp_path / "other").card
    assert (other.positive, other.rule, math.isnan(other.origin.estimate)) == ("normal", Rule(), True)
    assert "Did you mean 'total=6'" in wsilab("train", home / "study", "--out", tmp_path / "x", "--arm", "total=7").err
    assert "from other work" in wsilab("train", home / "study", "--out", home / "study").err


def test_a_cohort_and_settings_alone_give_a_model_once(home, tmp_path):
    command = ["train", home / "cohort", "--out", tmp_path, *options(TINY)]
    done = wsilab(*command)
    assert (done.status, "It calls the most probable class" in done.out) == (0, True), done.err
    assert set(pd.read_parquet(tmp_path / "patches.parquet")["slide"]) <= set(NAMES[2:])
    assert "Epoch" not in wsilab(*command).out
    assert "`stain` is 0.2 there" in wsilab(*command, "-p", "stain", 0).err
    assert "final model" in wsilab("report", tmp_path).err


def test_a_column_that_was_added_later_breaks_the_result_down(home, tmp_path):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    assert "no column 'site'" in wsilab("report", tmp_path / "study", "--by", "site").err
    table = tmp_path / "cohort/slides.csv"
    pd.read_csv(table).assign(Site=["<b>north"] * 6 + ["south"] * 6).to_csv(table, index=False)
    done = wsilab("report", tmp_path / "study", "--by", "Site")
    assert done.status == 0, done.err
    groups = pd.read_csv(tmp_path / "study/by-group.csv").drop_duplicates("group")
    assert dict(zip(groups["group"], groups["patients"], strict=True)) == {"<b>north": 4, "south": 6}
    assert "<b>north" not in (tmp_path / "study/report.html").read_text(encoding="utf-8")
    assert sorted(set(pd.read_csv(tmp_path / "study/by-patient.csv")["patient"])) == NAMES[2:]
