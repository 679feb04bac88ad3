import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
import tifffile
from outline_files import annotation, asap, feature, imagescope, layer, qupath, real, region, saved, square

from wsilab.core.errors import WsilabError
from wsilab.labels.outlines import UNKNOWN, UNLABELLED, Areas, class_areas, disjoint
from wsilab.labels.shapes import read_outlines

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
    assert pixels(*holed, ("Tumor", 6, 40, 10)) == {1: 3600 + 6 * 10}
    assert pixels(*holed, ("Tumor", 0, 40, 20)) == {1: 3600}


def test_a_cut_out_that_is_no_hole_cuts_a_smaller_shape(pixels):
    assert pixels(("Exclusion", 10, 10, 80), ("Tumor", 6, 40, 10)) == {1: 40}


def test_a_thin_rim_is_no_island(pixels):
    assert pixels(("Tumor", 0, 0, 100), ("Exclusion", 1, 1, 98)) == {1: 396}


def test_a_shape_inside_another_wins(pixels):
    assert pixels(("Tumor", 0, 0, 30), ("Normal", 0, 0, 20), ("Tumor", 5, 5, 10)) == {1: 600, 2: 300}
    assert pixels(("Blur", 0, 0, 30), ("Tumor", 5, 5, 10)) == {1: 100, UNKNOWN: 800}


@pytest.mark.parametrize("over", [1, 2, 10, 24])
@pytest.mark.parametrize(("larger", "number"), [("Normal", 2), ("Blur", UNKNOWN)])
def test_a_smaller_shape_mostly_inside_wins_all_of_itself(pixels, larger, number, over):
    shapes = [(larger, 50, 50, 100), ("Tumor", 50 - over, 60, 50)]
    assert pixels(*shapes) == {1: 2500, number: 10_000 - (50 - over) * 50}


def test_a_tumour_that_fills_most_of_its_tissue_may_overhang(pixels):
    assert pixels(("Normal", 10, 10, 100), ("Tumor", 8, 10, 90)) == {1: 8100, 2: 10_000 - 88 * 90}


def test_half_inside_is_not_mostly(pixels):
    assert pixels(("Normal", 50, 50, 100), ("Tumor", 40, 60, 20)) == {1: 200, 2: 9800, UNKNOWN: 200}


def test_nearly_identical_shapes_disagree(pixels):
    assert pixels(("Normal", 10, 10, 100), ("Tumor", 12, 12, 99)) == {1: 197, 2: 396, UNKNOWN: 98 * 98}
    assert pixels(("Normal", 10, 10, 100), ("Tumor", 11, 11, 98)) == {1: 98 * 98, 2: 396}


def test_a_sliver_left_by_rounding_wins_nothing():
    """If it did, the fingerprints that studies hold of saved corrections would change."""
    areas, _ = disjoint([shapely.box(0, 0, 10, 10), shapely.box(-1e-9, 2, 3e-9, 3)], [2, 1])
    assert areas[1].bounds == (-1e-9, 2, 0, 3)


def test_the_smallest_of_a_chain_wins(pixels):
    chain = [("Normal", 20, 20, 100), ("Tumor", 10, 30, 50), ("Stroma", 6, 40, 20)]
    assert pixels(*chain, classes=CLASSES | {"stroma": 0}) == {0: 400, 1: 2500 - 16 * 20, 2: 10_000 - 40 * 50}
    assert pixels(*chain[:2], ("Normal", 6, 40, 20)) == {1: 2500 - 16 * 20, 2: 10_000 - 40 * 50 + 400}
    assert pixels(*chain[:2], ("Blur", 6, 40, 20)) == {1: 2500 - 16 * 20, 2: 10_000 - 40 * 50, UNKNOWN: 400}


@pytest.mark.parametrize("left", [70, 72, 76])
@pytest.mark.parametrize("second", ["Normal", "Blur"])
def test_a_shape_across_two_larger_ones_wins(pixels, second, left):
    found = pixels(("Normal", 0, 0, 80), (second, 80, 0, 80), ("Tumor", left, 10, 20))
    assert (found[1], sum(found.values())) == (400, 2 * 6400)


def test_an_outline_round_both_does_not_settle_a_dispute(pixels):
    shapes = [("Normal", 0, 0, 100), ("Tumor", 10, 10, 40), ("Stroma", 45, 20, 20)]
    assert pixels(*shapes, classes=CLASSES | {"stroma": 0}) == {0: 300, 1: 1500, 2: 8100, UNKNOWN: 100}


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
def test_random_overlaps_follow_the_rule_pixel_by_pixel(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(list(CLASSES), 14)
    rings = [star(rng, *rng.uniform(20, 80, 2), size / 1.5, size) for size in rng.uniform(4, 45, 14)]
    polygons, xs = [shapely.Polygon(ring) for ring in rings], centres(100)
    holds = np.array([shapely.contains_xy(polygon, xs, xs[:, None]) for polygon in polygons])
    expected = np.full((100, 100), UNLABELLED)

    def wins(one, other):
        small, large = polygons[one], polygons[other]
        if names[one] == names[other] or small.area >= large.area:
            return False
        if small.area > 0.9 * large.area:
            return (small & large).area >= 0.99 * small.area
        beside = [
            third
            for name, third in zip(names, polygons, strict=True)
            if name != names[one] and small.area <= 0.9 * third.area and (large & third).area <= large.area / 2
        ]
        return (small & shapely.union_all([large, *beside])).area > small.area / 2

    for place, (name, held) in enumerate(zip(names, holds, strict=True)):
        inner = [wins(other, place) for other in range(14)]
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
