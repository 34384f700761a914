"""Starts examples/verl_cpu in verl's environment, and reads what a run leaves in its folder."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.environments import ROOT, python_of, variables


class Run:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process

    def _text(self, name):
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def output(self):
        return self._text("output.txt")

    @property
    def log(self):
        return self._text("verl.log")

    @property
    def witness(self):
        return json.loads(self._text("witness.json"))

    @property
    def rows(self):
        """By Headrace's count. That is read while verl runs, so it may lack the last step."""
        return int(re.search(r"Headrace counted (\d+) rows", self.output)[1])

    @property
    def steps(self):
        *whole_lines, _ = self._text("metrics.jsonl").split("\n")
        return [json.loads(line)["data"] for line in whole_lines]

    def metric(self, name):
        """Its values, in the steps that report it."""
        return [step[name] for step in self.steps if name in step]

    def wait_until(self, condition):
        while not (value := condition()):
            assert self.process.poll() is None, self.output
            time.sleep(0.1)
        return value

    def finish(self, status=0):
        assert self.process.wait() == status, f"status {self.process.returncode}\n{self.output}"
        assert processes_with("cwd", self.folder) == set(), "the run left processes behind"
        return self


@contextmanager
def started(folder, *arguments):
    # verl saves after its last step, which calls the witness.
    witness = ["trainer.save_freq=100", "++trainer.checkpoint_callback_class=verl_witness.Witness"]
    command = [python_of("verl"), "-m", "examples.verl_cpu.train", f"--folder={folder}", *witness, *arguments]
    env = variables() | {"PYTHONPATH": str(Path(__file__).parent)}
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)
    try:
        yield Run(folder, process)
    finally:
        process.terminate()  # the example then ends all that it started
        process.wait()


def train(folder, *arguments, status=0):
    with started(folder, *arguments) as run:
        return run.finish(status)


def processes_with(links, folder):
    """The processes whose "cwd", or open files ("fd/*"), lie in a test's own folder. No other run has that folder."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or it is another user's
            for link in process.glob(links):
                with suppress(FileNotFoundError):  # it has just closed this file
                    if Path(os.readlink(link)).is_relative_to(folder):
                        found.add(int(process.name))
    return found
