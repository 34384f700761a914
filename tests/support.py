"""Helpers for tests that use real processes."""

import subprocess
import sys
import textwrap
import time

from headrace.client.drivers import run
from headrace.protocol import commands
from headrace.protocol.replies import Events


class Processes:
    def __init__(self):
        self._all = []

    def start(self, source, *args, prefix=(), **popen):
        """The child's stdin and stdout are text pipes. It starts quickly if it reads with numpy=True."""
        command = [*prefix, sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, args)]
        self._all.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **popen))
        return self._all[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()


def eventually(condition, seconds=30):
    """Returns the condition's first true value. The limit only stops a hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def waits_in(client, partition):
    """Whether some call is waiting on the partition, even one that names no task or leases nothing."""
    events = run(client._handle.session.call(commands.History(partition=partition.name, ongoing=True), Events))
    return any(event.what == "waiting" for event in events.ongoing)
