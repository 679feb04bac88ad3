from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import TINY, blobs, options, small_cohort, write_png, wsilab
from paper import PAPER

from wsilab import Cohort, WsilabError
from wsilab.patches.sampling import Mix, draw, largest_total
from wsilab.studies.notebooks import read_study_request
from wsilab.studies.plan import join_study, plan_study
from wsilab.studies.settings import study_settings


@pytest.fixture
def cohort(tmp_path):
    return small_cohort(tmp_path / "cohort")


def plan(cohort, out, how=plan_study, **changes):
    return how(Cohort.load(cohort), study_settings({**TINY, **changes}), ["balanced", "natural"], out)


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


def test_paper_preset_has_the_published_values():
    settings, distributions, seeds = read_study_request({"preset": "paper"})
    published = {
        **{"size": 384, "stride": 192, "downsample": 8, "max_total": 45_000, "mixed": "drop", "validation": "patches"},
        **{"network": "paper", "width": 64, "epochs": 35, "batch_size": 5, "learning_rate": 1e-4},
        **{"schedule": False, "turns": False, "stain": 0, "metric": "precision"},
    }
    assert settings.model_dump(include=set(published)) == published
    assert (distributions, len(seeds)) == (["1:1:1", "7:1:1"], 10)


def test_whole_patients_are_held_out_whatever_the_seed(cohort, tmp_path):
    planned = plan(cohort, tmp_path / "out")
    parts = [planned.hold_out(draw(planned.training, planned.arm("balanced").quota, PAPER, seed)) for seed in (1, 2)]
    assert len(planned.slides("validation")) == 1
    assert parts[0][1].equals(parts[1][1])
    for training, validation in parts:
        assert len(training) == 36
        assert set(training["slide"]) <= set(planned.slides("train"))
        assert set(validation["slide"]) == set(planned.slides("validation"))


def test_the_papers_validation_is_a_fifth_of_the_drawn_patches(cohort, tmp_path):
    planned = plan(cohort, tmp_path / "out", preset="paper", downsample=1, total=30)
    drawn = draw(planned.training, planned.arm("1:1:1").quota, PAPER, 1)
    training, validation = planned.hold_out(drawn)
    assert (len(training), len(validation), len(planned.slides("train"))) == (24, 6, 5)
    assert sorted([*training.index, *validation.index]) == sorted(drawn.index)
    assert "mixed" not in set(drawn["category"])


def test_a_cohorts_own_validation_split_is_kept(tmp_path):
    cohort = small_cohort(tmp_path, ["validation"] * 3 + ["train"] * 3 + ["test"] * 2)
    assert list(plan(cohort, tmp_path / "out").slides("validation")) == ["s0", "s1", "s2"]


def test_without_splits_the_tables_order_changes_nothing(tmp_path):
    cohort = small_cohort(tmp_path, splits=None)
    first = plan(cohort, tmp_path / "out")
    header, *rows = (tmp_path / "slides.csv").read_text().splitlines()
    (tmp_path / "slides.csv").write_text("\n".join([header, *reversed(rows)]))
    second = plan(cohort, tmp_path / "out")
    assert set(first.study.splits.values()) == {"train", "validation", "test"}
    assert first.study.splits == second.study.splits
    one, two = (
        draw(it.training, it.arm("natural").quota, PAPER, 1)[["slide", "x", "y"]].to_numpy().tolist()
        for it in (first, second)
    )
    assert one == two


def test_changed_labels_are_another_study_but_a_moved_cohort_is_not(cohort, tmp_path):
    plan(cohort, tmp_path / "out", join_study)
    moved = cohort.parent.rename(tmp_path / "elsewhere")
    assert plan(moved, tmp_path / "out", join_study).study.cohort == "../elsewhere/cohort.yaml"
    write_png(moved / "s3_mask.png", blobs(240, 200, 50))
    with pytest.raises(WsilabError, match=r"(?s)different study.*labels of s3"):
        plan(moved, tmp_path / "out", join_study)


def test_of_runs_that_start_together_one_settles_the_study(cohort, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        starts = [pool.submit(plan, cohort, tmp_path / "out", join_study, epochs=epochs) for epochs in range(1, 5)]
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
    cohort = Cohort.load(small_cohort(tmp_path))
    join_study(cohort, study_settings({**TINY, "total": 400}), ["balanced"], tmp_path / "out")
    with pytest.raises(WsilabError, match=r"A total of 400 at 0:0:1 .* would not compare with this study's runs"):
        join_study(cohort, study_settings({**TINY, "total": None}), ["0:0:1"], tmp_path / "out")
