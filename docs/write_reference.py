"""Write `reference.md` from the commands' help and the docstrings. `make export` runs this."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click

import wsilab
from wsilab.cli import app

OPENING = """# Reference

This page is generated from the code.

| For | See |
|---|---|
| Settings | [A study's](studies.md#settings), [a classifier's](classifier.md#settings) |
| Files that you write | [`cohort.yaml`](slides.md#cohortyaml), [the table](slides.md#the-table), [outlines](outlines.md) |
| Files that wsilab writes | [A study's](studies.md#files), [a classifier's](classifier.md#files), [predictions](studies.md#using-a-model) |
| Environment variables | [`WSILAB_CACHE`](slides.md#the-cache), [`WSILAB_THREADS`](clusters.md#several-runs-at-once) |

## Commands

`COHORT` is a `cohort.yaml` or its folder, and `MODEL` a `model.keras`. The exit status is 1 for a problem with files or settings, 2 for a
wrong option, and 130 after Ctrl-C."""  # noqa: E501


def _entry(name: str, thing: object) -> str:
    parameters = inspect.signature(thing).parameters.values() if callable(thing) else ()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    text = re.sub(r"\s+", " ", inspect.getdoc(thing) or "")
    return f"- `{name}{inspect.Signature(bare) if callable(thing) else ''}`: {text}"


def _parts() -> Iterator[str]:
    yield OPENING
    for name, command in app.commands.items():
        context = click.Context(command, info_name=f"wsilab {name}", terminal_width=110, show_default=True)
        context.help_option_names = []
        yield f"### {name}\n\n```text\n{command.get_help(context)}\n```"
    yield "## Python\n\nA problem with your files or settings raises `wsilab.WsilabError`."
    things = {name: getattr(wsilab, name) for name in wsilab.__all__}
    yield "\n".join(_entry(f"wsilab.{name}", one) for name, one in things.items() if inspect.isfunction(one))
    for kind in (wsilab.Slide, wsilab.Cohort, wsilab.Model):
        members = {name: one for name, one in inspect.getmembers(kind) if name in PUBLIC[kind.__name__]}
        yield f"### {kind.__name__}\n\n{inspect.getdoc(kind)}"
        yield "\n".join(_entry(name.replace("__init__", kind.__name__), one) for name, one in members.items())


PUBLIC = {
    "Slide": {"__init__", "read", "patches", "overview", "size_at"},
    "Cohort": {"load", "only", "mpp"},
    "Model": {"predict", "map", "save", "fingerprint"},
}
PAGE = Path(__file__).with_name("reference.md")


def reference() -> str:
    """Return the page's text."""
    return "\n\n".join(part.removesuffix("\n") for part in _parts()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
