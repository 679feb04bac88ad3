"""Where a study's networks start from: ImageNet, a saved model, or a function of the user's."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from making import TINY, blobs, options, small_cohort, write_cohort
from making import wsilab as command
from plans import joined, make_runs_here, planned
from test_models import by_colour

import wsilab
from wsilab import Cohort, Model, WsilabError, load_model
from wsilab.cohorts.cohort import Scale
from wsilab.cohorts.identity import Fingerprints
from wsilab.inference.card import Card
from wsilab.patches.batches import slides_handed_out
from wsilab.patches.sources import fingerprints_of
from wsilab.studies.run import Run
from wsilab.tasks.settings import ClassifySettings, SegmentSettings

SMALL = {name: value for name, value in TINY.items() if name != "width"} | {"distribution": "natural", "seeds": 1}
OWN = """
import pathlib
import keras

pathlib.Path(__file__).with_name("imported").touch()


def build(classes):
    layers = keras.layers
    parts = [layers.Rescaling(1 / 64, -2), layers.Conv2D(4, 3, 2, "same"), layers.Dropout(0.1), layers.UpSampling2D()]
    return keras.Sequential([keras.Input((None, None, 3)), *parts, layers.Conv2D(classes, 1)])


def with_lambda(classes):
    return keras.Sequential([keras.Input((None, None, 3)), keras.layers.Lambda(lambda x: x), keras.layers.Conv2D(3, 1)])
"""


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return Cohort.load(small_cohort(tmp_path_factory.mktemp("cohort")))


def model_that_saw(path, cohort, trained=(), validated=(), **card):
    seen = {
        name: fingerprints_of(map(cohort.__getitem__, slides))
        for name, slides in {"trained_on": trained, "validated_on": validated}.items()
    }
    card = {"classes": cohort.classes, "scale": Scale(mpp=2, downsample=1), "size": 32, **seen, **card}
    Model(by_colour().network, Card(**card)).save(path)
    return path


@pytest.mark.parametrize(
    ("given", "network", "weights"),
    [
        ({}, "resnet18", "imagenet"),
        ({"preset": "quick"}, "resnet18", "imagenet"),
        ({"width": 8}, "compact", ""),
        ({"network": "compact"}, "compact", ""),
        ({"preset": "paper", "width": 8}, "paper", ""),
        ({"preset": "paper", "weights": "random"}, "resnet18", "random"),
        ({"start_from": "old.keras", "width": 8}, "", ""),
    ],
)
def test_a_choice_of_network_brings_what_goes_with_it(given, network, weights):
    settings = SegmentSettings.resolve(given)
    assert (settings.network, settings.weights) == (network, weights)


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        (SegmentSettings, {"network": "compact", "weights": "imagenet"}, "contradict"),
        (SegmentSettings, {"network": "mine:build", "start_from": "old.keras"}, "contradict"),
        (SegmentSettings, {"weights": "random", "start_from": "old.keras"}, "contradict"),
        (SegmentSettings, {"network": "resnet81"}, "Did you mean 'resnet18'"),
        (ClassifySettings, {"encoder": "a/b", "network": "resnet18"}, "contradict"),
        (ClassifySettings, {"encoder": "a/b", "weights": "imagenet"}, "contradict"),
        (ClassifySettings, {"encoder": "a/b", "frozen": False}, "always `frozen`"),
        (ClassifySettings, {"start_from": "old.keras", "frozen": True}, "can be `frozen`"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(kind, given, cause):
    with pytest.raises(WsilabError, match=cause):
        kind.resolve(given)


def test_arms_bring_what_goes_with_their_networks(cohort, tmp_path):
    def starts(**given):
        plan = planned(cohort, tmp_path, **SMALL, **given)
        return [(own.network, own.weights) for own in map(plan.study.settings_of, plan.arms)]

    assert starts(vary={"network": "compact,resnet18"}) == [("compact", ""), ("resnet18", "imagenet")]
    assert starts(vary={"width": "4,16"}) == [("compact", "")] * 2
    assert starts(vary={"weights": "imagenet,random"}) == [("resnet18", "imagenet"), ("resnet18", "random")]
    assert starts(weights="random", vary={"network": "compact,resnet18"}) == [("compact", ""), ("resnet18", "random")]
    old = model_that_saw(tmp_path.parent / "old.keras", cohort)
    assert starts(network="compact", vary={"start_from": ["none", old]}) == [("compact", ""), ("", "")]
    assert starts(start_from=old, arms={"tuned": {}, "new": {"start_from": "none"}})[1] == ("resnet18", "imagenet")
    with pytest.raises(WsilabError, match="contradict"):
        starts(start_from=old, vary={"network": "compact,resnet18"})
    with pytest.raises(WsilabError, match="`width` would make no difference"):
        starts(network="resnet18", vary={"width": "4,16"})


def test_each_network_has_its_own_learning_rate_unless_one_is_given(cohort, tmp_path):
    def rates(**given):
        plan = planned(cohort, tmp_path, size=32, preset="quick", vary={"network": "compact,resnet18"}, **given)
        return [plan.study.settings_of(arm).learning_rate for arm in plan.arms]

    assert (rates(), rates(learning_rate=0.001)) == ([0.003, 0.001], [0.001, 0.001])


def test_offline_the_refusal_gives_both_ways_out_and_the_demo_needs_no_download(cohort, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(WsilabError, match=r"-p weights FILE.*-p network compact"):
        joined(cohort, tmp_path / "out", **SMALL)
    assert joined(cohort, tmp_path / "out", **SMALL, network="compact").study.settings.network == "compact"
    assert joined(replace(cohort, generated=True), tmp_path / "demo", **SMALL).study.settings.network == "compact"


def test_patients_that_a_model_has_seen_only_ever_train(cohort, tmp_path):
    old = model_that_saw(tmp_path / "old.keras", cohort, ["s0", "s5"], ["s1"])
    seen = {"s0", "s1", "s5"}  # the cohort marks the last as a test slide
    fixed = planned(cohort, tmp_path / "out", **SMALL, vary={"start_from": ["none", old]}).study
    assert seen <= set(fixed.split(1).slides("train"))
    assert (fixed.split(1).slides("test"), len(fixed.split(1).slides("validation"))) == (["s6", "=free"], 1)
    folded = planned(cohort, tmp_path / "out", **SMALL | {"seeds": 6}, start_from=old, folds=3).study
    assert all(seen <= set(folded.split(seed).slides("train")) for seed in range(1, 7))
    assert sorted(name for seed in (1, 2, 3) for name in folded.split(seed).slides("test")) == ["s2", "s3", "s4"]


def test_a_model_that_has_seen_too_much_is_not_tested(cohort, tmp_path):
    final = model_that_saw(tmp_path / "final.keras", cohort, list(cohort.slides)[:5])
    study = planned(cohort, tmp_path / "out", **SMALL, start_from=final).study
    assert not study.split(1).slides("validation")
    assert "keeps its last epoch" in " ".join(study.notes)
    everyone = model_that_saw(tmp_path / "everyone.keras", cohort, cohort.slides)
    with pytest.raises(WsilabError, match="has seen every patient"):
        planned(cohort, tmp_path / "out", **SMALL, start_from=everyone)
    joined(cohort, tmp_path / "out", **SMALL, width=4)
    with pytest.raises(WsilabError, match=r"has seen .*s5.* holds out"):
        planned(cohort, tmp_path / "out", arms={"tuned": {"start_from": everyone}})


def test_a_fine_tuned_model_carries_on_and_inherits_what_was_seen(cohort, tmp_path):
    new = write_cohort(tmp_path / "new", {f"n{number}": blobs(160, 160, 20 + number) for number in range(2)}, mpp=1)
    backwards = ("normal", "Cancer", "other")
    old = model_that_saw(tmp_path / "old.keras", cohort, ["s5"], ["s6"], classes=backwards)
    given = {"preset": "quick", "epochs": 1, "batch_size": 4, "distribution": "natural", "learning_rate": 1e-6}
    plan = joined(new, tmp_path / "out", "model", start_from=old, **given)
    assert (plan.study.settings.size, plan.study.scale.mpp) == (32, 2)
    rows, source = plan.lessons(plan.arms[0], 1)[0].patches, plan.source(plan.arms[0])
    labels = [source.examples(rows, classes).read(0)[1] for classes in (cohort.classes, backwards)]
    assert np.array_equal(labels[0], 2 - labels[1])

    tuned, before = wsilab.train(new, tmp_path / "out", start_from=old, **given), load_model(old)
    assert tuned.card.classes == ("normal", "cancer", "other")
    assert 0 < np.abs(tuned.network.get_weights()[0] - before.network.get_weights()[0]).max() < 1e-4
    assert set(tuned.card.trained_on) == {*before.card.trained_on, *fingerprints_of(new)}
    assert tuned.card.validated_on == before.card.validated_on != ()
    with pytest.raises(WsilabError, match="learnt from s5"):
        wsilab.evaluate(tmp_path / "out", cohort, tmp_path / "scored")


def test_a_network_that_is_trained_further_by_hand_is_not_scored_on_that_data(cohort, tmp_path):
    other = Cohort.load(write_cohort(tmp_path / "other", {f"n{n}": blobs(160, 160, 30 + n) for n in range(3)}, mpp=2))
    slides_handed_out.clear()
    model = load_model(model_that_saw(tmp_path / "old.keras", cohort, ["s0"]))
    patches = wsilab.dataset(other, distribution="natural", size=32, batch_size=4)
    assert model.current_card == model.card
    model.network.set_weights([weights * 1.01 for weights in model.network.get_weights()])
    model.save(tmp_path / "further.keras")
    for changed in (model, tmp_path / "further.keras"):
        with pytest.raises(WsilabError, match=f"learnt from {patches.slides[0].name}"):
            wsilab.evaluate(changed, other, tmp_path / "scored")
    assert load_model(tmp_path / "further.keras").card.trained_elsewhere
    declared = model.having_learnt_from(cohort)
    assert Fingerprints.of(cohort["s6"]).file in declared.card.trained_on
    assert not declared.current_card.trained_elsewhere


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "my_networks.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "imported"
    sys.modules.pop("my_networks", None)


def test_an_own_network_is_checked_first_and_never_imported_for_a_stored_file(cohort, own_module, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(WsilabError, match="Lambda"):
        joined(cohort, out, **SMALL, network="my_networks:with_lambda")
    assert not out.exists()
    joined(cohort, out, **SMALL, network="my_networks:build")
    own_module.unlink()
    sys.modules.pop("my_networks", None)
    make_runs_here(joined(cohort, out, distribution="natural", seeds=1))
    card = load_model(out / "runs/natural-seed-1/model.keras").card
    assert (card.multiple, card.reach) == (2, 1)
    for words in (["study", cohort.path, "--out", out, "--seeds", 2], ["train", out, "--out", tmp_path / "final"]):
        assert "give `network` again" in command(*words).err
    assert not own_module.exists()

    (tmp_path / "my_networks.py").write_text(OWN.replace("Conv2D(4,", "Conv2D(16,"))
    with pytest.raises(WsilabError, match="now has other layers"):
        joined(cohort, out, distribution="natural", seeds=1, network="my_networks:build")


@pytest.mark.slow
def test_own_and_pretrained_networks_share_a_study_and_its_runs_are_averaged(cohort, own_module, tmp_path):
    out, vary = tmp_path / "out", ["--vary", "network", "my_networks:build,resnet18"]
    done = command("study", cohort.path, "--out", out, *options(SMALL | {"seeds": 2}), *vary, "--jobs", 2)
    assert done.status == 0, done.err
    assert len(pd.read_csv(out / "runs.csv")) == 4
    done = command("train", out, "--out", tmp_path / "final", "-p", "network", "my_networks:build")
    assert done.status == 0, done.err

    slide, runs = cohort["s5"].slide, list(map(load_model, sorted(out.glob("runs/network=resnet18*/model.keras"))))
    table = wsilab.predict(out, slide, tmp_path / "maps", arm="network=resnet18")
    assert table["score"][0] == pytest.approx(np.mean([run.map(slide) for run in runs], 0)[..., 1].max(), abs=1e-3)
    flipped = wsilab.predict(out, slide, tmp_path / "maps", arm="network=resnet18", flips=True)
    assert flipped["model"][0] != table["model"][0]
    assert flipped["score"][0] != table["score"][0]


@pytest.mark.slow
def test_an_encoder_of_the_hub_goes_from_a_study_to_a_new_slide(cohort, tmp_path):
    pytest.importorskip("timm")
    from huggingface_hub import snapshot_download

    folder = shutil.copytree(snapshot_download("facebook/dinov2-small", ignore_patterns="*.bin"), tmp_path / "encoder")
    plan = joined(cohort, tmp_path / "out", encoder=folder, size=48, distribution="natural", seeds=1, batch_size=4)
    run = Run.start(plan, plan.arms[0], 1)
    run.score(model := run.train())
    assert run.finish(model.fingerprint).metrics["roc_auc"] > 0.95
    assert (run.folder / "model.keras").stat().st_size < 100_000
    assert str(tmp_path) not in json.dumps(json.loads((tmp_path / "out/study.json").read_text())["encoders"])
    assert wsilab.features(cohort, encoder=folder, size=48).filter(like="feature_").shape[1] == 384

    folder.rename(tmp_path / "moved")
    words = ["predict", run.folder / "model.keras", cohort["s5"].path, "--out", tmp_path / "maps"]
    assert "--encoder" in command(*words).err
    assert command(*words, "--encoder", tmp_path / "moved").status == 0
    cells = pd.read_csv(tmp_path / "maps/s5.cells.csv").merge(
        pd.read_parquet(run.folder / "scores.parquet").query("slide == 's5'"), on=["x", "y"]
    )
    assert len(cells) > 10
    assert cells["p_cancer_x"].to_numpy() == pytest.approx(cells["p_cancer_y"].to_numpy(), abs=1e-3)
