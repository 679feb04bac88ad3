"""Arms that differ in any setting, for either task and any classes."""

import numpy as np
import pytest
from making import TINY, blobs, options, small_cohort, write_cohort, wsilab
from plans import joined, make_runs_here, planned
from safetensors.numpy import save_file

from wsilab import WsilabError, load_model, load_study
from wsilab.studies.notebooks import plan_notebook
from wsilab.studies.starts import Pins

CLASSIFY = {"preset": "quick", "task": "classify", "size": 32, "weights": "random", "frozen": True, "batch_size": 4}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return small_cohort(tmp_path_factory.mktemp("cohort"))


def arms_of(plan):
    return {arm.name: arm.changes for arm in plan.arms}


def test_a_settings_file_and_the_command_line_give_the_same_arms(cohort, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "arms:\n  Plain:\n  weighted: {Class-Weights: inverse, loss: focal}\nvary:\n  turns: [yes, no]\n"
    )
    shown = wsilab(
        "study", cohort, "--out", tmp_path / "out", "-f", tmp_path / "a.yaml", *options(TINY), "--dry-run"
    ).out
    assert all(f"{name},turns={turns} " in shown for name in ("Plain", "weighted") for turns in ("true", "false"))
    shown = wsilab(
        "study", cohort, "--out", tmp_path / "out", "--vary", "stain", "0, 0.20", *options(TINY), "--dry-run"
    ).out
    assert ("stain=0 " in shown, "stain=0.2 " in shown, "natural" in shown) == (True, True, False)


def test_what_is_not_given_is_what_was_stored(cohort, tmp_path):
    first = joined(cohort, tmp_path, **TINY, vary={"total": [12, 36]}, distribution="natural")
    again = joined(cohort, tmp_path)
    assert (again.study, arms_of(again)) == (first.study, arms_of(first))
    assert [len(again.lessons(arm, 1)[0].patches) for arm in again.arms] == [12, 36]
    with pytest.raises(WsilabError, match="The arm 'total=12' is"):
        joined(cohort, tmp_path, vary={"total": [12]}, distribution="balanced")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"vary": {"stian": [0, 1]}}, "Did you mean 'stain'"),
        ({"vary": {"stain": [0, 2]}}, "The arm 'stain=2'"),
        ({"vary": {"stain": []}}, "no values"),
        ({"vary": {"metric": ["f1", "dice"]}}, "cannot differ in `metric`"),
        ({"vary": {"stain": [0, 1]}, "arms": {"a": {"stain": 0.5}}}, "both varied and given"),
        ({"vary": {"stain": np.linspace(0, 1, 15), "learning_rate": np.linspace(1, 2, 15)}}, "over 200 arms"),
        ({"vary": ["stain"]}, "names with their values"),
        ({"arms": {"a": {}, "A": {"stain": 0}}}, "share a folder"),
        ({"task": "detect"}, "no task 'detect'"),
        ({"task": "classify", "max_per_class": 5}, "no setting of a study"),
        ({"task": "classify", "frozen": True, "loss": "focal"}, "leave out `loss`"),
        ({"task": "classify", "frozen": True, "vary": {"stain": [0, 1]}}, "would make no difference"),
        ({"by": "site"}, "no column 'site'"),
    ],
)
def test_arms_that_make_no_sense_are_refused_before_anything_is_written(cohort, tmp_path, given, message):
    with pytest.raises(WsilabError, match=message):
        joined(cohort, tmp_path / "out", **{"preset": "quick", "size": 32, **given})
    assert not (tmp_path / "out").exists()


def test_an_arms_name_cannot_lead_out_of_the_study(cohort, tmp_path):
    plan = planned(cohort, tmp_path, **TINY, arms={"../../up": {}})
    assert plan.study.run_folder(tmp_path, "../../up", 1).resolve().parent == tmp_path / "runs"


@pytest.mark.parametrize(
    "given",
    [
        {
            **TINY,
            "total": 12,
            "epochs": 1,
            "arms": {"fine": {"loss": "dice"}, "coarse": {"downsample": 2, "class_weights": "inverse"}},
        },
        {**CLASSIFY, "total": 12, "arms": {"fine": {}, "coarse": {"size": 48, "class_weights": "inverse"}}},
    ],
    ids=["segment", "classify"],
)
def test_arms_of_other_scales_are_scored_in_the_same_squares(cohort, tmp_path, given):
    make_runs_here(joined(cohort, tmp_path, **given, seeds=1))
    results = load_study(tmp_path)
    fine, coarse = (results.scores(run, "test") for run in results.finished)
    assert list(results.runs["arm"]) == ["fine", "coarse"]
    assert fine[["slide", "x", "y", "truth"]].equals(coarse[["slide", "x", "y", "truth"]])
    assert not fine["score"].equals(coarse["score"])
    assert np.diff(np.unique(fine["x"])).min() == 32


def test_a_classifiers_study_draws_its_distributions_and_weighs_nothing(cohort, tmp_path):
    plan = planned(cohort, tmp_path, **CLASSIFY, distribution=["balanced", "3:1:1"], total=30)
    drawn = [plan.lessons(arm, 1)[0].patches["class"].value_counts().to_dict() for arm in plan.arms]
    assert drawn == [{"other": 10, "cancer": 10, "normal": 10}, {"other": 18, "cancer": 6, "normal": 6}]
    assert (plan.study.settings.class_weights, plan.study.settings.networks) == ("none", 1)
    own = planned(cohort, tmp_path, "classifier", size=32).study.settings
    assert (own.class_weights, own.networks) == ("inverse", 1)


def test_a_file_of_weights_is_known_by_its_content(cohort, tmp_path):
    save_file({"a": np.zeros(1)}, first := tmp_path / "first.safetensors")
    joined(cohort, tmp_path / "out", **{**CLASSIFY, "weights": first})
    moved = first.rename(tmp_path / "moved.safetensors")
    study = joined(cohort, tmp_path / "out", weights=moved).study
    assert moved.samefile(Pins.of(study, tmp_path / "out").located(study.settings)["weights"])
    assert str(tmp_path) not in (tmp_path / "out/study.json").read_text()
    save_file({"a": np.ones(1)}, moved)
    with pytest.raises(WsilabError, match="has moved or changed"):
        Pins.of(study, tmp_path / "out").located(study.settings)["weights"]
    with pytest.raises(WsilabError, match="`weights` is"):
        joined(cohort, tmp_path / "out", weights=moved)


def test_two_classes_under_any_names_are_studied_with_the_default_distributions(tmp_path):
    masks = {f"s{number}": blobs(160, 128, number, (0, 0, 2), 32) for number in range(6)}
    yaml = "slides: slides.csv\nclasses:\n  Gleason 4: [2]\n  benign: [0]\n"
    with pytest.raises(WsilabError, match="Name it as `positive`"):
        planned(write_cohort(tmp_path, masks, yaml=yaml), tmp_path / "out", **TINY)
    cohort = write_cohort(tmp_path, masks, yaml=yaml + "positive: gleason 4\n")
    make_runs_here(joined(cohort, tmp_path / "out", **{**TINY, "epochs": 8}, seeds=1, distribution="balanced"))
    [run] = load_study(tmp_path / "out").runs.to_dict("records")
    assert run["dice"] == pytest.approx(run["dice_Gleason 4"]) and run["dice"] > 0.5
    assert run["iou_benign"] == pytest.approx(run["dice_benign"] / (2 - run["dice_benign"]))
    assert load_model(tmp_path / "out" / run["folder"] / "model.keras").card.positive == "Gleason 4"
    assert [arm.name for arm in planned(cohort, tmp_path / "out").arms] == ["balanced", "natural"]
    with pytest.raises(WsilabError, match="positive class is Gleason 4 there"):
        planned(write_cohort(tmp_path, masks, yaml=yaml + "positive: benign\n"), tmp_path / "out")


def test_a_folders_positive_class_is_a_setting(cohort, tmp_path):
    assert wsilab("extract", cohort, "--out", tmp_path / "patches", "--size", 32).status == 0
    joined(tmp_path / "patches", tmp_path / "out", preset="quick", positive="Normal", batch_size=4, weights="random")
    assert planned(tmp_path / "patches", tmp_path / "out").study.classes.positive == "normal"
    with pytest.raises(WsilabError, match="they are for a folder of patches"):
        planned(cohort, tmp_path / "other", **CLASSIFY, positive="normal")


def test_an_arm_whose_folders_are_deleted_is_dropped(cohort, tmp_path):
    joined(cohort, tmp_path, **TINY)
    joined(cohort, tmp_path, vary={"stain": [0.5]})
    for name in ("balanced-seed-1", "stain=0.5-seed-1"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    assert list(arms_of(planned(cohort, tmp_path))) == ["balanced", "stain=0.5"]
    (tmp_path / "runs/stain=0.5-seed-1").rmdir()
    assert list(arms_of(planned(cohort, tmp_path))) == ["balanced", "natural"]


def test_a_notebook_joins_with_the_stored_preset_and_one_arm(cohort, tmp_path):
    joined(cohort, tmp_path, **{**TINY, "preset": "standard"}, vary={"stain": [0, 0.5]})
    parameters = {"cohort": cohort, "out": tmp_path, "seed": 2, "arm": "stain=0.5"}
    assert arms_of(plan_notebook(parameters)) == {"stain=0.5": {"stain": 0.5}}
    with pytest.raises(WsilabError, match="trains on balanced"):
        plan_notebook({**parameters, "distribution": "natural"})


def test_more_seeds_go_to_the_studys_own_distributions(cohort, tmp_path):
    joined(cohort, tmp_path, **TINY, distribution=["2:1:1", "natural"])
    assert list(arms_of(planned(cohort, tmp_path, seeds=6))) == ["2:1:1", "natural"]
