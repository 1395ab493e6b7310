"""Adapt the links that leave docs/, so that the Markdown can keep those that work in a checkout.

The changelog has a page that includes it. A link to source code becomes that file's path.
"""

import re
from pathlib import Path

from markdown import Extension, Markdown
from markdown.preprocessors import Preprocessor

ROOT = Path(__file__).resolve().parents[2]
_SOURCE = re.compile(r"\[[^\]]*\]\((?:\.\./)+([^)]+\.py)\)")


def _path(link: re.Match[str]) -> str:
    if not (ROOT / link[1]).is_file():
        raise FileNotFoundError(f"A page links to {link[1]}, which does not exist.")
    return f"`{link[1]}`"


class _Relinked(Preprocessor):
    def run(self, lines: list[str]) -> list[str]:
        return [_SOURCE.sub(_path, line.replace("](docs/", "](")) for line in lines]


class Links(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(_Relinked(md), "links", 10)  # after the snippets are included
