"""The example page in headless Chromium, whose WebGPU is SwiftShader."""

import functools
import http.server
import re
import shutil
import threading

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support.backends import require_device
from support.bundles import build
from support.tools import ROOT, tool

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("chromium")]

# The browser itself may reach nothing but loopback, whatever the page does.
LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
RED = "(canvas) => canvas.getContext('2d').getImageData(0, 0, 400, 300).data.filter((_, at) => at % 4 == 0).join()"


def steps_in_numpy(left, top, pitch):
    rows, columns = np.indices((300, 400), np.float32)
    a, c = columns * pitch + left, rows * pitch + top
    x, y, steps = np.zeros_like(a), np.zeros_like(a), np.zeros(a.shape, int)
    for _ in range(255):
        inside = x * x + y * y <= 4
        x, y = np.where(inside, x * x - y * y + a, x), np.where(inside, x * y * 2 + c, y)
        steps += inside
    return steps


@pytest.fixture
def site(tmp_path):
    example = ROOT / "examples/web"
    shutil.copy(example / "index.html", tmp_path)
    for device in (require_device("wasm"), "webgpu"):
        build(tmp_path / device, example / "mandelbrot.chx", "--device", device)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_both_devices_draw_numpys_picture(site):
    flags = [*LOOPBACK_ONLY, *SOFTWARE_WEBGPU]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=tool("chromium"), args=flags).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))

        def assert_shown(steps):
            for device in ("wasm", "webgpu"):
                caption = re.compile(f"{device}: {steps.sum()} steps in")
                expect(page.locator(f"#{device} figcaption")).to_have_text(caption, timeout=120_000)
                red = np.array(page.locator(f"#{device} canvas").evaluate(RED).split(","), int)
                assert (red.reshape(steps.shape) == steps % 255).all()

        page.goto(site)
        assert_shown(steps_in_numpy(-2.25, -1.171875, 1 / 128))
        page.locator("#wasm canvas").click(position={"x": 32, "y": 22})
        assert_shown(steps_in_numpy(-2 - 200 / 256, -1 - 150 / 256, 1 / 256))
        assert faults == []
