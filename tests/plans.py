"""Plans and runs in this process, without a kernel."""

from dataclasses import replace

import pandas as pd

from wsilab.studies.arms import read_request
from wsilab.studies.planning import join_study, plan_study
from wsilab.studies.run import Run


def planned(data, out, kind="study", **given):
    return plan_study(data, read_request(given, kind), out)


def joined(data, out, kind="study", **given):
    return join_study(data, read_request(given, kind), out)


def patches_of(plan, role="", seed=1):
    return plan.patches(plan.arms[0], seed, role)


def make_runs_here(plan):
    for seed in plan.seeds:
        for arm in plan.arms:
            run = Run.start(plan, arm, seed)
            run.score(model := run.train())
            run.finish(model.fingerprint)


def untrained_model(plan, network):
    """The model that a classifier's run would keep, had it drawn one patch and ended with `network`."""
    run = Run.start(plan, plan.arms[0], 1)
    lesson = replace(run.lessons[0], patches=run.lessons[0].patches[:1])
    history = pd.DataFrame({"seconds": [0], "waiting": [0]})
    model = run._keep(lesson, lesson.outcome(network, history, None, ()), history)
    run.finish_unscored()
    return model
