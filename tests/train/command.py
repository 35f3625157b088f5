"""Runs `torch-5d train` as a user does, without paying for the imports."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time

import psutil
import pytest

from torch_5d.cli import main
from torch_5d.train.data import prepare

PATIENCE = 120  # Seconds after which a command counts as hung.


def _main(argv, logs, setup):
    os.setsid()  # A job of its own, as under a shell.
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY), descriptor)
    if setup:
        setup()
    prepare.CHECKED_TOKENS = 1  # So that a small file can have a line that only the ranks reach.
    sys.exit(main(["train", "--device", "cpu", *argv]))


class Command:
    """`torch-5d train` in a process from the fork server, which has made the imports.

    `setup` is called in that process first, to plant a fault.
    """

    def __init__(self, log, argv, setup=None):
        self.out, self.err = log.with_suffix(".out"), log.with_suffix(".err")
        self.out.write_text("")
        self.err.write_text("")
        self.process = multiprocessing.Process(target=_main, args=(argv, (self.out, self.err), setup))
        self.process.start()

    def result(self):
        self.process.join(PATIENCE)
        return self.process.exitcode, self.out.read_text(), self.err.read_text()

    def summary(self):
        status, out, err = self.result()
        assert status == 0, err
        return json.loads(out)

    def ranks_once_training(self):
        deadline = time.monotonic() + PATIENCE
        while "  loss " not in self.out.read_text() + self.err.read_text():
            assert self.process.is_alive() and time.monotonic() < deadline, self.err.read_text()
            time.sleep(0.01)
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


@pytest.fixture
def train(tmp_path):
    started = []

    def train(*argv, setup=None):
        started.append(Command(tmp_path / f"command-{len(started)}", argv, setup))
        return started[-1]

    yield train
    for command in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(command.process.pid, signal.SIGKILL)
