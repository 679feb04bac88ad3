"""Progress and warnings reach a job as data, and people as text."""

from contextlib import suppress

import nbformat
import psutil
import pytest
from nbformat import v4

from wsilab.core import progress
from wsilab.core.progress import Event
from wsilab.execution.jobs import Link, run_python
from wsilab.execution.kernels import NotebookError, WarmKernels, run_notebook
from wsilab.execution.status import Status

CODE = """
import threading, warnings
from wsilab.core.progress import announce
print("Epoch 1 of 2, said by a user's own code")
announce("Half of it,\\nat 2 µm", "scoring", 0.5, timed=False)
reader = threading.Thread(target=warnings.warn, args=["Mind."])
reader.start()
reader.join()
"""
EXPECTED = [
    Event("Epoch 1 of 2, said by a user's own code"),
    Event("Half of it,\nat 2 µm", "scoring", 0.5, timed=False),
    Event("Mind.", warning=True),
]


def test_a_process_sends_events():
    heard = []
    run_python(CODE, "", Link(heard.append))
    assert heard == EXPECTED


def test_a_kernel_sends_events_and_its_notebook_shows_their_text(tmp_path):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(
        v4.new_notebook(cells=[v4.new_code_cell(CODE)], metadata={"kernelspec": kernel}), tmp_path / "in.ipynb"
    )
    heard = []
    run_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", {}, Link(heard.append))
    assert heard == EXPECTED
    outputs = nbformat.read(tmp_path / "out.ipynb", 4).cells[0].outputs
    assert [one.data for one in outputs[1:]] == [{"text/plain": EXPECTED[1].text}, {"text/plain": "Warning: Mind."}]


def test_a_warning_is_shown_once_for_each_job(capsys):
    status = Status(["a", "b"])
    for name in "aab":
        status.hear(name, Event("Mind.", warning=True))
    assert capsys.readouterr().out == "a: Warning: Mind.\nb: Warning: Mind.\n"


def test_fractions_cover_long_epochs_and_several_networks(monkeypatch, tmp_path):
    import numpy as np

    from wsilab.networks.backend import keras
    from wsilab.networks.training import Recipe, train
    from wsilab.patches.batches import Examples

    heard = []
    monkeypatch.setattr(progress, "_send", lambda event, _: heard.append(event))
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    monkeypatch.setenv(progress.PLAIN_PROGRESS, "1")
    examples = Examples(4, lambda _: (np.zeros((1, 1, 3), np.uint8), np.array(1, np.uint8)))
    network = keras.Sequential([keras.Input((1, 1, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
    recipe = Recipe(steps=4, batch_size=2, learning_rate=0.1)
    for _ in range(2):
        train(network, examples, Examples(0, None), recipe, seed=1, state=tmp_path / "state.npz", part=(2, 2))
    assert [one.done for one in heard] == pytest.approx([5 / 8, 6 / 8, 6 / 8, 7 / 8, 1, 1, 1])
    assert heard[-1] == Event("Epoch 2 of 2: done before", "training", 1, timed=False)
    assert {(one.stage, one.timed) for one in heard[:-1]} == {("training", True)}


def test_a_kernel_is_kept_for_the_next_notebook_with_nothing_of_the_last_unless_that_failed(tmp_path):
    code = "import os, warnings; print(os.getpid(), 'left' in globals()); left = 1; warnings.warn('Mind.'); 1 / divisor"
    cells = [nbformat.v4.new_code_cell("", metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(code)]
    kernelspec = {"name": "python3", "language": "python", "display_name": "Python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), tmp_path / "in.ipynb")
    heard = []
    with WarmKernels() as warm:
        for divisor in (1, 0, 1):
            with suppress(NotebookError):
                run_notebook(
                    tmp_path / "in.ipynb", tmp_path / "out.ipynb", {"divisor": divisor}, Link(heard.append), warm
                )
    processes, left = zip(*(event.text.split() for event in heard if not event.warning), strict=True)
    assert processes[0] == processes[1] != processes[2]
    assert (set(left), sum(event.warning for event in heard)) == ({"False"}, 3)
    assert not any(psutil.pid_exists(int(process)) for process in processes)
