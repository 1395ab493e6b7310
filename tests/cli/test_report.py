"""The HTML report in a real browser, as a phone and a desktop show it."""

import torch

import linlap
from linlap.cli.report import write_report

import trained

LAYOUT = """() => ({
    window: innerWidth,
    page: document.documentElement.scrollWidth,
    scrolling: [...document.querySelectorAll(".table")].map(x => x.scrollWidth > x.clientWidth),
    columns: new Set([...document.images].map(x => x.offsetLeft)).size,
    drawn: [...document.images].every(x => x.naturalWidth > 0),
})"""


def test_the_page_reflows_and_its_tables_scroll(browser, tmp_path):
    model, train, (x, y) = trained.digits()
    posterior = trained.fit_fixed(model, train, n_samples=4)
    posterior.calibrate((x[200:600], y[200:600]), progress=False)
    scores = linlap.evaluate(posterior, (x[:60], y[:60]), progress=False)
    path, title = tmp_path / "report.html", "a_name_with_no_spaces_" * 4
    write_report(path, title, posterior, scores, (x[:60], y[:60]), torch.rand_like(x[:20]))

    for width, is_phone in ((390, True), (1280, False)):
        page = browser.new_page(viewport={"width": width, "height": 800}, is_mobile=is_phone)
        asked = []
        page.on("request", lambda request, asked=asked: asked.append(request.url))
        page.goto(path.as_uri())
        found = page.evaluate(LAYOUT)
        # A phone widens its window for a page that does not fit, and so shrinks all of it.
        assert found["window"] == found["page"] == width
        assert found["scrolling"][0] == is_phone
        assert found["drawn"] and found["columns"] == (1 if is_phone else 2)
        assert asked == [path.as_uri()]
        ours = page.get_by_role("columnheader", name="linlap").first.bounding_box()
        assert ours["x"] + ours["width"] <= width
        assert "The plain network's entropy finds" in page.inner_text("body")
