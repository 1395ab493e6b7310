"""The demo's claims, as it prints them and in its report."""

import json

from PIL import Image

from linlap.cli import demo


def test_the_demo_and_its_report(run, tmp_path, monkeypatch):
    runs, run_demo = [], demo.run_demo
    monkeypatch.setattr(demo, "run_demo", lambda *args: runs.append(run_demo(*args)) or runs[0])
    found = json.loads(run("demo", "--json", "--report", "report.html"))
    assert list(found) == ["Clean images", "Shifted images (one pixel down)"]
    clean, shifted = found.values()
    for scores in (clean, shifted, clean["after"], shifted["after"]):
        assert scores["linlap"]["nll"]["value"] < 0.95 * scores["plain"]["nll"]["value"]
    assert "linlap is better in NLL" in clean["verdict"]
    assert clean["linlap"]["accuracy"]["value"] > 0.9
    assert shifted["linlap"]["joint_ll_3"]["value"] > shifted["plain"]["joint_ll_3"]["value"]

    flagged, detection = clean["photographs"]["unfamiliar"], clean["detection"]
    assert flagged["linlap"] > flagged["plain"] + 0.15
    assert detection["unfamiliar"]["auroc"] > detection["neighbour"]["auroc"] - 0.02
    assert max(clean["calibrated"]["unfamiliar"].values()) < 0.12
    errors = [
        shifted[key]["accepted_error"]["linlap"] for key in ("calibrated", "calibrated_again")
    ]
    assert errors[0] > 0.1 > errors[1]
    # This network errs so often on shifted digits that the second error is low by abstaining.
    assert shifted["calibrated_again"]["accepted"]["linlap"] < 0.5
    assert shifted["calibrated"]["accepted"]["linlap"] > 0.5
    assert Image.open(tmp_path / "linlap-demo.png").width > 1000

    printed, page = str(runs[0]), (tmp_path / "report.html").read_text("utf-8")
    assert clean["verdict"] in printed and clean["after"]["verdict"] in printed
    assert f"{shifted['linlap']['nll']['value']:.2f}" in printed.partition("Digits moved")[2]
    for text in (printed, page):
        assert "temperature scaling" in text and "nearest-neighbour distance" in text
        assert all(f"{each['flagged']:.1%}" in text for each in detection.values())
