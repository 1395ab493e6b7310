"""The manual as a site, opened from the disk in a real browser."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIRST_RESULTS = {
    "n_samples": "scale.html#choose-n_samples",
    "abstain": "decisions.html#abstain",
    "install": "index.html#install",
}


def test_every_page_is_in_the_navigation():
    listed = set(re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M))
    pages = (ROOT / "docs").rglob("*.md")
    assert listed == {page.relative_to(ROOT / "docs").as_posix() for page in pages}


def test_the_site_needs_no_server_and_no_network(browser, tmp_path):
    pytest.importorskip("zensical", reason="needs the `docs` extra")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for name in ("CHANGELOG.md", "mkdocs.yml"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("benchmarks", "linlap", "recipes", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    subprocess.run([sys.executable, "-m", "zensical", "build"], cwd=tmp_path, check=True)
    site = tmp_path / "site"

    entries = json.loads((site / "search.json").read_text("utf-8"))["items"]
    names = [entry for entry in entries if entry["location"].startswith("reference.html#")]
    assert len(names) > 100
    assert [entry["location"] for entry in names if "<p>" not in entry["text"]] == []

    page, asked = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto((site / "method.html").as_uri())
    assert page.locator("math").count() > 50
    for title, scheme in (("Switch to light", "default"), ("Switch to dark", "slate")):
        page.locator(f"label[title='{title}']").click()
        page.wait_for_selector(f"body[data-md-color-scheme={scheme}]")

    page.locator(".md-search__button").first.click()
    for words, expected in FIRST_RESULTS.items():
        page.get_by_placeholder("Search").fill(words)
        links = page.locator(f"ol a[href*='h={words}']")
        links.first.wait_for()
        found = [re.sub(r".*/|\?h=\w+", "", x.get_attribute("href")) for x in links.all()[:3]]
        assert expected in found
    assert all(address.startswith("file:") for address in asked)
