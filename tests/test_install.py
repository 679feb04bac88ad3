"""The package as a user gets it: outside the checkout, in an inactive environment with a space in its path."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from urllib.request import urlopen

import pytest
from making import TINY, options, small_cohort
from processes import finished, read_until, started, until

ROOT = Path(__file__).parents[1]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "my env"], check=True)
    return tmp_path / "my env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def check_the_lab_opens(command, folder):
    with started([command, "lab", "--no-browser", "--port", 18988], cwd=folder) as server:
        address = re.search(r"http\S+", read_until(server, "The lab is at"))[0]

        def notebook():
            try:
                return urlopen(address.replace("lab/tree", "api/contents")).read()
            except OSError:
                return None

        assert b"wsilab.view" in until(notebook)


def test_the_wheel_runs_a_study_and_the_lab(python, tmp_path):
    """The dependencies are borrowed from our own environment, which saves minutes."""
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    pip("--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    [package] = (tmp_path / "my env").glob("**/site-packages/wsilab")
    (package.parent / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert finished([python, "-c", "import wsilab; print(wsilab.__path__[0])"], cwd=tmp_path).strip() == str(package)
    command, cohort = python.with_name("wsilab"), small_cohort(tmp_path / "slides")
    one_run = ["--distribution", "natural", "--seeds", 1, *options(TINY)]
    finished([command, "study", cohort, "--out", "study", *one_run], cwd=tmp_path)
    assert "Only natural has run" in (tmp_path / "study/report.html").read_text(encoding="utf-8")
    check_the_lab_opens(command, tmp_path)


@pytest.mark.slow
def test_from_git_with_the_newest_dependencies(python, tmp_path):
    pip("--python", python, "install", f"git+{ROOT.as_uri()}")
    assert "On generated slides" in finished([python.with_name("wsilab"), "demo"], cwd=tmp_path)
    check_the_lab_opens(python.with_name("wsilab"), tmp_path)
