import sys

import pytest

from linlap.cli import app


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run a command in a scratch folder, and return its output or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args, fails=False):
        monkeypatch.setattr(sys, "argv", ["linlap", *map(str, args), "--quiet"])
        with pytest.raises(SystemExit) as stop:
            app.main()
        assert bool(stop.value.code) == fails, stop.value.code
        return stop.value.code if fails else capsys.readouterr().out

    return run
