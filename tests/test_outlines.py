import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
import tifffile
from outline_files import annotation, asap, feature, imagescope, layer, qupath, real, region, saved, square

from wsilab.core.errors import WsilabError
from wsilab.slides import outlines
from wsilab.slides.annotations import read_outlines
from wsilab.slides.outlines import UNKNOWN, UNLABELLED, Areas, class_areas

CLASSES = {"tumor": 1, "normal": 2, "blur": UNKNOWN}


def centres(count, start=0.0, step=1.0):
    return start + (np.arange(count) + 0.5) * step


def star(rng, x, y, least, most, corners=12):
    angles = (np.arange(corners) + rng.random(corners)) * 2 * np.pi / corners
    radii = rng.uniform(least, most, corners)
    return np.column_stack([x + radii * np.cos(angles), y + radii * np.sin(angles)]).tolist()


@pytest.fixture
def pixels(tmp_path):
    """Count each class's pixels for `(name, x, y, side)` squares, which must come out the same in either order."""

    def count(*squares, classes=CLASSES, cut_out=("Exclusion",)):
        masks = []
        for order in (squares, squares[::-1]):
            path = saved(tmp_path, asap(*(annotation(name, square(*place)) for name, *place in order)))
            areas = class_areas(read_outlines(path), classes, cut_out)
            masks.append(areas.at(centres(200), centres(200)))
        np.testing.assert_array_equal(*masks)
        counts = {number: (masks[0] == number).sum() for number in np.unique(masks[0]) if number != UNLABELLED}
        assert counts == {number: shape.area for number, shape in areas.geometry.items()}
        return counts

    return count


def test_no_shapes(pixels):
    assert pixels() == pixels(("Exclusion", 0, 0, 10)) == {}


def test_names_match_without_case_or_outer_spaces(pixels):
    assert pixels((" TUMOR ", 0, 0, 10), ("exclusion", 2, 2, 2)) == {1: 96}


def test_an_unmapped_name_is_refused_with_the_names_found(pixels):
    with pytest.raises(WsilabError, match=r"outlines: .*named 'Tumour' .*'Normal', 'Tumour'"):
        pixels(("Tumour", 0, 0, 10), ("Normal", 20, 0, 10))


def test_qupaths_own_classes(pixels):
    squares = [("Region*", 0, 0, 100), ("Tumor", 0, 0, 10), ("Ignore*", 2, 2, 2)]
    assert pixels(*squares) == {1: 96, UNKNOWN: 4}
    assert pixels(*squares, classes=CLASSES | {"region*": 2, "ignore*": 0}) == {0: 4, 1: 96, 2: 9900}
    assert pixels(*squares, cut_out=["Ignore*"]) == {1: 96}


def test_a_cut_out_spares_islands_at_any_depth(pixels):
    rings = [("Tumor", 0, 0, 100), ("Exclusion", 10, 10, 80), ("Tumor", 20, 20, 60), ("Exclusion", 30, 30, 40)]
    assert pixels(*rings) == {1: 100**2 - 80**2 + 60**2 - 40**2}


def test_an_island_may_stray_a_little(pixels):
    holed = [("Tumor", 0, 0, 100), ("Exclusion", 10, 10, 80)]
    assert pixels(*holed, ("Tumor", 9, 40, 20)) == {1: 3600 + 19 * 20}
    assert pixels(*holed, ("Tumor", 0, 40, 20)) == {1: 3600}


def test_a_thin_rim_is_no_island(pixels):
    assert pixels(("Tumor", 0, 0, 100), ("Exclusion", 1, 1, 98)) == {1: 396}


def test_a_shape_inside_another_wins(pixels):
    assert pixels(("Tumor", 0, 0, 30), ("Normal", 0, 0, 20), ("Tumor", 5, 5, 10)) == {1: 600, 2: 300}
    assert pixels(("Blur", 0, 0, 30), ("Tumor", 5, 5, 10)) == {1: 100, UNKNOWN: 800}


def test_any_other_overlap_is_unknown(pixels):
    assert pixels(("Tumor", 0, 0, 10), ("Normal", 5, 5, 10)) == {1: 75, 2: 75, UNKNOWN: 25}
    assert pixels(("Tumor", 0, 0, 10), ("Blur", 5, 5, 10)) == {1: 75, UNKNOWN: 100}
    assert pixels(("Tumor", 0, 0, 10), ("Normal", 0, 0, 10)) == {UNKNOWN: 100}
    assert pixels(("Tumor", 0, 0, 10), ("Tumor", 5, 5, 10)) == {1: 175}
    assert pixels(("Tumor", 0, 0, 10), ("Normal", 10, 0, 10)) == {1: 100, 2: 100}


def test_a_centre_on_an_edge_goes_right_and_down():
    areas = Areas({1: shapely.box(0.5, 0.5, 2.5, 2.5)})
    expected = np.pad(np.ones((2, 2)), (0, 2), constant_values=UNLABELLED)
    np.testing.assert_array_equal(areas.at(centres(4), centres(4)), expected)
    alone = [[areas.at(centres(1, x), centres(1, y)).item() for x in range(4)] for y in range(4)]
    np.testing.assert_array_equal(alone, expected)


@pytest.mark.parametrize("seed", range(15))
def test_three_formats_give_one_mask(tmp_path, seed):
    rng, shapes = np.random.default_rng(seed), []
    for x, y in [(50, 50), (150, 50), (50, 150), (150, 150)]:
        outer, island = rng.choice(["Tumor", "Normal"], 2).tolist()
        shapes += [(outer, star(rng, x, y, 36, 49), star(rng, x, y, 18, 28))]
        shapes += [(island, star(rng, x, y, 9, 14), star(rng, x, y, 2, 6))]
    xs, ys = centres(150, rng.uniform(-9, 9), 1.37), centres(140, rng.uniform(-9, 9), 1.37)
    expected = np.full((140, 150), UNLABELLED)
    for name, ring, hole in shapes:
        expected[shapely.contains_xy(shapely.Polygon(ring, [hole]), xs, ys[:, None])] = CLASSES[name.lower()]
    for _ in range(2):
        rng.shuffle(shapes)
        for text in (
            asap(*(annotation("Exclusion", hole) + annotation(name, ring) for name, ring, hole in shapes)),
            qupath(*(feature(*shape) for shape in shapes)),
            imagescope(*(layer(name, region(ring), region(hole, negative=True)) for name, ring, hole in shapes)),
        ):
            areas = class_areas(read_outlines(saved(tmp_path, text)), CLASSES, ["exclusion"])
            np.testing.assert_array_equal(areas.at(xs, ys), expected)


@pytest.mark.parametrize("seed", range(15))
def test_random_overlaps_follow_the_rule_pixel_by_pixel(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(outlines, "INSIDE_SHARE", 1.0)
    rng = np.random.default_rng(seed)
    names = rng.choice(list(CLASSES), 14)
    rings = [star(rng, *rng.uniform(20, 80, 2), size / 1.5, size) for size in rng.uniform(4, 45, 14)]
    polygons, xs = [shapely.Polygon(ring) for ring in rings], centres(100)
    holds = np.array([shapely.contains_xy(polygon, xs, xs[:, None]) for polygon in polygons])
    expected = np.full((100, 100), UNLABELLED)
    for name, polygon, held in zip(names, polygons, holds, strict=True):
        inner = [other is not polygon and polygon.contains(other) for other in polygons]
        claim = held & ~holds[inner].any(axis=0)
        expected[claim] = np.where(np.isin(expected[claim], [UNLABELLED, CLASSES[name]]), CLASSES[name], UNKNOWN)
    results = []
    for _ in range(2):
        text = asap(*(annotation(names[i], rings[i]) for i in rng.permutation(14)))
        results.append(class_areas(read_outlines(saved(tmp_path, text)), CLASSES))
        np.testing.assert_array_equal(results[-1].at(xs, xs), expected)
    assert results[0].geometry == results[1].geometry


def test_pieces_on_threads_equal_the_whole_of_a_ragged_outline():
    polygon = shapely.Polygon(star(np.random.default_rng(0), 256, 256, 100, 250, 71_315))
    areas, xs = Areas({1: polygon}), centres(512)
    whole = areas.at(xs, xs)
    with ThreadPoolExecutor(2) as pool:
        rows = [list(pool.map(areas.at, np.split(xs, 4), [ys] * 4)) for ys in np.split(xs, 4)]
    np.testing.assert_array_equal(np.block(rows), whole)
    np.testing.assert_array_equal(whole[::16, ::16] == 1, shapely.contains_xy(polygon, xs[::16], xs[::16, None]))


def test_camelyon16_loads_and_keeps_its_islands(tmp_path):
    islands = []
    with zipfile.ZipFile(real("camelyon16-outlines/polygons.zip")) as archive:
        assert len(archive.namelist()) == 110
        for name in archive.namelist():
            slide = json.loads(archive.read(name))
            groups = [("_0", slide["positive"]), ("_2", slide["negative"])]
            text = asap(*(annotation(group, each["vertices"]) for group, polygons in groups for each in polygons))
            found = read_outlines(saved(tmp_path, text))
            areas = class_areas(found, {"_0": 1}, ["_2"])
            assert areas.geometry[1].is_valid
            tumours, holes = ([s.geometry for s in found.shapes if s.name == group] for group in ("_0", "_2"))
            for index in shapely.STRtree(tumours).query(np.array(holes, object), predicate="contains")[1]:
                x, y = tumours[index].point_on_surface().xy
                islands.append((name, areas.at(np.array(x), np.array(y)).item()))
    assert sorted(islands) == [("Tumor_088.json", 1), ("Tumor_110.json", 1), ("Tumor_110.json", 1)]


def test_nodes_outlines_give_exactly_the_masks_cancer():
    paths = sorted(real("nodes/annotations").glob("*.xml"))
    assert len(paths) == 16
    for path in paths:
        mask = tifffile.imread(real(f"nodes/masks/{path.stem}_mask.tif"))
        areas = class_areas(read_outlines(path), {"tumor": 2}, ["exclusion"])
        assert np.array_equal(areas.at(centres(mask.shape[1]), centres(mask.shape[0])) == 2, mask == 2)
