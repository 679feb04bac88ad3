"""The widgets' state, as the kernel holds it."""

import base64
import gc
import io
import json
import re
import shlex
from html import unescape

import numpy as np
import pandas as pd
import psutil
import pytest
import shapely
import tifffile
from ipywidgets.widgets.widget import _instances
from made_up import ODD, made_up_study
from making import TINY, blobs, noise, small_cohort, write_cohort, write_tiff, wsilab
from outline_files import feature, qupath, square
from paper import CANCER, NORMAL
from PIL import Image
from test_models import by_colour

import wsilab as lab
from wsilab.cohorts.cohort import Scale
from wsilab.inference.pixel_maps import predict_slide
from wsilab.labels.corrections import correct
from wsilab.patches.index import Grid
from wsilab.patches.sources import folder_source
from wsilab.patches.windows import extract_windows
from wsilab.slides import raster
from wsilab.slides.raster import UNKNOWN


def picture(viewer, name):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(viewer.canvas.pictures[name].url.split(",")[1]))))


def polygon(x, y, side):
    return {"geometry": {"coordinates": [[[x, -y], [x + side, -y], [x + side, -y - side], [x, -y - side], [x, -y]]]}}


def text(html):
    return unescape(re.sub(r"<.*?>", " ", html))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return made_up_study(tmp_path_factory.mktemp("study"), {"balanced": [7, 7], "natural": [1, 2]})


@pytest.mark.parametrize("zoom", [-7, -6, -5, -4.25, -3, -2, -1, 0, 2])
def test_labels_lie_on_their_tissue_at_every_zoom(tmp_path, zoom):
    mask = np.zeros((1000, 100_000), np.uint8)
    mask[700:, 99_003:] = 2
    (tmp_path / "slides.csv").write_text("slide,labels\na.tif,m.tif")
    (tmp_path / "cohort.yaml").write_text("slides: slides.csv\nclasses: {other: 0, cancer: 2}")
    write_tiff(tmp_path / "m.tif", mask, tile=512, compression="zstd")
    write_tiff(tmp_path / "a.tif", 255 - 120 * mask, tile=512, compression="zstd")
    viewer = lab.view(tmp_path)
    viewer.canvas.map.center, viewer.canvas.map.zoom = [-700, 99_003], zoom
    dark, labelled = picture(viewer, "slide")[..., 0] < 135, picture(viewer, "labels") == 1
    assert viewer.canvas.pictures["slide"].bounds == viewer.canvas.pictures["labels"].bounds
    assert np.abs(np.argwhere(dark).min(axis=0) - np.argwhere(labelled).min(axis=0)).max() <= (zoom < 0)
    (_, left), (top, _) = viewer.canvas.pictures["labels"].bounds
    step = max(1, 2 ** round(-zoom))
    assert np.argwhere(labelled).min(axis=0) * step + [-top, left] == pytest.approx([700, 99_003], abs=step * 0.99)


def test_an_error_in_a_callback_shows_and_no_old_layer_stays(tmp_path):
    path = write_cohort(tmp_path, {"a": blobs(96, 96), "b": blobs(96, 96, 1, (0, 7))})
    viewer = lab.view(path)
    viewer.picker.value = "b"
    assert "does not name 7" in viewer.error.value
    assert picture(viewer, "labels").shape[:2] == (1, 1)
    viewer.picker.value = "a"
    assert (viewer.error.value, picture(viewer, "labels").shape) == ("", (96, 96))


def test_switching_slides_200_times_leaves_everything_level(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "CACHE_BYTES", 4 << 20)
    viewer, process = lab.view(small_cohort(tmp_path), size=32), psutil.Process()
    for switch in viewer.switches.values():
        switch.value = True

    def after(switches):
        for number in range(switches):
            viewer.picker.index = number % 8
        gc.collect()
        return len(_instances), len(process.open_files()), process.memory_info().rss

    before, later = after(40), after(200)
    assert (later[:2], viewer.error.value) == (before[:2], "")
    assert later[2] - before[2] < 15 << 20


def test_a_slide_alone_and_a_search_that_finds_nothing(tmp_path):
    viewer = lab.view(write_tiff(tmp_path / "a.tif", noise(300, 200)))
    viewer.search.value = "zzz"
    assert (viewer.current.name, viewer.error.value, picture(viewer, "slide").shape) == ("a", "", (200, 300, 3))
    assert "No slide has that" in viewer.status.value
    assert " px<" in viewer.canvas.bar.value


def test_draw_save_and_undo_a_correction(tmp_path):
    path = write_cohort(tmp_path, {"a": np.ones((96, 96), np.uint8)}, ["test"])
    original, viewer = (tmp_path / "a_mask.png").read_bytes(), lab.view(path)
    tool = viewer.corrector
    assert "test slide" in tool.note.value
    for name, shape in (("cancer", polygon(10, 20, 40)), ("unknown", polygon(30, 20, 40))):
        tool.kind.value = name
        tool.drawn(shape)
        tool.save.click()
    for classes in (picture(viewer, "labels"), lab.Cohort.load(path)["a"].classes(0, 0, 96, 96)):
        assert classes[25, [5, 15, 35, 75]].tolist() == [NORMAL, CANCER, UNKNOWN, NORMAL]
    assert "Corrected: a." in wsilab("check", path).out
    tool.undo.click()
    assert (picture(viewer, "labels") == CANCER).sum() == 1600
    tool.undo.click()
    assert (list(tmp_path.glob("corrections/*")), (tmp_path / "a_mask.png").read_bytes(), viewer.error.value) == (
        [],
        original,
        "",
    )


def test_a_correction_reaches_the_index_the_windows_and_the_report(tmp_path):
    def cancer():
        cohort = lab.Cohort.load(tmp_path / "cohort")
        index = lab.index_patches(cohort, size=32, stride=32, downsample=1).query("slide == 'free'")
        windows = extract_windows(cohort, Grid(size=32, stride=32), cohort.scale(1)).query("slide == 'free'")
        return index["cancer_pixels"].sum(), (windows["class"] == "cancer").sum(), cohort["free"].holds("cancer")

    made_up_study(tmp_path, {"balanced": [1]}).rename(tmp_path / "first")
    assert cancer() == (0, 0, False)
    correct(lab.Cohort.load(tmp_path / "cohort")["free"], shapely.box(3, 3, 35, 35).exterior.coords, "cancer")
    assert cancer() == (1024, 1, True)
    assert wsilab("report", made_up_study(tmp_path, {"balanced": [1]})).status == 0
    assert "test slides were corrected: free" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    wsilab("extract", tmp_path / "cohort", "--out", tmp_path / "patches", "--size", 32)
    assert folder_source(tmp_path / "patches").corrected == ("free",)
    assert wsilab("init", tmp_path / "cohort", "--out", tmp_path / "again").status == 0
    assert "corrections" not in (tmp_path / "again/slides.csv").read_text()


def test_the_designer_hands_a_study_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    designer = lab.design(small_cohort(tmp_path / "my slides"), **TINY)
    designer.mixed.index = 2
    for slider, value in zip([*designer.parts.values(), designer.total], [4, 2, 1, 0.5, 45], strict=True):
        slider.value = value
    assert designer.drawn["category"].value_counts(sort=False).tolist() == [24, 12, 6, 3]
    designer.save.click()
    done = wsilab(*shlex.split(unescape(re.search("<pre>wsilab(.*)</pre>", designer.handed.value)[1])), "--dry-run")
    assert ["4:2:1:0.5", "8:4:2:1", "24", "12", "6", "3", "45"] in [line.split()[:7] for line in done.out.splitlines()]
    designer.save.click()
    assert "exists" in designer.error.value


def test_the_threshold_moves_the_figures_the_gallery_and_the_errors(study):
    explorer = lab.explore(study)
    viewer, card = explorer.viewer, explorer.cards[False][0]
    assert text(explorer.figures.value).split()[:8] == [
        "precision",
        f"{19 / 40:.3f}",
        "recall",
        "1.000",
        *["false", "positives", "a", "slide"],
    ]
    card.button.click()
    assert (viewer.current.name, viewer.canvas.map.center) == (ODD, [-72, 88])
    assert "false positive" in viewer.status.value
    assert (picture(viewer, "errors") == 0).any()

    explorer.threshold.value = 0.88
    assert text(explorer.figures.value).split()[:4] == ["precision", "1.000", "recall", "1.000"]
    assert card.box.layout.display == "none"
    assert "false positive" not in viewer.status.value
    assert not (picture(viewer, "errors") == 0).any()
    explorer.threshold.value, explorer.picker.label = 0.5, "natural, seed 1"
    assert f"{19 / 22:.3f}" in explorer.figures.value
    assert explorer.error.value == viewer.error.value == ""


def test_two_runs_move_together(study):
    both = lab.compare(study)
    both.viewers[1].fly_to("small", 16, 32, 16)
    assert [picker.label for picker in both.pickers] == ["balanced, seed 1", "natural, seed 1"]
    assert (both.viewers[0].current.name, both.viewers[0].canvas.map.center) == ("small", [-40, 24])


def test_names_stay_text(study, tmp_path):
    cohort, explorer = lab.Cohort.load(study.parent / "cohort"), lab.explore(study)
    explorer.cards[False][0].button.click()
    index = lab.index_patches(cohort.only([ODD]), size=32, stride=32, downsample=1)
    for html in (
        cohort.only([ODD])._repr_html_(),
        cohort[ODD].slide._repr_html_(),
        index._repr_html_(),
        explorer.cards[False][0].picture.value,
    ):
        assert ODD not in html
        assert ODD in unescape(html)
    assert f"{(19 / 22 + 19 / 25) / 2:.3f}" in lab.load_study(study)._repr_html_()

    path = write_cohort(
        tmp_path, {"a": blobs(96, 96, values=[2])}, yaml="slides: slides.csv\nclasses: {<b>x</b>: 2, =1+1: 0}"
    )
    viewer = lab.view(path)
    viewer.describe(5, 5)
    assert all("&lt;b&gt;x&lt;/b&gt;" in html for html in (viewer.status.value, viewer.legends["labels"].value))
    corrected = correct(viewer.current, [(0, 0), (96, 0), (96, 40), (0, 40)], "=1+1")
    assert corrected.classes(0, 0, 1, 1).item() == 1
    wsilab("extract", path, "--out", tmp_path / "patches", "--size", 32)
    assert set(pd.read_csv(tmp_path / "patches/patches.csv")["class"]) == {"<b>x</b>", "'=1+1"}


@pytest.mark.parametrize(("origin", "downsample"), [((0, 0), 1), ((130, 70), 2)])
def test_exports_read_back_as_the_prediction(tmp_path, origin, downsample):
    mask = blobs(2600, 1300, side=46).copy()
    mask[600:602, 700:702] = 2
    slide = lab.Cohort.load(write_cohort(tmp_path, {"a": mask}, mpp=0.5))["a"].slide
    slide.origin = origin
    predict_slide(by_colour(Scale(mpp=0.5 * downsample, downsample=1)), slide, tmp_path / "out")
    predicted = tifffile.imread(tmp_path / "out/a.classes.tif") == CANCER
    assert np.array_equal(predicted, mask[::downsample, ::downsample] == 2)

    shape = lab.read_annotations(tmp_path / "out/a.geojson", slide)["cancer"]
    y, x = (np.indices(predicted.shape)[:, ::3, ::3] + 0.5) * downsample
    assert np.array_equal(shapely.contains_xy(shape, x, y), predicted[::3, ::3])
    assert shape.area == predicted.sum() * downsample**2
    features = json.loads((tmp_path / "out/a.geojson").read_text())["features"]
    assert min(point[0] for feature in features for point in feature["geometry"]["coordinates"][0]) == -origin[0]

    with tifffile.TiffFile(tmp_path / "out/a.probability.ome.tif") as tiff:
        assert len(tiff.series[0].levels) > 1
        assert np.array_equal(tiff.asarray() > 127, predicted)
    assert lab.Slide(tmp_path / "out/a.probability.ome.tif").mpp == 0.5 * downsample
    assert len(list((tmp_path / "out").iterdir())) == 6


def test_no_save_or_undo_loses_other_work(tmp_path):
    cohort = lab.Cohort.load(write_cohort(tmp_path, {"a": np.ones((96, 96), np.uint8)}))
    exported, file = qupath(feature("cancer", square(0, 0, 10), name="second opinion")), cohort["a"].corrections_path
    file.parent.mkdir()
    file.write_text(exported)
    first, second = lab.view(cohort), lab.view(tmp_path)
    for viewer, x in ((first, 20), (second, 50)):
        viewer.corrector.kind.value = "cancer"
        viewer.corrector.drawn(polygon(x, 20, 10))
        viewer.corrector.save.click()
    assert [path.read_text() for path in file.parent.glob("*.original")] == [exported]
    assert cohort["a"].classes(25, 25, 1, 1).item() == CANCER
    assert (picture(lab.view(cohort), "labels") == CANCER).sum() == 300

    first.corrector.undo.click()
    assert "would lose" in first.error.value
    second.corrector.undo.click()
    first.corrector.undo.click()
    assert file.read_text() == exported


def test_searching_keeps_the_view_and_linked_viewers_keep_the_choice(study):
    left, right = lab.compare(study).viewers
    left.fly_to("small", 16, 32, 16)
    left.search.value = "test"
    left.search.value = "mall"
    assert (left.current.name, left.canvas.map.center) == ("small", [-40, 24])
    right.picker.value = "free"
    assert (left.current.name, right.current.name, left.error.value, right.error.value) == ("free", "free", "", "")


def test_natural_keeps_a_very_rare_class(tmp_path):
    designer = lab.design(small_cohort(tmp_path), **TINY)
    designer.choose("natural")
    assert designer.mix.name == "natural"
    designer._available = {"other": 70_000, "cancer": 20, "normal": 30_000, "mixed": 0}
    designer._update = lambda: None
    designer.choose("natural")
    assert (designer.parts["cancer"].value, designer.mix.counts(100_020)["cancer"]) == (0.1, 20)
