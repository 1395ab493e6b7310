"""A new Python process for a test, without the seconds that importing torch takes each time.

It is forked from a server that has imported these modules and has run nothing.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["linlap.cli.app", "sklearn.datasets", "torch._dynamo", "pytest"])
_PATIENCE = 600  # seconds


def python(*arguments, env=None, cwd=None):
    """Do what `python` does with a script, with -m or with -c, and return what it printed."""
    arguments, env = list(map(str, arguments)), os.environ | (env or {})
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "stdout"), Path(folder, "stderr")
        process = _SERVER.Process(target=_run, args=(arguments, env, cwd or Path.cwd(), logs))
        process.start()
        process.join(_PATIENCE)
        process.terminate()
        return CompletedProcess(arguments, process.exitcode, *(x.read_text("utf-8") for x in logs))


def _run(arguments, env, cwd, logs):
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.update(env)
    os.chdir(cwd)
    try:
        match arguments:
            case ["-c", code, *rest]:
                sys.argv = ["-c", *rest]
                exec(code, {"__name__": "__main__"})
            case ["-m", *words]:
                sys.argv = words
                runpy.run_module(words[0], run_name="__main__", alter_sys=True)
            case words:
                sys.argv = words
                runpy.run_path(words[0], run_name="__main__")
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
