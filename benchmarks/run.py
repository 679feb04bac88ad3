"""Run the benchmarks that are named, or all of them: python benchmarks/run.py [NAME]..."""

import sys
from importlib import import_module
from pathlib import Path

from wsilab.core.machine import has_bfloat16, own_process, processor, threads

HOMES = {
    **dict.fromkeys(["overlapping", "misaligned", "shuffled", "index", "extract"], "reading"),
    **dict.fromkeys(["segment", "classify", "training", "compact_training", "fixed_cost", "learning"], "networks"),
    **dict.fromkeys(["formats", "many_slides", "huge_slide", "full_resolution", "many_runs"], "wide"),
    "widgets": "lab",
    "coverage": "coverage",
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(HOMES):
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {', '.join(HOMES)}.")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for their ways of making slides
    from making_slides import make_slides, real_data
    from racing import FOLDER

    own_process()  # as the commands do
    texture = "real" if real_data("breast") else "generated"
    print(f"{processor()}, {threads()} threads, {'with' if has_bfloat16() else 'no'} bfloat16; {texture} texture")
    make_slides(FOLDER)
    for name in sys.argv[1:] or HOMES:
        getattr(import_module(HOMES[name]), name)()
