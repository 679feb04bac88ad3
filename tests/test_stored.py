"""What each version of our formats stored must open whole. `python tests/test_stored.py` adds the present version's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from making import TINY, blobs, options, small_cohort, write_cohort, wsilab
from plans import joined

from wsilab import Cohort, WsilabError, load_model, load_study
from wsilab.core.files import remove
from wsilab.core.records import FORMAT
from wsilab.studies.evaluation import evaluate

STORED = Path(__file__).parent / "stored"
STUDY = [*options({**TINY, "epochs": 8}), "--distribution", "balanced", "--seeds", 1]
CLASSIFIER = options({"preset": "quick", "size": 32, "weights": "random", "epochs": 1, "batch_size": 4})
CORRECTION = {
    "type": "Feature",
    "geometry": {"type": "Polygon", "coordinates": [[[0, 0], [9, 0], [9, 9], [0, 9], [0, 0]]]},
    "properties": {"classification": {"name": "unknown"}},
}


@pytest.fixture(params=range(1, FORMAT + 1))
def home(request, tmp_path):
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / "moved")


def test_a_stored_study_is_still_the_same_study(home):
    before = pd.read_csv(home / "study/runs.csv")
    done = wsilab("study", home / "cohort", "--out", home / "study", *STUDY)
    assert (done.status, "balanced, seed 1: already done" in done.out) == (0, True), done.err
    pd.testing.assert_frame_equal(pd.read_csv(home / "study/runs.csv")[list(before)], before)
    assert Cohort.load(home / "cohort")["s0"].classes(0, 0, 9, 9).min() == 255


def test_a_stored_study_whose_labels_are_now_read_otherwise_takes_no_new_run_but_still_opens(home):
    stored = json.loads((home / "study/study.json").read_text())
    stored["pixels"]["s1"][1] -= 200  # as if an overlap had cost it some cancer then
    (home / "study/study.json").write_text(json.dumps(stored))
    done = wsilab("study", home / "cohort", "--out", home / "study", *STUDY[:-1], 2)
    assert (done.status, "reads the labels of s1 differently" in done.err) == (1, True)
    assert [run.name for run in (home / "study/runs").iterdir()] == ["balanced-seed-1"]
    assert wsilab("report", home / "study").status == 0


def test_a_study_that_format_1_resampled_takes_no_new_run(tmp_path):
    cohort, settings = small_cohort(tmp_path), {**TINY, "downsample": 1.25, "total": 12, "distribution": "natural"}
    stored = joined(cohort, tmp_path / "out", **settings).study
    assert joined(cohort, tmp_path / "out", **settings).joined
    (tmp_path / "out/study.json").write_text(stored.model_dump_json(exclude={"reading"}))
    with pytest.raises(WsilabError, match="resamples s0, s1"):
        joined(cohort, tmp_path / "out", **settings)


def test_a_stored_model_gives_its_stored_scores(home):
    [run] = (study := load_study(home / "study")).finished
    evaluate(load_model(home / "study" / run / "model.keras"), Cohort.load(home / "cohort"), home / "again")
    now, then = pd.read_parquet(home / "again/scores.parquet")["score"], study.scores(run)["score"]
    assert then.std() > 0.1
    np.testing.assert_allclose(now, then, atol=1e-4)


def test_a_stored_classifier_gives_its_stored_figures(home):
    stored = json.loads((home / "classifier/metrics.json").read_text())
    assert wsilab("costs", home / "classifier", "--miss", "cancer", 5).status == 0
    again = wsilab("classify", home / "cohort", "--out", home / "classifier", *CLASSIFIER).out
    assert ("already trained" in again, f"accuracy is {stored['accuracy']:.3f}" in again) == (True, True)


@pytest.mark.parametrize("file", ["study/study.json", "study/runs/*/result.json", "classifier/*.json"])
def test_a_newer_format_is_refused(home, file):
    for path in home.glob(file):
        path.write_text(json.dumps({"format": FORMAT + 1}))
    done = wsilab("report", home / Path(file).parts[0])
    assert (done.status, "Upgrade wsilab" in done.err) == (1, True)


if __name__ == "__main__":
    (folder := STORED / f"format-{FORMAT}").mkdir(parents=True)
    masks = {f"s{number}": blobs(128, 96, number, (0, 1, 2), 32) for number in range(6)}
    cohort = write_cohort(folder / "cohort", masks, ["train"] * 3 + ["validation"] + ["test"] * 2, mpp=2)
    (folder / "cohort/corrections").mkdir()
    (folder / "cohort/corrections/s0.geojson").write_text(json.dumps(CORRECTION))
    print(wsilab("study", cohort, "--out", folder / "study", *STUDY))
    print(wsilab("classify", cohort, "--out", folder / "classifier", *CLASSIFIER))
    remove(folder, "**/*.ipynb", "**/.*.lock", "**/.lock", "*/report.html", "*/figures", "classifier/model.keras")
