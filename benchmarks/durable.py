"""Durable puts of 2 MB trajectories, beside straw-queue and the disk itself.

python -m benchmarks.durable --peer PYTHON_WITH_STRAW_QUEUE [--folder FOLDER] [--writers 1 4]

Each writer is a process, and has one put under way. A put ends when its bytes are flushed and a reader could have them.
For straw-queue that is a publication, and one call that submits it as a task. For the disk it is a write and an fsync,
to a file of the writer's own. Like the other two, Headrace ends with most of the data only on disk, since it has little
memory; a store that is still growing into fresh memory is slower.
"""

import argparse
import json
import multiprocessing
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from statistics import median
from time import perf_counter as now

import numpy as np

TRAJECTORY_BYTES = 2_000_000
ROUND_PUTS = 192  # shared among the writers
ROUNDS = 3
MEMORY_BYTES = 48 * 2**20


def trajectories(writer):
    """One buffer, changed all over each time, so that no store can share its bytes."""
    tokens = np.random.default_rng(writer).integers(0, 2**62, TRAJECTORY_BYTES // 8)
    while True:
        tokens[::128] += 1
        yield tokens


def require(condition, message):
    if not condition:
        raise SystemExit(f"verification failed: {message}")


class Disk:
    def __init__(self, folder, exits):
        self.folder = folder

    def writer(self, number):
        fd = os.open(f"{self.folder}/{number}", os.O_WRONLY | os.O_CREAT)

        def put(_, tokens):
            require(os.write(fd, tokens) == tokens.nbytes, "a whole write")
            os.fsync(fd)

        return put

    def check(self, name, tokens, puts):
        require(sum(entry.stat().st_size for entry in os.scandir(self.folder)) == puts * tokens.nbytes, "file sizes")


class Headrace:
    def __init__(self, folder, exits):
        import headrace

        self.connect = headrace.connect
        service = headrace.serve(state_dir=folder, fsync=True, spill_dir=folder, capacity_bytes=MEMORY_BYTES)
        self.address = exits.enter_context(service).address

    def writer(self, _):
        rollouts = self.connect(self.address).partition("rollouts")
        return lambda name, tokens: rollouts.put({"tokens": tokens[None]}, keys=[name])

    def check(self, name, tokens, puts):
        with self.connect(self.address) as client:
            rollouts = client.partition("rollouts")
            require(rollouts.count() == puts, "the number of rows")
            require(np.array_equal(rollouts.get([name], numpy=True)["tokens"][0], tokens), "a row's values")
            require(not client.status().stores[0].saved_bytes, "every byte was written")


class Straw:
    def __init__(self, folder, exits):
        import straw.rpc

        self.straw, self.folder, self.token = straw, folder, secrets.token_hex()
        self.store = straw.SharedFilesystemStore(folder, "run")
        self.queue = straw.Coordinator(self.store, exclusive_owner="this benchmark")
        ready = threading.Event()

        def listening(address):
            self.address = f"http://127.0.0.1:{address[1]}"
            ready.set()

        terms = {"token": self.token, "ready": listening}
        threading.Thread(target=straw.rpc.serve, args=(self.queue, ("127.0.0.1", 0)), kwargs=terms, daemon=True).start()
        ready.wait()

    def writer(self, _):
        straw = self.straw
        store = straw.SharedFilesystemStore(self.folder, "run")
        client = straw.rpc.QueueClient(self.address, token=self.token)

        def put(name, tokens):
            published = store.publish([straw.Record(name, tokens.tobytes())], submission_id=name)
            client.call("submit_tasks", request_id=name, tasks=[straw.TaskSpec(name, published)])

        return put

    def check(self, name, tokens, puts):
        tasks = {each.task.task_id: each.task for each in self.queue.acquire("reader", puts + 1).assignments}
        require(len(tasks) == puts, "the number of tasks")
        require(next(self.store.read(tasks[name].input_ref)).payload == tokens.tobytes(), "a task's values")


SYSTEMS = {"disk": Disk, "straw-queue": Straw, "Headrace": Headrace}


def write(system, number, puts, together):
    try:
        put, source = system.writer(number), trajectories(number)
        put(f"{number}-0", next(source))  # connects, and opens files
        together.wait()
        for turn in range(1, puts + 1):
            put(f"{number}-{turn}", next(source))
        together.wait()
    except BaseException:
        together.abort()
        raise


def one_round(name, writers, parent):
    """GB/s, in a new folder."""
    with ExitStack() as exits:
        system = SYSTEMS[name](exits.enter_context(tempfile.TemporaryDirectory(dir=parent)), exits)
        context, puts = multiprocessing.get_context("fork"), ROUND_PUTS // writers
        together = context.Barrier(writers + 1)
        processes = [context.Process(target=write, args=(system, n, puts, together)) for n in range(writers)]
        os.sync()  # or it would pay for the last round's deletes
        for process in processes:
            process.start()
        together.wait()
        began = now()
        together.wait()
        seconds = now() - began
        for process in processes:
            process.join()
        last = next(tokens for turn, tokens in enumerate(trajectories(0)) if turn == puts)
        system.check(f"0-{puts}", last, writers * (puts + 1))
        return writers * puts * TRAJECTORY_BYTES / seconds / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", help="a Python that has straw-queue; without it, that is left out")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--writers", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--only", choices=SYSTEMS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return print(json.dumps(one_round(args.only, args.writers[0], args.folder)))
    pythons = {"disk": sys.executable, "straw-queue": args.peer, "Headrace": sys.executable}
    pythons = {name: python for name, python in pythons.items() if python}
    others = list(pythons)[:-1]
    print("| Writers |", *(f"{name}, GB/s |" for name in pythons), *(f"Headrace / {name} |" for name in others))
    print("|---" * (2 * len(pythons)) + "|")
    for writers in args.writers:
        rates = {name: [] for name in pythons}
        for _ in range(args.rounds):  # in turns, since a disk's speed drifts
            for name, python in pythons.items():
                flags = ["--only", name, "--writers", str(writers), "--folder", args.folder]
                rates[name].append(json.loads(subprocess.check_output([python, "-m", "benchmarks.durable", *flags])))
        cells = [f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in rates.values()]
        cells += [f"{median(rates['Headrace']) / median(rates[name]):.2f}" for name in others]
        print(f"| {writers} |", *(f"{cell} |" for cell in cells), flush=True)
    return None


if __name__ == "__main__":
    main()
