"""Quotations by topic, from the fortune-mod collection: Debian's `fortunes` package."""

import argparse
import random
from pathlib import Path


def add_folder_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))


def read(folder: Path, topic: str) -> list[str]:
    """Return a topic's distinct quotations, in a fixed random order."""
    if not (folder / topic).is_file():
        raise SystemExit(
            f"{folder / topic} is missing. Install Debian's `fortunes` package, or give the "
            "folder of fortune-mod's files with --fortunes."
        )
    entries = (folder / topic).read_text("utf-8", errors="replace").split("\n%\n")
    texts = sorted({" ".join(entry.split()) for entry in entries} - {""})
    random.Random(0).shuffle(texts)
    return texts
