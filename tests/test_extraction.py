import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from making import CLASS_OF_VALUE, blobs, noise, write_cohort, write_png, write_tiff, wsilab
from outline_files import feature, qupath, square
from scipy import ndimage

from wsilab import Cohort, WsilabError
from wsilab.patches.index import Grid
from wsilab.patches.sources import folder_source
from wsilab.patches.windows import annotated_cells, extract_windows


def windows_of(path, size, stride=None, shortcut=False, downsample=1):
    cohort = Cohort.load(path)
    table = extract_windows(cohort, Grid(size=size, stride=stride or size), cohort.scale(downsample), shortcut)
    return sorted(map(tuple, table[["class", "x", "y"]].to_numpy().tolist()))


def outlined(folder, *features, size=(700, 600)):
    write_tiff(folder / "a.tif", noise(*size), mpp=0.5)
    (folder / "a.geojson").write_text(qupath(*features))
    (folder / "slides.csv").write_text("slide,labels,patient\na.tif,a.geojson,007")
    (folder / "cohort.yaml").write_text("slides: slides.csv\nclasses: {Tumour: T, 'fat/blood': F, Stroma: S}")
    return folder


@given(st.integers(0, 999), st.integers(4, 40), st.integers(5, 40), st.booleans())
def test_windows_of_a_mask_equal_a_naive_sweep(tmp_path_factory, seed, size, stride, shortcut):
    mask, expected = blobs(130, 560, seed, (0, 1, 2, 9), side=17), []
    for number, name in enumerate(["other", "cancer", "normal"]):
        pieces = np.pad(ndimage.label(CLASS_OF_VALUE[mask] == number)[0], (0, size))
        for piece, (rows, columns) in enumerate(ndimage.find_objects(pieces), 1):
            for y in range(rows.start, rows.stop, stride):
                for x in range(columns.start, columns.stop, stride):
                    inside = pieces[y : y + size, x : x + size] == piece
                    if inside[size // 2, size // 2] if shortcut else inside.mean() > 0.5:
                        expected.append((name, x, y))
    assert windows_of(write_cohort(tmp_path_factory.mktemp("c"), {"a": mask}), size, stride, shortcut) == sorted(
        expected
    )


def test_windows_of_a_freehand_outline_go_by_its_exact_area(tmp_path):
    turn = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    ring = (np.c_[np.cos(turn), np.sin(turn)] * (200 + 60 * np.sin(5 * turn))[:, None] + 310.3).tolist()
    hole = square(250, 250, 90)
    shape = shapely.Polygon(ring, [hole])
    left, top = map(int, shape.bounds[:2])
    boxes = {(x, y): shapely.box(x, y, x + 48, y + 48) for x in range(left, 700, 48) for y in range(top, 600, 48)}
    expected = [("Tumour", *corner) for corner, box in boxes.items() if shape.intersection(box).area > 48 * 24]
    assert windows_of(outlined(tmp_path, feature("T", ring, hole)), 48) == sorted(expected)


@pytest.mark.parametrize(("width", "lefts"), [(96, [10]), (97, [10, 74]), (32, []), (33, [10])])
def test_a_window_exactly_half_inside_is_left_out(tmp_path, width, lefts):
    mask = np.full((100, 200), 9, np.uint8)
    mask[20:84, 10 : 10 + width] = 2
    outline = feature("T", [(10, 20), (10 + width, 20), (10 + width, 84), (10, 84)])
    for path in (write_cohort(tmp_path / "mask", {"a": mask}), outlined(tmp_path, outline)):
        assert [window[1:] for window in windows_of(path, 64)] == [(left, 20) for left in lefts]


def test_each_area_has_its_own_corner_in_level_0_pixels(tmp_path):
    path = outlined(tmp_path, feature("T", square(30, 50, 128)), feature("T", square(302, 78, 128)))
    assert windows_of(path, 64, downsample=2) == [("Tumour", 30, 50), ("Tumour", 302, 78)]
    cohort = Cohort.load(path)
    assert annotated_cells(cohort, 64, cohort.scale(1))[["x", "y"]].to_numpy().tolist() == [
        [0, 64],
        [64, 64],
        [320, 64],
        [384, 64],
        [64, 128],
        [320, 128],
        [384, 128],
    ]


def test_extract_writes_the_slides_own_pixels_and_reads_them_back(tmp_path):
    path, out = (
        outlined(tmp_path, feature("T", square(30, 50, 300)), feature("F", square(400, 9, 256))),
        tmp_path / "out",
    )
    assert wsilab("extract", path, "--out", out).status == 0
    assert [len(list(folder.iterdir())) for folder in sorted((out / "a").iterdir())] == [0, 1, 1]
    assert np.array_equal(tifffile.imread(out / "a/Tumour/30_50.tif"), noise(700, 600)[50:306, 30:286])
    assert all((out / file).exists() for file in pd.read_csv(out / "patches.csv")["file"])

    source = folder_source(out)
    assert (source.classes, source.scale.mpp, source.size) == (("Tumour", "fat/blood", "Stroma"), 0.5, 256)
    assert source.patches[["patient", "class"]].to_numpy().tolist() == [["007", "Tumour"], ["007", "fat/blood"]]
    (out / "a/Tumour/30_50.tif").unlink()
    assert "left as it is" in wsilab("extract", path, "--out", out).err
    assert not (out / "a/Tumour/30_50.tif").exists()
    assert "would mix" in wsilab("extract", path, "--out", out, "--size", 128).err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a/x/1.png", "y/2.png"], "must hold all its patches as"),
        (["train/a/x/1.png", "test/a/x/2.png"], "'a' has patches in"),
        (["x/1.png", "y/wide.png"], "squares of one size"),
        (["x/1.png", "y/broken.png"], r"broken\.png is damaged"),
        (["1.png"], "no TIFF, PNG or JPEG patches in folders"),
    ],
)
def test_patch_folders_that_are_refused(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_png(tmp_path / name, noise(17 if "wide" in name else 16, 16))
        if "broken" in name:
            (tmp_path / name).write_text("no picture")
    with pytest.raises(WsilabError, match=message):
        folder_source(tmp_path)
