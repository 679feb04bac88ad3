"""The command as a real process, and the processes that it leaves."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from uuid import uuid4

import psutil

COMMAND = [sys.executable, "-c", "from wsilab.cli import main; main()"]


def marked(mark):
    """Every live process that was started, however indirectly, with this mark."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get("WSILAB_TEST_MARK") == mark)
    return found


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return found


def kill_all(mark):
    for process in marked(mark):
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def started(command, cwd=None, **variables):
    """Start a command whose output is its `.stdout`. At the end, kill whatever bears its `.mark`."""
    mark = uuid4().hex
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": cwd}
    environment = {**os.environ, "WSILAB_TEST_MARK": mark, **variables}
    # A shell has its background jobs ignore Ctrl-C, and they would hand that on.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([str(word) for word in command], env=environment, **options) as process:
        process.mark = mark
        try:
            yield process
        finally:
            kill_all(mark)


def read_until(process, words):
    """Return the output up to the first line that holds `words`."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if words in line:
            return "".join(lines)
    raise AssertionError(f"No line holds {words!r}:\n{''.join(lines)}")


def finished(command, **options):
    with started(command, **options) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
        return output


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*") if path.is_file()}
