"""Typeset formulas as MathML when the site is built, so that it needs no script or network."""

import re
from html import unescape

from latex2mathml.converter import convert
from markdown import Extension, Markdown
from markdown.postprocessors import Postprocessor
from markdown.preprocessors import Preprocessor

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.S)
_BLOCK = re.compile(r"^```math\n(.*?)\n```$", re.S | re.M)


def _typeset(formula: re.Match[str]) -> str:
    tag, latex = formula[1], unescape(formula[2])
    mathml = convert(latex, display="block" if tag == "div" else "inline")
    if "\\" in mathml:  # the converter passes unknown commands through
        raise ValueError(f"This formula has a command that cannot be typeset: {latex}")
    mathml = mathml.replace("<mi>&#x0007E;</mi>", "<mo>&#x0223C;</mo>")  # its \sim is a letter
    return f'<{tag} class="arithmatex">{mathml}</{tag}>'


class _Blocks(Preprocessor):
    """The pages use math blocks, since between double dollars GitHub drops some backslashes."""

    def run(self, lines: list[str]) -> list[str]:
        return _BLOCK.sub(r"$$\n\1\n$$", "\n".join(lines)).split("\n")


class _MathML(Postprocessor):
    def run(self, text: str) -> str:
        return _FORMULA.sub(_typeset, text)


class Formulas(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(_Blocks(md), "math blocks", 40)  # before the code fences
        md.postprocessors.register(_MathML(md), "mathml", 0)
