import json
import random
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
import tifffile
from outline_files import annotation, asap, feature, imagescope, layer, qupath, real, region, saved, square

import wsilab
from wsilab.core.errors import WsilabError
from wsilab.labels import formats
from wsilab.labels.outlines import class_areas
from wsilab.labels.shapes import read_annotations, read_outlines

TEN = square(0, 0, 10)
FORMATS_WE_READ = "ASAP XML, QuPath GeoJSON or ImageScope XML"
SAMPLES = {
    "asap": asap(annotation("Tumor", TEN), annotation("Hole", square(2, 2, 3)), annotation("a", [(1, 1)], "Dot")),
    "qupath": qupath(feature("Tumor", TEN, square(2, 2, 3)), feature("a", TEN, objectType="cell")),
    "imagescope": imagescope(layer("Tumor", region(TEN), region([(2, 2), (6, 5)], 2, negative=True))),
}


@pytest.fixture
def areas(tmp_path):
    return lambda content: {name: shape.area for name, shape in read_annotations(saved(tmp_path, content)).items()}


@pytest.mark.parametrize(
    ("ring", "area"),
    [
        ([(0, 0), (10, 10), (10, 0), (0, 10)], 50),
        (TEN * 2, 100),
        ([(0, 0), (10, 0), (10, 6), (4, 6), (4, 4), (6, 4), (6, 10), (0, 10)], 84),
        ([(0, 0), (10, 0), (30, 0), (10, 0), (10, 10), (0, 10)], 100),
    ],
    ids=["figure of eight", "traced twice", "inner loop", "spike"],
)
def test_repair_keeps_every_lobe(areas, ring, area):
    for text in (asap(annotation("a", ring)), qupath(feature("a", ring)), imagescope(layer("a", region(ring)))):
        assert areas(text) == {"a": area}


def test_asap_vertices_follow_their_order_attribute(areas):
    corners = [(0, 0, 0), (10, 10, 10), (2, 10, 0), (11, 0, 10)]
    vertices = "".join(f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, x, y in corners)
    assert areas(asap(annotation("a", []).replace("<Coordinates>", "<Coordinates>" + vertices))) == {"a": 100}


def test_asap_types(tmp_path):
    kinds = ["Polygon", "Rectangle", "Spline", "Dot", "PointSet", "Measurement"]
    text = asap(*(annotation(kind, TEN, kind) for kind in kinds), annotation("None", TEN), annotation("a", TEN[:2]))
    outlines = read_outlines(saved(tmp_path, text))
    assert outlines.names == ("Polygon", "Rectangle", "Spline", "unclassified")
    assert {shape.geometry.area for shape in outlines.shapes} == {100}
    assert outlines.skipped == {"empty": 1, "lines": 1, "points": 2}


def test_decimal_commas(areas):
    ring = [("0", "0"), ("2,5", "0"), ("2,5", "4,0"), ("0", "4")]
    assert areas(asap(annotation("a", ring))) == areas(imagescope(layer("a", region(ring)))) == {"a": 10}


def test_spellings_merge_in_any_order(areas):
    shapes = [annotation(name, square(20 * i, 0, 10)) for i, name in enumerate(["tumor", " Tumor ", "Tumor"])]
    assert areas(asap(*shapes)) == areas(asap(*shapes[::-1])) == {"Tumor": 300}


def test_geojson_containers(areas):
    one = feature("a", TEN)
    assert areas(qupath(one)) == areas(json.dumps([one])) == areas(json.dumps(one)) == {"a": 100}
    assert areas(json.dumps(one["geometry"])) == {"unclassified": 100}
    root = {"type": "Feature", "geometry": None, "properties": {"objectType": "root", "childObjects": [one]}}
    assert areas(qupath(root)) == {"a": 100}
    assert areas(qupath()) == areas(asap()) == areas(imagescope(layer("a"))) == {}


def test_geojson_holes_are_of_their_own_polygon(areas):
    holed, cover = feature("a", TEN, square(2, 2, 4)), feature("a", square(0, 0, 4))
    assert areas(qupath(holed)) == {"a": 84}
    parts = [holed["geometry"]["coordinates"], cover["geometry"]["coordinates"]]
    assert areas(qupath(holed, cover)) == {"a": 88}
    assert areas(json.dumps({"type": "MultiPolygon", "coordinates": parts})) == {"unclassified": 88}


@pytest.mark.parametrize(
    ("properties", "name"),
    [
        ({"classification": {"name": "Tumor"}, "name": "first"}, "Tumor"),
        ({"classification": {"names": ["Tumor", "Positive"]}}, "Tumor: Positive"),
        ({"classification": None, "name": "first"}, "first"),
        ({}, "unclassified"),
        (None, "unclassified"),
    ],
)
def test_geojson_class(areas, properties, name):
    assert areas(qupath(feature("", TEN) | {"properties": properties})) == {name: 100}


def test_geojson_skips_what_is_no_outline(tmp_path):
    cells = [feature("a", TEN, objectType="cell"), feature("a", TEN, object_type="detection")]
    cells.append(feature("a", TEN) | {"id": "PathCellObject"})
    parts = [{"type": "Point", "coordinates": [1, 1]}, {"type": "LineString", "coordinates": TEN}]
    mixed = feature("b", TEN)
    mixed["geometry"] = {"type": "GeometryCollection", "geometries": [*parts, mixed["geometry"]]}
    outlines = read_outlines(saved(tmp_path, qupath(*cells, mixed)))
    assert (outlines.names, outlines.skipped) == (("b",), {"detections": 3, "lines": 1, "points": 1})


@pytest.mark.parametrize("kind", SAMPLES)
def test_only_qupath_counts_from_the_scanned_area(tmp_path, kind):
    path, slide = saved(tmp_path, SAMPLES[kind]), SimpleNamespace(origin=(100, 200))
    assert read_annotations(path, slide)["Tumor"].bounds[:2] == ((100, 200) if kind == "qupath" else (0, 0))
    assert read_annotations(path, slide, origin=(0, 0))["Tumor"].bounds[:2] == (0, 0)


def test_slide_may_be_a_path(tmp_path):
    tifffile.imwrite(tmp_path / "slide.tif", np.zeros((32, 32, 3), np.uint8))
    path = str(saved(tmp_path, SAMPLES["qupath"]))
    assert wsilab.read_annotations(path, tmp_path / "slide.tif")["Tumor"].bounds == (0, 0, 10, 10)
    with pytest.raises(WsilabError, match=r"lost\.tif"):
        wsilab.read_annotations(path, tmp_path / "lost.tif")


def test_imagescope_types(tmp_path):
    diamond = [(5, 0), (10, 5), (5, 10), (0, 5)]
    regions = [region(diamond, 1), region([(400, 200), (0, 0)], 2), region(TEN[:2], 3), region(TEN[:2], 4)]
    outlines = read_outlines(saved(tmp_path, imagescope(layer("a", *regions))))
    assert [shape.geometry.area for shape in outlines.shapes] == pytest.approx([50, np.pi * 200 * 100], rel=1e-4)
    assert outlines.skipped == {"lines": 2}


def test_imagescope_names(areas):
    layers = [layer("Layer", region(TEN, text="x")), layer("", region(TEN, text="Text"), region(TEN), colour=0x0180FF)]
    assert set(areas(imagescope(*layers))) == {"Layer", "Text", "#ff8001"}


def test_imagescope_cuts_out_within_a_layer_and_spares_islands(areas):
    first = layer("a", region(square(2, 2, 6), negative=True), region(TEN), region(square(4, 4, 2)))
    assert areas(imagescope(first, layer("b", region(TEN)))) == {"a": 68, "b": 100}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_files_saved_on_windows(areas, kind, encoding):
    assert areas(SAMPLES[kind].replace("\n", "\r\n").encode(encoding)) == areas(SAMPLES[kind])


@pytest.mark.parametrize(
    "content",
    [
        "<annotations><ndpviewstate id='1'/></annotations>",
        imagescope(layer("a", '<Region Type="Polygon"><Vertices><V X="1" Y="1"/></Vertices></Region>')),
        "<session><image/></session>",
        '{"name": "a", "elements": []}',
        '[{"annotation": {"elements": []}}]',
        "x,y\n1,2\n",
        b"\x89PNG\r\n",
    ],
    ids=["NDPA", "HALO", "Sedeen", "DSA", "DSA list", "CSV", "PNG"],
)
def test_other_formats_are_refused(areas, content):
    with pytest.raises(WsilabError, match=f"outlines: .*{FORMATS_WE_READ}"):
        areas(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (SAMPLES["asap"][:-30], "XML is damaged or cut short"),
        (SAMPLES["qupath"][:-30], "JSON is damaged or cut short"),
        (asap(annotation("a", [("", 1), *TEN])), "annotation 1 .* not two numbers"),
        (asap(annotation("a", [("nan", 1), *TEN])), "missing or past"),
        (asap(annotation("a", TEN, "Blob")), "unknown Type 'blob'"),
        (imagescope(layer("a", region(TEN, 9))), "unknown Type '9'"),
        (qupath(feature("a", [(1e300, 1), *TEN])), "past 100,000,000 px"),
        (json.dumps({"type": "Polygon", "coordinates": TEN}), "not a list of two numbers"),
        (SAMPLES["qupath"].replace("Polygon", "polygon"), "'polygon' is not a GeoJSON type"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><ASAP_Annotations Name="&b;"/>', "entities"),
        ('<!DOCTYPE a SYSTEM "beside.dtd"><ASAP_Annotations/>', "entities"),
        ("<a>" * 65 + "</a>" * 65, "64 levels"),
        ("[" * 65 + "]" * 65, "64 levels"),
        ("[" * 100_000, "64 levels"),
        ("[" + "[1,1]," * 2_000_000, "2,000,000 vertices"),
        ("<a>" + "<Vertex/>" * 2_000_000, "2,000,000 vertices"),
        (asap(annotation("a", np.random.default_rng(0).uniform(0, 999, (20_000, 2)))), "more than 10,000 times"),
    ],
    ids=lambda value: value[:24],
)
def test_refusals_name_the_cause(areas, content, cause):
    with pytest.raises(WsilabError, match=f"outlines: .*{cause}"):
        areas(content)


def test_ellipses_count_towards_the_vertex_limit(areas, monkeypatch):
    monkeypatch.setattr(formats, "MAX_VERTICES", 100)
    with pytest.raises(WsilabError, match="100 vertices"):
        areas(imagescope(layer("a", region([(0, 0), (900, 900)], 2))))


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(WsilabError, match="no such file"):
        read_outlines(tmp_path / "big.xml")
    with (tmp_path / "big.xml").open("wb") as file:
        file.truncate(formats.MAX_FILE_BYTES + 1)
    with pytest.raises(WsilabError, match="256 MiB"):
        read_outlines(tmp_path / "big.xml")


@pytest.mark.parametrize("kind", SAMPLES)
def test_mutated_files_are_read_or_refused(tmp_path, kind):
    rng, outcomes = random.Random(0), set()
    tokens = re.findall(r'"[^"]*"|\[[\d, ]*\]|\w+|.', SAMPLES[kind], re.DOTALL)
    junk = ["null", "[]", "{}", '""', "7", '"7"', '"-3"', "1e999", '"inf"', "[[1]]", "[1, [2]]", "9" * 400, "\0", "é"]
    for _ in range(1000):
        mutant = list(tokens)
        for _ in range(rng.randint(1, 2)):
            mutant[rng.randrange(len(mutant))] = rng.choice(rng.choice([junk, junk, tokens, [""]]))
        try:
            outlines = read_outlines(saved(tmp_path, "".join(mutant)))
        except WsilabError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        assert all(shape.geometry.is_valid and shape.geometry.area for shape in outlines.shapes)
        class_areas(outlines, {name: number for number, name in enumerate(outlines.names)})
    assert outcomes == {"read", "refused"}


REAL_FILES = {
    "asap/CMU-1_detection.xml": (("benign", "malignant"), {"points": 1}),
    "asap/CMU-1_segmentation.xml": (("benign", "malignant"), {}),
    "asap/asap-pointset.xml": ((), {"points": 1}),
    "asap/asap1.xml": (("unclassified",), {"lines": 1, "points": 1}),
    "asap/patient_004_node_4.xml": (("Tumor",), {}),
    "dsa/sample.anot": None,
    "imagescope/TCGA-EJ-5519-01Z-00-DX1.xml": (("#00ff00", "#ff0000", "#00ffff"), {}),
    "qupath/TCGA-EJ-5519-01Z-00-DX1.json": (("Negative", "Other", "Tumor"), {}),
    "qupath/holed.geojson": (("unclassified",), {}),
    "qupath/qupath-ellipse.json": (("ellipse",), {}),
    "qupath/qupath-line.json": ((), {"lines": 1}),
    "qupath/qupath-multipoint.json": ((), {"points": 1}),
    "qupath/qupath05.geojson": (("I", "UT"), {}),
    "qupath/test_cell_detections.geojson": ((), {"detections": 2}),
    "sedeen/sedeen1.xml": None,
}


@pytest.mark.parametrize(("name", "expected"), REAL_FILES.items())
def test_real_files(name, expected):
    path = real("formats/annotations") / name
    if expected is None:
        with pytest.raises(WsilabError, match=FORMATS_WE_READ):
            read_outlines(path)
    else:
        outlines = read_outlines(path)
        assert (set(outlines.names), outlines.skipped) == (set(expected[0]), expected[1])


def test_real_imagescope_areas_match_its_own():
    path = real("formats/annotations/imagescope/TCGA-EJ-5519-01Z-00-DX1.xml")
    stated = [float(element.get("Area")) for element in ElementTree.parse(path).iter("Region")]
    as_drawn = [shapely.Polygon(drawn.rings[0]).area for drawn in formats.read_drawn(path)[1]]
    assert as_drawn == pytest.approx(stated, abs=0.1)
    # ImageScope subtracts the small lobes of a ring that crosses itself, and we keep them.
    assert shapely.area([shape.geometry for shape in read_outlines(path).shapes]) == pytest.approx(stated, rel=0.01)
