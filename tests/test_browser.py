"""A real JupyterLab, started by `wsilab lab` and driven in Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from urllib.parse import urlparse

import psutil
import pytest
from made_up import ODD, made_up_study
from paper import CANCER
from playwright.sync_api import expect, sync_playwright

from wsilab import Cohort

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
QUIET = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="there is no Chromium on PATH")


@pytest.fixture
def address(tmp_path):
    made_up_study(tmp_path, {"balanced": [7, 7], "natural": [1, 2]})
    (tmp_path / "config").mkdir()
    careless = {"ServerApp": {"ip": "127.0.0.2"}, "IdentityProvider": {"token": ""}}
    (tmp_path / "config/jupyter_server_config.json").write_text(json.dumps(careless))
    command = [
        sys.executable,
        "-c",
        "from wsilab.cli import main; main()",
        "lab",
        "cohort",
        "--no-browser",
        "--port",
        "18888",
    ]
    homes = {name: str(tmp_path / "config") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")}
    with subprocess.Popen(
        command, cwd=tmp_path, env={**os.environ, **homes}, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url, process = re.search(r"http\S+", server.stdout.readline())[0], psutil.Process(server.pid)
            for _ in range(300):
                if listening := [tuple(one.laddr) for one in process.net_connections() if one.status == "LISTEN"]:
                    break
                time.sleep(0.2)
            assert listening == [("127.0.0.1", urlparse(url).port)]
            yield url
        finally:
            server.terminate()


def test_exploring_in_jupyterlab(address, tmp_path):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(
            viewport={"width": 1440, "height": 3600}
        )
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.on("websocket", lambda socket: asked.append(socket.url))
        assert page.request.get(address.split("/lab")[0] + "/api/contents").status == 403
        page.goto(address)
        expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible(timeout=60_000)
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        expect(page.locator(".leaflet-container")).to_have_count(4, timeout=120_000)
        viewer, designer, explorer = (
            page.locator(".jp-OutputArea-output > .wsilab").nth(number) for number in range(3)
        )
        canvas, bar = viewer.locator(".leaflet-container"), viewer.locator(".wsilab-scale")

        def click_at(x, y):
            box = canvas.bounding_box()
            page.mouse.click(box["x"] + box["width"] / 2 + x, box["y"] + box["height"] / 2 + y)

        def place():
            click_at(0, 0)
            found = viewer.get_by_text(re.compile(r"x -?\d+, y -?\d+"))
            expect(found).to_be_visible()
            return found

        # Switch slide; the 96 px slide is shown enlarged, with its centre in the middle.
        viewer.get_by_placeholder("Search slides").fill("free")
        expect(viewer).to_contain_text("Slide free: 96 x 96 px")
        expect(bar).to_have_text("50 µm")
        expect(place()).to_contain_text(re.compile(r"x 4[78], y 4[78] · labels: other"))

        scale = 2**2.25  # the largest quarter step of zoom at which it fits

        # Draw a triangle, and save it as cancer.
        viewer.get_by_title("Draw a polygon").click()
        for corner in [(-20, -20), (20, -20), (-20, 20), (-20, -20)]:
            click_at(corner[0] * scale, corner[1] * scale)
            page.wait_for_timeout(300)
        viewer.get_by_label("class").select_option("cancer")
        viewer.get_by_role("button", name="Save").click()
        expect(viewer).to_contain_text("Saved.")
        corrected = Cohort.load(tmp_path / "cohort")["free"].classes(0, 0, 96, 96) == CANCER
        assert (corrected.sum(), corrected[30, 30], corrected[60, 60]) == (pytest.approx(800, abs=45), True, False)
        click_at(-40, -40)
        expect(viewer).to_contain_text("labels: cancer")

        # Toggle a layer: its picture goes, and the other lies exactly on the slide's.
        pictures = canvas.locator("img.leaflet-image-layer")
        assert pictures.nth(0).bounding_box() == pictures.nth(1).bounding_box()
        viewer.get_by_label("labels", exact=True).uncheck()
        expect(pictures.nth(1)).to_have_js_property("naturalWidth", 1)

        # Zoom and pan.
        viewer.get_by_title("Zoom in").click()
        expect(bar).to_have_text("20 µm")
        page.wait_for_timeout(500)
        box = canvas.bounding_box()
        page.mouse.move(box["x"] + 400, box["y"] + 200)
        page.mouse.down()
        page.mouse.move(box["x"] + 240, box["y"] + 200, steps=8)
        page.wait_for_timeout(300)
        page.mouse.up()
        expect(place()).to_contain_text(re.compile(r"x 6[6-9], y 4[78]"))

        # Move a slider, and click a false positive.
        designer.get_by_role("button", name="7:1:1").click()
        expect(designer).to_contain_text("7:1:1 can fill")
        expect(explorer).to_contain_text("Worst false positives of 21")
        explorer.locator(".wsilab-over:visible").first.click()
        expect(explorer).to_contain_text("x 88, y 72 · labels: normal · errors: false positive")
        expect(explorer.locator("option:checked", has_text=ODD)).to_have_count(1)
        explorer.locator(".noUi-handle").first.press("End")
        expect(explorer).to_contain_text("No false positives")

        assert page.locator(".wsilab-error, .jp-OutputArea-output[data-mime-type*=stderr]").all_inner_texts() == []
        assert {urlparse(url).hostname for url in asked} <= {"127.0.0.1", None}
