"""Writers of small outline files, and the way to the real ones."""

import json
import os
from pathlib import Path

import pytest


def real(relative):
    if not os.environ.get("WSILAB_TEST_DATA"):
        pytest.skip("WSILAB_TEST_DATA is not set")
    return Path(os.environ["WSILAB_TEST_DATA"]) / relative


def box(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def square(x, y, side):
    return [(x, y), (x + side, y), (x + side, y + side), (x, y + side)]


def annotation(group, ring, kind="Polygon"):
    vertices = "".join(f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>\n' for order, (x, y) in enumerate(ring))
    head = f'<Annotation Name="A" Type="{kind}" PartOfGroup="{group}">'
    return f"{head}<Coordinates>{vertices}</Coordinates></Annotation>"


def asap(*annotations):
    body = "".join(annotations)
    return f'<?xml version="1.0"?>\n<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>'


def attributes(named):
    return "<Attributes>" + "".join(f'<Attribute Name="{n}" Value="{v}"/>' for n, v in named.items()) + "</Attributes>"


def region(ring, kind=0, *, negative=False, text="", values=()):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>\n' for x, y in ring)
    head = f'<Region Type="{kind}" Text="{text}" NegativeROA="{negative:d}">{attributes(dict(enumerate(values, 1)))}'
    return f"{head}<Vertices>{vertices}</Vertices></Region>"


def layer(name, *regions, colour=65280, attribute=("Description", "")):
    head = f'<Annotation Name="{name}" LineColor="{colour}">{attributes(dict([attribute]))}'
    return f"{head}<Regions>{''.join(regions)}</Regions></Annotation>"


def imagescope(*layers):
    return f"<Annotations>{''.join(layers)}</Annotations>"


def feature(label, *rings, **properties):
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in rings]}
    if label:
        properties["classification"] = {"name": label}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def qupath(*features):
    return json.dumps({"type": "FeatureCollection", "features": features})


def saved(folder, content):
    """Write a file with no suffix, so that only its content can say what it is."""
    path = folder / "outlines"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
