"""Making one read fail at a time, as when a network drive drops out."""

import builtins
import errno
import io
import os
import sys
import threading
from collections import Counter
from pathlib import Path

import wsilab
from wsilab.core import files

PACKAGE = str(Path(wsilab.__file__).parent)


class Outages:
    """In each attempt, fails the first read under `folder` that has not failed before.

    A read is an open, a look at a file's status, a listing or a fetch of bytes. It is told from others by its file, the
    lines of wsilab that led to it, and how often those have read that file in this attempt.
    """

    def __init__(self, folder, monkeypatch):
        self.folder, self.lock, self.failed, self.counts, self.armed = (
            str(folder),
            threading.Lock(),
            [],
            Counter(),
            False,
        )
        outages, plain_open = self, io.open

        class File(io.FileIO):
            def readinto(self, buffer):
                outages.read("bytes", self.name)
                return super().readinto(buffer)

            def read(self, size=-1):
                outages.read("bytes", self.name)
                return super().read(size)

            def readall(self):
                outages.read("bytes", self.name)
                return super().readall()

        def failing_open(file, mode="r", buffering=-1, *more, **options):
            if "r" not in mode or "+" in mode or not self.read("open", file):
                return plain_open(file, mode, buffering, *more, **options)
            if "b" not in mode:
                return plain_open(file, mode, buffering, *more, **options)
            return File(file) if buffering == 0 else io.BufferedReader(File(file))

        monkeypatch.setattr(io, "open", failing_open)
        monkeypatch.setattr(builtins, "open", failing_open)
        for name in ("stat", "scandir", "listdir"):
            monkeypatch.setattr(os, name, self._failing(name, getattr(os, name)))

    def _failing(self, kind, function):
        def failing(path=".", **options):
            self.read(kind, path)
            return function(path, **options)

        return failing

    def read(self, kind, file):
        """Fail if this read is due. Return whether it is one of those that we watch."""
        if not isinstance(file, str | os.PathLike) or not (path := os.path.abspath(file)).startswith(self.folder):  # noqa: PTH100 (it must not touch the disk)
            return False
        frame, lines = sys._getframe(), []
        while frame := frame.f_back:
            if frame.f_code.co_filename.startswith(PACKAGE):
                lines.append(f"{Path(frame.f_code.co_filename).stem}:{frame.f_lineno}")
        place = kind, "a partial file" if ".partial-" in path else path.removeprefix(self.folder), *lines
        with self.lock:
            self.counts[place] += 1
            if self.armed and lines and (read := (*place, self.counts[place])) not in self.failed:
                self.failed.append(read)
                self.armed = False
                raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        return True

    def until_undisturbed(self, work):
        """Call `work` again and again, until it gets through with no read left to fail. Yield each attempt's result."""
        self.armed = False
        while not self.armed:
            files._fingerprint.cache_clear()  # each attempt stands for a new process
            self.counts.clear()
            self.armed = True
            try:
                result = work()
            finally:
                files.release()
            yield result
        self.armed = False
