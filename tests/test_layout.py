"""The rules of the layout in docs/contributing.md hold for every file of the package."""

import ast
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest
from torch import nn

ROOT = Path(__file__).parents[1]
PACKAGE = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_text(encoding="utf-8")
    )
    for file in (ROOT / "linlap").rglob("*.py")
}


def imported(tree, package):
    """Yield the package's modules that a file imports, also in functions or only for types."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in package)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            for alias in node.names if node.module in package else ():
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in package else node.module


def circle(package):
    graph = {name: set(imported(tree, package)) for name, tree in package.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def defined(tree):
    """Yield the names of a file's constants, functions, classes, methods and fields."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.Module | ast.ClassDef):
            for line in (x for x in node.body if isinstance(x, ast.Assign | ast.AnnAssign)):
                names = (x for x in ast.walk(line) if isinstance(x, ast.Name))
                yield from (x.id for x in names if isinstance(x.ctx, ast.Store))
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            yield node.attr


def used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not ast.unparse(node).startswith("torch."):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("linlap"):
            yield from (alias.name for alias in node.names)


def private_reads(package):
    """Return the private names that a file uses, through `self` too, and only others define."""
    own = {name: set(defined(tree)) for name, tree in package.items()}
    private = {name for names in own.values() for name in names if re.match(r"_[^_]", name)}
    private -= set(dir(nn.Module()))  # torch's own, whoever else has a field of that name
    return {
        f"{module}: {name}"
        for module, tree in package.items()
        for name in (set(used(tree)) & private) - own[module]
    }


def module_aliases(package):
    return [name for name, tree in package.items() if "sys.modules" in ast.unparse(tree)]


def test_no_module_imports_from_a_row_above_it():
    table = (ROOT / "docs/contributing.md").read_text(encoding="utf-8").split("\n## ")[1]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    places = (
        (name, row) for row, cell in enumerate(cells) for name in re.findall(r"`([\w/]+)", cell)
    )
    rows = {"linlap." + name.strip("/").replace("/", "."): row for name, row in places}
    rows["linlap"] = 0  # which is at the edge, with the commands
    assert {".".join(name.split(".")[:2]) for name in PACKAGE} - rows.keys() == {"linlap.__main__"}

    def row(module):
        return rows[module] if module in rows else row(module.rpartition(".")[0])

    pairs = [(name, other) for name, tree in PACKAGE.items() for other in imported(tree, PACKAGE)]
    assert not [(name, other) for name, other in pairs if row(other) < row(name)]


@pytest.mark.parametrize("top", ["linlap", "tests", "recipes", "benchmarks"])
def test_no_folder_is_crowded(top):
    counts = Counter(file.parent for file in (ROOT / top).rglob("*.py"))
    assert max(counts.values()) <= 18, counts.most_common(1)


def test_the_files_that_the_page_names_exist():
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    names = re.findall(r"`([\w/]+\.py)`", page)
    assert names and not [
        x for x in names if not any((ROOT / top / x).exists() for top in ("", "linlap"))
    ]


@pytest.mark.parametrize("faults", [circle, private_reads, module_aliases])
def test_the_package_keeps_the_rule(faults):
    assert not faults(PACKAGE)


@pytest.mark.parametrize(
    ("faults", "source"),
    [
        (circle, "if TYPE_CHECKING:\n    from linlap.a import A"),
        (circle, "def f():\n    from linlap import a"),
        (private_reads, "def f(a):\n    return a._x"),
        (private_reads, "class B(A):\n    def f(self):\n        return self._x"),
        (module_aliases, "sys.modules['linlap.old'] = new"),
    ],
)
def test_each_rule_notices_a_fault(faults, source):
    first = "import linlap.b\nclass A:\n    def __init__(self):\n        self._x = 1"
    package = {"linlap": ast.parse(""), "linlap.a": ast.parse(first), "linlap.b": ast.parse("")}
    assert not faults(package)
    assert faults(package | {"linlap.b": ast.parse(source)})
