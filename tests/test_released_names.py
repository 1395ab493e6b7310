"""Every public name, argument and flag that has been released is still there, in its place."""

import inspect
import pkgutil
from pathlib import Path

import typer

from linlap.cli.app import app

ROOT = Path(__file__).parents[1]
# A line is a name, then the arguments that it takes by position, a star, and those by keyword.
LINES = [line.split() for line in (ROOT / "tests/released_names.txt").read_text().splitlines()]


def arguments(call):
    kinds = {name: item.kind for name, item in inspect.signature(call).parameters.items()}
    return [name for name, kind in kinds.items() if kind < inspect.Parameter.VAR_POSITIONAL], kinds


def test_calls_keep_their_names_and_arguments():
    for name, *released in (line for line in LINES if line[0].startswith("linlap.")):
        found = pkgutil.resolve_name(name)
        if released:
            placed, named = arguments(found)
            assert placed[: released.index("*")] == released[: released.index("*")], name
            assert set(released) - {"*"} <= named.keys(), name


def test_commands_keep_their_flags():
    for name, *released in (line for line in LINES if line[0].startswith("linlap/")):
        command = typer.main.get_command(app)
        for part in name.split("/")[1:]:
            command = command.commands[part]
        assert set(released) <= {flag for item in command.params for flag in item.opts}, name
