"""A study whose scores are made up here, so that what reports and widgets should show is known."""

import numpy as np
import pandas as pd
from making import TINY, blobs, write_cohort

from wsilab import Cohort
from wsilab.core.files import file_name
from wsilab.scoring.maps import CoarseMap
from wsilab.scoring.stored import Scoring, SlideScoring
from wsilab.studies.plan import join_study
from wsilab.studies.run import Run
from wsilab.studies.settings import study_settings

ODD = "=<b>a&$x^$"


def made_up_study(folder, false_positives, **changes):
    """`false_positives` is arm -> how many regions of the slide ODD each seed calls wrongly."""
    small = np.ones((96, 96), np.uint8)
    small[:8, :8] = 2
    masks = {f"s{n}": blobs(192, 192, n) for n in range(3)} | {ODD: small.copy(), "small": small, "free": small * 0}
    masks[ODD][:16] = 2
    cohort = Cohort.load(write_cohort(folder / "cohort", masks, ["train"] * 3 + ["test"] * 3, mpp=2))
    plan = join_study(
        cohort, study_settings({**TINY, "metric": "precision", **changes}), list(false_positives), folder / "out"
    )
    for arm, counts in false_positives.items():
        for seed, count in enumerate(counts, 1):
            started = Run.start(plan, folder / "out", plan.arm(arm), seed, plan.training)
            run, rows = started.folder, []
            for name in plan.slides("test"):
                truth = cohort[name].classes(0, 0, 96, 96)
                CoarseMap(probability=truth, called=truth, truth=truth, downsample=1).save(
                    run / f"maps/{file_name(name)}.npz"
                )
                for number, (y, x) in enumerate(16 * np.argwhere(np.ones((6, 6)))):
                    true = bool(truth[y, x] == 1)
                    called = true or (name == ODD and number >= 36 - count)
                    rows.append((name, "test", x, y, true, 0.9 * called - number / 1000, called, true, called, true))
            columns = [
                "slide",
                "split",
                "x",
                "y",
                "truth",
                "score",
                "decision",
                "cancer_pixels",
                "called_pixels",
                "hit_pixels",
            ]
            scores = pd.DataFrame(rows, columns=columns)
            scores.to_parquet(run / "scores.parquet")
            slides = {name: SlideScoring(seconds=1, damage=0.25 * (name == "small")) for name in plan.slides("test")}
            Scoring(slides=slides).save(run / "scoring.json")
            (run / "history.csv").write_text("seconds,waiting\n1,0")
            started.finish()
    return folder / "out"
