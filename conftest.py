"""What the tests in tests/ and the examples in linlap's docstrings all start from."""

import shutil
from collections.abc import Iterator
from typing import Any

import pytest
import torch

import linlap


@pytest.fixture(autouse=True)
def _seeded_and_single_threaded() -> None:
    # The tests' tensors are too small for threads to help.
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _docstring_examples(request: pytest.FixtureRequest) -> None:
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(torch=torch, nn=torch.nn, linlap=linlap)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture
def rough_joint_scores(monkeypatch: pytest.MonkeyPatch) -> None:
    """Group the anchors once, for tests that evaluate often and do not judge those scores."""
    monkeypatch.setattr(linlap.joint, "_GROUPS", 1)


@pytest.fixture
def browser() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright  # slow to import

    found = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if found is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)
