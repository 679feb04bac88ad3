"""Each read of a piece of work fails in turn. Whatever is kept must be what an undisturbed run gives."""

import json
import shutil
from types import SimpleNamespace

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
from making import TINY, YAML, blobs, options, stained, write_cohort, write_tiff, wsilab
from outages import Outages
from test_models import by_colour
from test_stored import CORRECTION

from wsilab import api
from wsilab.cohorts.cohort import Scale
from wsilab.studies import runner


def write_inputs(folder):
    """Masks, outlines, a correction, a pyramid, tissue detection and a model."""
    masks = {f"s{number}": blobs(128, 64, number + 1, (0, 1, 2), 32) for number in range(3)}
    yaml = YAML.replace("[2]", "[2, unknown tumour]") + "unlabelled: {tissue: normal, glass: other}\n"
    write_cohort(folder / "cohort", masks, ["train", "validation", "test"], mpp=2, yaml=yaml)
    pixels = stained(masks["s2"], 2)
    write_tiff(folder / "cohort/s2.tif", pixels, pixels[::2, ::2], mpp=2, compression="zlib")
    (folder / "cohort/s2.geojson").write_text(json.dumps(CORRECTION).replace("unknown", "unknown tumour"))
    table = folder / "cohort/slides.csv"
    table.write_text(table.read_text().replace("s2_mask.png", "s2.geojson"))
    (folder / "cohort/corrections").mkdir()
    (folder / "cohort/corrections/s0.geojson").write_text(json.dumps(CORRECTION))
    by_colour(Scale(mpp=4, downsample=1)).save(folder / "model.keras")


def run_here(source, executed, parameters, _link, _warm):
    """Execute a lab notebook in this process, where its reads can be made to fail."""
    names = {}
    for cell in nbformat.read(source, 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
            names.update(parameters if "parameters" in cell.metadata.get("tags", ()) else {})
    executed.touch()


def kept(out):
    """The contents of the tables and maps in a folder, less timings."""
    contents = {}
    for path in sorted(path for path in out.rglob("*") if path.is_file()):
        name = path.relative_to(out).as_posix()
        if path.suffix == ".parquet" and not name.startswith(".") and "/." not in name:
            contents[name] = pd.read_parquet(path).to_csv()
        elif path.suffix == ".npz":
            with np.load(path) as arrays:
                contents[name] = {key: array.tobytes() for key, array in arrays.items()}
        elif path.name.endswith((".csv", ".geojson", ".classes.tif", "metrics.json", "result.json", "damage.json")):
            contents[name] = path.read_bytes() if path.name != "history.csv" else pd.read_csv(path)["loss"].tolist()
    return contents


SETTINGS = {**TINY, "epochs": 1, "total": 6, "batch_size": 2, "stride": 32, "turns": False}
COMMANDS = {
    "check": ["check", "cohort", "--deep"],
    "predict": ["predict", "model.keras", "cohort/s1.tif", "cohort/s2.tif", "--out", "out", "--skip-glass"],
    "evaluate": ["evaluate", "model.keras", "cohort", "--out", "out"],
    "study": ["study", "cohort", "--out", "out", "--seeds", 1, "--distribution", "natural", *options(SETTINGS)],
}


@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize("command", COMMANDS)
def test_each_read_fails_in_turn_and_a_rerun_gives_the_undisturbed_result(tmp_path, monkeypatch, command):
    monkeypatch.setattr(runner, "run_notebook", run_here)
    # A report is made afresh each time, and in a kernel of its own.
    monkeypatch.setattr(api, "report", lambda _: SimpleNamespace(finding=""))
    monkeypatch.setattr("wsilab.views.plots.live_history", lambda: None)
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    plt.switch_backend("agg")

    def enter(folder):
        monkeypatch.chdir(folder)
        monkeypatch.setenv("WSILAB_CACHE", str(folder / "cache"))

    write_inputs(calm := tmp_path / "calm")
    shutil.copytree(calm, stormy := tmp_path / "stormy")
    enter(calm)
    undisturbed = wsilab(*COMMANDS[command])
    assert undisturbed.status == 0, undisturbed.err
    expected = kept(calm / "out")

    enter(stormy)
    outages = Outages(stormy, monkeypatch)
    for done in outages.until_undisturbed(lambda: wsilab(*COMMANDS[command])):
        assert "damaged" not in (done.out + done.err).lower(), outages.failed[-1]
        if done.status == 0 and command == "check":
            assert done.out == undisturbed.out, outages.failed[-1]
    assert done.status == 0, done.err
    assert kept(stormy / "out") == expected
    assert bool(expected) == (command != "check")
    assert {("bytes", "/cohort/s2.tif"), ("open", "/cohort/s2.tif")} <= {read[:2] for read in outages.failed}
    print(f"{len(outages.failed)} reads failed")
