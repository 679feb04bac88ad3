"""Classes under any names, in any order, from cohort.yaml to a prediction."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import blobs, stained, write_png
from paper import PAPER
from pydantic import TypeAdapter, ValidationError

from wsilab import Cohort, WsilabError
from wsilab.cohorts.cohort import Scale, on_disk
from wsilab.inference.cell_maps import decode_slide
from wsilab.inference.model import Card, Model
from wsilab.inference.pixel_maps import predict_slide, score_slides
from wsilab.labels.classes import Classes
from wsilab.networks.backend import keras
from wsilab.patches.folders import write_patches
from wsilab.patches.index import Grid, categorise, index_patches
from wsilab.patches.sampling import Mix, Quota, draw, without_annotation
from wsilab.patches.sources import folder_source
from wsilab.patches.windows import extract_windows
from wsilab.scoring.decisions import Costs, Rule, Smoothing
from wsilab.scoring.regions import CoarseMap, most_probable, score_regions
from wsilab.scoring.score_files import Scoring
from wsilab.scoring.shift import corrected_calls
from wsilab.slides.raster import UNKNOWN
from wsilab.views.sheet import overlaid
from wsilab.widgets.layers import grid_layer

MASK = blobs(192, 144, seed=3)
THREE = "classes: {other: 0, cancer: 2, normal: 1}"
RENAMED = "classes: {Grade 4: 2, benign: 1, empty: 0}\npositive: grade 4\nbackground: EMPTY"
OWN_NAMES = {"other": "empty", "cancer": "Grade 4", "normal": "benign", "mixed": "mixed"}
COLOURS = {"other": (240, 240, 240), "cancer": (220, 120, 170), "normal": (90, 60, 150)}


def cohort_of(folder, keys, table="slide,labels\na.png,mask.png"):
    folder.mkdir(exist_ok=True)
    write_png(folder / "a.png", stained(MASK))
    write_png(folder / "mask.png", MASK)
    (folder / "slides.csv").write_text(table)
    (folder / "cohort.yaml").write_text(f"slides: slides.csv\nmpp: 8\n{keys}")
    return Cohort.load(folder)


def by_colour(order, rename=str, patches=False, **card):
    colours = np.array([COLOURS[name] for name in order]) / 30
    pooling = [keras.layers.GlobalAveragePooling2D()] if patches else []
    network = keras.Sequential([keras.Input((None, None, 3)), *pooling, keras.layers.Dense(3, "softmax")])
    network.set_weights([colours.T / 30, -(colours**2).sum(axis=1) / 2])
    card |= {"classes": tuple(map(rename, order)), "answers": "patches" if patches else "pixels"}
    return Model(network, Card(scale=Scale(mpp=8, downsample=1), size=48, **card))


@pytest.fixture
def pair(tmp_path):
    return cohort_of(tmp_path / "three", THREE), cohort_of(tmp_path / "renamed", RENAMED)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("classes: {0: 0, 1: [1, 2]}", ("1", None)),
        ("classes: {0: 0, 1: 1, 2: 2}\npositive: 2\nBackground: 0", ("2", "0")),
        ("classes: {Glass: 0, stroma: 1, Tumor: 2}", ("Tumor", "Glass")),
        (f"{THREE}\npositive: Other", ("other", None)),
    ],
)
def test_roles_are_given_or_come_from_the_names(tmp_path, keys, expected):
    roles = cohort_of(tmp_path, keys).roles
    assert (roles.positive, roles.background) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"{THREE}\npositive: cancr", "`positive`: There is no class 'cancr'. Did you mean 'cancer'"),
        (f"{THREE}\nbackground: glass", "`background`: There is no class 'glass'"),
        (f"{THREE}\npositive: cancer\nbackground: Cancer", "cannot be both"),
        (f"{THREE}\npositive: [cancer, normal]", "`positive` is"),
        ("classes: {cancer: [0, 1, 2]}", "two or more"),
        ("classes: {cancer: [0, 1], Mixed: 2}", "named 'Mixed'"),
    ],
)
def test_unusable_classes_are_refused_with_the_file(tmp_path, keys, message):
    with pytest.raises(WsilabError, match=f"(?s)cohort.yaml.*{message}"):
        index_patches(cohort_of(tmp_path, keys), size=32, downsample=1)


def test_roles_and_other_columns_leave_fingerprints_alone(tmp_path):
    plain = cohort_of(tmp_path / "plain", THREE)
    table = "slide,labels,Fold, Scan  Site ,note\na.png,mask.png,01,=Oslo,"
    other = cohort_of(tmp_path / "other", f"{THREE}\npositive: normal\nbackground: cancer", table)
    assert other["a"].fingerprints() == plain["a"].fingerprints()
    assert (other["a"].split, other["a"].columns) == ("", {"fold": "01", "scan site": "=Oslo", "note": ""})
    changed = on_disk(replace(other, slides={"a": replace(other["a"], patient="7")}), tmp_path / "out")
    assert (changed["a"].patient, changed["a"].columns, changed.roles) == ("7", other["a"].columns, other.roles)


@pytest.mark.parametrize(
    ("keys", "unknown_values"),
    [
        (THREE, [1]),
        (RENAMED, [1]),
        ("classes: {tumour: 2, benign: [0, 1]}", [0, 1]),
        ("classes: {tumour: 2, background: [0, 1]}", [0, 1]),
        ("classes: {tumour: 2, stroma: 1, fat: 0}", []),
        ("classes: {tumour: 2, stroma: 1, fat: 0}\nunlabelled: stroma", [1]),
    ],
)
def test_a_partial_masks_unmarked_tissue_is_unknown(tmp_path, keys, unknown_values):
    labelled = cohort_of(tmp_path, keys, "slide,labels,complete\na.png,mask.png,false")["a"]
    assert np.array_equal(labelled.classes(0, 0, 192, 144) == UNKNOWN, np.isin(MASK, unknown_values))


def test_a_role_that_changes_partial_labels_changes_their_fingerprint(tmp_path):
    keys, table = "classes: {tumour: 2, stroma: 1, fat: 0}", "slide,labels,complete\na.png,mask.png,false"
    first = cohort_of(tmp_path / "a", keys, table)["a"]
    second = cohort_of(tmp_path / "b", f"{keys}\nbackground: fat", table)["a"]
    assert not np.array_equal(first.classes(0, 0, 192, 144), second.classes(0, 0, 192, 144))
    assert first.fingerprints() != second.fingerprints()


def test_renamed_classes_give_the_same_index_and_pictures(pair):
    three, renamed = (index_patches(cohort, size=32, downsample=1) for cohort in pair)
    assert set(three["category"]) == set(OWN_NAMES)
    assert three["category"].map(OWN_NAMES).tolist() == renamed["category"].tolist()
    assert three["cancer_pixels"].equals(renamed["Grade 4_pixels"])
    positive = MASK == 2
    assert np.array_equal(*(overlaid(cohort["a"])[positive | (MASK == 0)] for cohort in pair))
    layer, patch = grid_layer(pair[1]["a"], Grid(size=32, stride=16), 1), renamed.iloc[5]
    assert layer.name_at(patch["x"] + 16, patch["y"] + 16) == patch["category"]


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 14, 15, 147_441])] * 3).filter(any), min_size=1))
def test_three_classes_have_the_papers_categories(counts):
    expected = [
        0 if other > 0.9999 * (other + cancer + normal) else 1 if not normal else 2 if not cancer else 3
        for other, cancer, normal in counts
    ]
    assert categorise(np.array(counts), PAPER).tolist() == expected


def test_an_extraction_remembers_the_roles(pair, tmp_path):
    cohort, scale = pair[1], pair[1].scale(1)
    write_patches(cohort, extract_windows(cohort, Grid(size=48, stride=48), scale), 48, scale, tmp_path / "out")
    assert folder_source(tmp_path / "out").roles == cohort.roles


@pytest.mark.parametrize(
    ("sizes", "cap", "counts", "scarce"),
    [
        ([100, 300, 1000, 1000], None, [100, 300, 300, 300], "a"),
        ([1000, 200, 1000, 1000], None, [200, 200, 200, 200], ""),  # over a quarter of 3,200
        ([1000, 190, 1000, 1000], None, [1000, 190, 1000, 1000], "b"),
        ([1000, 190, 1000, 1000], 3000, [190, 190, 190, 190], ""),
        ([1000, 12, 10, 1000], None, [1000, 12, 10, 1000], "cb"),
        ([1000, 0, 600, 1000], 100, [600, 0, 600, 600], "b"),
        ([1000, 40, 40, 40], None, [40, 40, 40, 40], ""),  # two categories stay balanced
        ([40, 1000], None, [40, 40], ""),
        ([1000, 5], None, [1000, 5], "b"),  # unless that leaves too few to train on
    ],
)
def test_balanced_lets_scarce_categories_fall_short(sizes, cap, counts, scarce):
    classes = Classes.of("abcd"[: len(sizes)], positive="a")
    mix = Mix.of("balanced", dict(zip(classes.names, sizes, strict=True)), classes, mixed_as_positive=True, cap=cap)
    quota = mix.quota(mix.limit()[0])
    assert (list(quota.counts.values()), quota.scarce) == (counts, tuple(scarce))


@given(st.lists(st.integers(0, 12) | st.integers(0, 3000), min_size=2, max_size=6), st.floats(0, 1))
def test_any_total_up_to_the_limit_is_filled_as_evenly_as_can_be(sizes, part):
    classes = Classes.of("abcdef"[: len(sizes)], positive="a")
    available = dict(zip(classes.names, sizes, strict=True))
    mix = Mix.of("balanced", available, classes, mixed_as_positive=True)
    quota = mix.quota(total := round(part * mix.limit()[0]))
    even = [count for name, count in quota.counts.items() if name not in quota.scarce]
    assert (quota.total, len(even) >= 2 or sorted(sizes)[-2] < 32, max(even) - min(even) <= 1) == (total, True, True)
    assert all(quota.counts[name] == available[name] <= min(even) for name in quota.scarce)
    if total <= len(sizes) * min(sizes):
        typed = Mix.of(":".join("1" * len(sizes)), available, classes, mixed_as_positive=True)
        assert quota.counts == typed.quota(total).counts
    with pytest.raises(WsilabError, match="needs"):
        mix.quota(mix.limit()[0] + len(sizes))


def test_a_scarce_background_can_be_left_out_but_not_multiplied():
    available = {"other": 12, "cancer": 900, "normal": 700}
    none, more = (Mix.of(f"balanced@{n}x-other", available, PAPER, mixed_as_positive=True) for n in (0, 3))
    assert (none.quota(412).counts, none.quota(412).scarce) == ({"other": 0, "cancer": 200, "normal": 200}, ())
    assert more.limit() == (12, "other")


def test_a_classifiers_patches_are_drawn_and_cut_by_class():
    classes = Classes.of(["0", "1", "mixed"])  # a folder of patches may have a class of that name
    patches = pd.DataFrame({"class": np.repeat(classes.names, [60, 20, 20]), "patient": ["p", "q"] * 50})
    quota = Mix.of("2:1:1@50%-1", patches["class"].value_counts(), classes, mixed_as_positive=True).quota(40)
    assert TypeAdapter(Quota).validate_json(TypeAdapter(Quota).dump_json(quota)) == quota
    drawn = draw(patches, quota, classes, seed=1, cut_patients=["q"])
    assert drawn["class"].value_counts().to_dict() == {"0": 20, "1": 10, "mixed": 10}
    assert set(drawn.loc[drawn["class"] == "1", "patient"]) == {"p"}
    assert len(without_annotation(patches, "1", classes, ["q"])) == 90


@pytest.mark.parametrize("background", ["c", None])
@pytest.mark.parametrize("count", [3, 5])
def test_corrected_calls_are_the_argmax_of_the_corrected_probabilities(count, background):
    rng, classes = np.random.default_rng(0), Classes.of("abcde"[:count], "b", background)
    probabilities, factors = rng.dirichlet(np.ones(count), (1, 300)).astype(np.float32), rng.uniform(0.2, 3, count)
    called = most_probable(probabilities)
    regions = pd.DataFrame(score_regions(probabilities, called, called, 1, classes))
    patches = (
        pd.DataFrame(probabilities[0], columns=list(classes.names)).add_prefix("p_").assign(score=regions["score"])
    )
    for scores in (regions, patches):
        assert np.array_equal(corrected_calls(scores, factors, classes), (probabilities[0] * factors).argmax(1) == 1)


def test_renamed_classes_give_the_same_scores_and_predictions(pair):
    shuffled = by_colour(["normal", "other", "cancer"], OWN_NAMES.get, positive="Grade 4", region=16)
    found = []
    for cohort, model in zip(pair, [by_colour(PAPER.names, region=16), shuffled], strict=True):
        out = cohort.path.parent / "out"
        score_slides(model, cohort, {"a": "test"}, out)
        scores = pd.read_parquet(out / "scores.parquet").rename(columns={"benign_at_peak": "normal_at_peak"})
        regions, diameter = predict_slide(model, cohort["a"].slide, out / "new")
        found.append((scores, pd.read_parquet(out / "lesions.parquet"), regions.assign(diameter=diameter)))
        assert CoarseMap.load(out / "maps/a.npz").positive == cohort.roles.positive_number
    for three, renamed in zip(*found, strict=True):
        pd.testing.assert_frame_equal(three, renamed, atol=1e-5)
    assert (len(scores), found[1][1]["called"].any()) == (12 * 9, True)
    areas = dict(zip(["empty", "benign", "Grade 4"], np.bincount(MASK.ravel()), strict=True))
    assert Scoring.load(out / "scoring.json").slides["a"].pixels == {name: (n, n, n) for name, n in areas.items()}


def test_another_positive_class_is_scored_afresh(tmp_path):
    model = by_colour(PAPER.names)
    for positive, value in (("cancer", 2), ("normal", 1)):
        score_slides(model, cohort_of(tmp_path, f"{THREE}\npositive: {positive}"), {"a": "test"}, tmp_path / "out")
        assert pd.read_parquet(tmp_path / "out/scores.parquet")["hit_pixels"].sum() == np.bincount(MASK.ravel())[value]


def test_a_classifiers_map_follows_its_cards_positive_class_and_threshold(pair, tmp_path):
    order, card = ["normal", "other", "cancer"], {"positive": "Grade 4", "rule": Rule(threshold=0.5)}
    model = by_colour(order, OWN_NAMES.get, patches=True, **card)
    maps, score, diameter = decode_slide(model, pair[1]["a"].slide, tmp_path, False, Smoothing(min_cells=2))
    assert np.array_equal(maps["classes"] == 2, MASK[::48, ::48] == 2)
    assert (score > 0.9, diameter > 48) == (True, True)


def test_a_cards_roles_and_the_costs_are_checked():
    with pytest.raises(ValidationError, match="no class 'fat'"):
        Card(classes=PAPER.names, positive="fat", scale=Scale(mpp=1, downsample=1), size=32)
    assert Costs(misses=[("grade 4", 5)]).of_regions("Grade 4") == (5, 1)
    with pytest.raises(WsilabError, match="--miss 'Grade 4' X"):
        Costs(misses=[("cancer", 5)]).of_regions("Grade 4")
