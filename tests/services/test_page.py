"""`--html`, in Chromium."""

import shutil
from pathlib import Path

import pytest

import jshard.models
from tests.released.surface import run

pytestmark = pytest.mark.services
NAME = "<img src=x onerror=alert(1)>&amp;"


def test_the_page_draws_everything_fetches_nothing_and_keeps_names_as_text(monkeypatch):
    from playwright.sync_api import sync_playwright

    jshard.models.export(jshard.models.create("llama-tiny", layers=1), NAME)
    flags = "--hardware h100 --devices 2 --batch 2 --seq 128 --shortlist 0 --tokens 1T --price 2"
    run(f"jshard plan --auto {flags} --html page.html", arguments=["--model", f"./{NAME}"])
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # Chromium has its own allocator.
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, asked = browser.new_page(offline=True), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(Path("page.html").resolve().as_uri())
        assert len(asked) == 1
        assert NAME in page.locator("h1").text_content()
        assert page.locator("img, script").count() == 0
        parts = page.locator("h2").evaluate_all("all => all.map(x => x.id)")
        assert parts[:5] == ["mesh", "memory", "timeline", "findings", "layouts"]
        assert "GPU-hours" in page.locator("body").text_content()
        assert page.locator("polygon").count() >= 3
        assert page.get_by_label("compute").locator("path").bounding_box()["width"] > 500
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        browser.close()
