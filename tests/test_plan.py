from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import TINY, blobs, options, small_cohort, write_png, wsilab
from paper import PAPER
from plans import joined, planned

from wsilab import Cohort, WsilabError
from wsilab.patches.sampling import Mix, draw, largest_total
from wsilab.tasks.settings import SegmentSettings


@pytest.fixture
def cohort(tmp_path):
    return small_cohort(tmp_path / "cohort")


def plan(cohort, out, how=planned, **changes):
    return how(Cohort.load(cohort), out, **{**TINY, **changes})


@given(
    st.lists(st.integers(20, 300), min_size=4, max_size=4),
    st.lists(st.integers(0, 9), min_size=3, max_size=4).filter(any),
    st.booleans(),
)
def test_the_default_total_is_filled_at_the_ratio_without_repeats(sizes, parts, pooled):
    index = pd.DataFrame({"category": pd.Series(PAPER.categories).repeat(sizes).tolist()})
    available = dict(zip(PAPER.categories, sizes, strict=True))
    mixes = [
        Mix.of(name, available, PAPER, mixed_as_positive=pooled) for name in ("natural", ":".join(map(str, parts)))
    ]
    total = largest_total(mixes, cap=10**6)
    for mix in mixes:
        drawn = draw(index, mix.quota(total), PAPER, seed=3)
        assert len(drawn) == drawn.index.nunique() == total
    found = drawn["category"].replace({"mixed": "cancer"} if pooled and len(parts) == 3 else {}).value_counts()
    for category, part in zip(PAPER.categories, [*parts, 0], strict=False):
        assert abs(found.get(category, 0) - total * part / sum(parts)) < 1
    assert any((total + 1) * share > mix.available[name] for mix in mixes for name, share in mix.shares.items())


def test_paper_preset_has_the_published_values(cohort, tmp_path):
    settings, paper = (
        SegmentSettings.resolve({"preset": "paper"}),
        plan(cohort, tmp_path / "out", preset="paper", downsample=1),
    )
    published = {
        **{"size": 384, "stride": 192, "downsample": 8, "max_total": 45_000, "mixed": "drop", "validation": "patches"},
        **{"network": "paper", "width": 64, "epochs": 35, "batch_size": 5, "learning_rate": 1e-4},
        **{"schedule": False, "turns": False, "stain": 0, "metric": "precision"},
    }
    assert settings.model_dump(include=set(published)) == published
    assert ([arm.name for arm in paper.arms], len(paper.seeds)) == (["1:1:1", "7:1:1"], 10)


def test_whole_patients_are_held_out_whatever_the_seed(cohort, tmp_path):
    made = plan(cohort, tmp_path / "out")
    lessons, split = [made.lessons(made.arms[0], seed)[0] for seed in (1, 2)], made.study.split(1)
    assert len(split.slides("validation")) == 1
    assert lessons[0].validation.equals(lessons[1].validation)
    for lesson in lessons:
        assert len(lesson.patches) == 36
        assert set(lesson.patches["slide"]) <= set(split.slides("train"))
        assert set(lesson.validation["slide"]) == set(split.slides("validation"))


def test_the_papers_validation_is_a_fifth_of_the_drawn_patches(cohort, tmp_path):
    made = plan(cohort, tmp_path / "out", preset="paper", downsample=1, total=30)
    [lesson] = made.lessons(made.arms[0], 1)
    drawn = pd.concat([lesson.patches, lesson.validation])
    assert (len(lesson.patches), len(lesson.validation), len(made.study.split(1).slides("train"))) == (24, 6, 5)
    assert drawn.index.is_unique
    assert drawn["category"].value_counts().to_dict() == {"other": 10, "cancer": 10, "normal": 10, "mixed": 0}


def test_a_cohorts_own_validation_split_is_kept(tmp_path):
    cohort = small_cohort(tmp_path, ["validation"] * 3 + ["train"] * 3 + ["test"] * 2)
    assert plan(cohort, tmp_path / "out").study.split(1).slides("validation") == ["s0", "s1", "s2"]


@pytest.mark.parametrize("folds", [0, 3])
def test_without_splits_the_tables_order_changes_nothing(tmp_path, folds):
    cohort = small_cohort(tmp_path, splits=None)
    first = plan(cohort, tmp_path / "out", folds=folds)
    header, *rows = (tmp_path / "slides.csv").read_text().splitlines()
    (tmp_path / "slides.csv").write_text("\n".join([header, *reversed(rows)]))
    second = plan(cohort, tmp_path / "out", folds=folds)
    assert set(first.study.split(1).roles.values()) == {"train", "validation", "test"}
    assert first.study.split(1) == second.study.split(1)
    one, two = (it.lessons(it.arms[1], 1)[0].patches[["slide", "x", "y"]].to_numpy().tolist() for it in (first, second))
    assert one == two


def test_changed_labels_are_another_study_but_a_moved_cohort_is_not(cohort, tmp_path):
    plan(cohort, tmp_path / "out", joined)
    moved = cohort.parent.rename(tmp_path / "elsewhere")
    assert plan(moved, tmp_path / "out", joined).study.cohort == "../elsewhere/cohort.yaml"
    write_png(moved / "s3_mask.png", blobs(240, 200, 50))
    with pytest.raises(WsilabError, match=r"(?s)different study.*labels of s3"):
        plan(moved, tmp_path / "out", joined)


def test_of_runs_that_start_together_one_settles_the_study(cohort, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        starts = [pool.submit(plan, cohort, tmp_path / "out", joined, epochs=epochs) for epochs in range(1, 5)]
    assert sum(start.exception() is None for start in starts) == 1


def test_dry_run_shows_the_arms_and_writes_nothing(cohort, tmp_path):
    (tmp_path / "settings.yaml").write_text("distribution: [7:1:1, balanced]\nlearning_rate: 1e-4\nturns: no\n")
    done = wsilab(
        "study", cohort, "--out", tmp_path / "out", "-f", tmp_path / "settings.yaml", *options(TINY), "--dry-run"
    )
    assert ["7:1:1", "7:1:1", "28", "4", "4"] in [line.split()[:5] for line in done.out.splitlines()]
    assert "7:1:1 gets only 4 cancer patches" in done.out
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "epoch", "3"], "Did you mean 'epochs'?"),
        (["-p", "epochs", "0"], "`epochs` is '0'"),
        (["-p", "size", "50"], "multiple of 16"),
        (["-p", "learning_rate", "nan"], "`learning_rate`"),
        (["-p", "turns", "maybe"], "`turns`"),
        (["-p", "total", "100000"], "'normal' patches (there are"),
        (["-p", "total", "3"], "do not fill a batch"),
        (["-p", "size", "1024"], "smaller `size`"),
        (["-p", "seed", "3"], "--seeds"),
        (["--preset", "quik"], "Did you mean 'quick'?"),
        (["--distribution", "7:1"], "is no ratio"),
        (["--distribution", "0:0:0"], "is no ratio"),
        (["-p", "distribution", "natural", "-p", "distribution", "balanced"], "repeat --distribution"),
        (["--seeds", "0"], "`seeds`"),
        (["-f", "missing.yaml"], "no such file"),
    ],
)
def test_settings_are_checked_before_anything_is_written(cohort, tmp_path, arguments, message):
    settings = {name: value for name, value in TINY.items() if name not in arguments}
    done = wsilab("study", cohort, "--out", tmp_path / "out", *options(settings), *arguments)
    assert done.status == 1
    assert message in done.err
    assert not (tmp_path / "out").exists()


def test_a_distribution_that_the_stored_total_does_not_allow_says_why(tmp_path):
    small_cohort(tmp_path)
    plan(tmp_path, tmp_path / "out", joined, total=400, distribution="balanced")
    with pytest.raises(WsilabError, match=r"A total of 400 at 0:0:1 .* would not compare with this study's runs"):
        plan(tmp_path, tmp_path / "out", joined, total=None, distribution="0:0:1")
