"""Times the steps of one shape on one system, and prints one JSON object.

Another process puts each trajectory alone. The trainer lists the keys. For the old and the reference log-probs, it
reads the model's inputs of each half and writes one field back. Then it reads everything, and clears.
Nothing is warmed up, sizes differ on every step, and every read touches every page.
"""

import argparse
import json
import multiprocessing
import os
from statistics import median
from time import perf_counter as now

import torch
from tensordict import TensorDict

from benchmarks.common import require, touch
from benchmarks.quiet import quiet_environment
from benchmarks.step.shapes import SHAPES, trajectories
from benchmarks.step.systems import SYSTEMS, started, started_with_history

MODEL_INPUTS = ("input_ids", "position_ids", "response_mask", "routed_experts", "multi_modal_inputs")
LOG_PROBS = ("old_log_probs", "ref_log_probs")


def write_steps(system_name, shape, pipe):
    system = SYSTEMS[system_name]()
    while (step := pipe.recv()) is not None:
        rows = [(row.key, system.columns(row.fields), row.tag) for row in trajectories(shape, step)]
        began = now()
        for row in rows:
            system.put(*row)
        seconds = now() - began
        del rows
        pipe.send(seconds)


def read_and_touch(system, keys, fields=None):
    batch = touch(system.read(keys, fields))
    for inputs in batch["multi_modal_inputs"] if "multi_modal_inputs" in batch.keys() else ():  # noqa: SIM118
        touch(inputs)
    return batch


def train(system, inputs, log_probs):
    """Returns the listing and the last read. `log_probs` has, for each field, the column of each half."""
    listing = system.list()
    keys = sorted(listing)
    for columns in log_probs:
        for half, column in zip(halves(keys), columns):
            read_and_touch(system, half, inputs)
            system.write(half, column)
    batch = read_and_touch(system, keys)
    system.clear(keys)
    return listing, batch


def halves(rows):
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def add_log_probs(rows, name):
    for row in rows:
        row.fields[name] = -torch.rand(row.tag["response_len"])
    column = torch.nested.nested_tensor([row.fields[name] for row in rows], layout=torch.jagged)
    return TensorDict({name: column}, batch_size=[len(rows)])


def is_same(got, sent):
    if isinstance(sent, dict):
        return set(got.keys()) == set(sent) and all(is_same(got[name], each) for name, each in sent.items())
    return got.dtype == sent.dtype and torch.equal(got, sent) if torch.is_tensor(sent) else got == sent


def one_step(system, writer, shape, step):
    """Returns the seconds of the puts, and of the trainer's side."""
    writer.send(step)
    puts = writer.recv()
    rows = sorted(trajectories(shape, step), key=lambda row: row.key)
    inputs = [name for name in MODEL_INPUTS if name in rows[0].fields]
    log_probs = [[add_log_probs(half, name) for half in halves(rows)] for name in LOG_PROBS]
    began = now()
    listing, batch = train(system, inputs, log_probs)
    trainer = now() - began
    require(listing == {row.key: row.tag for row in rows}, "the listing")
    for name in rows[0].fields:  # after the clear: a result must outlive its rows
        got = batch[name].unbind() if torch.is_tensor(batch[name]) else list(batch[name])
        require(all(is_same(cell, row.fields[name]) for cell, row in zip(got, rows, strict=True)), name)
    return puts, trainer


def measure(system_name, shape, steps, history_mib):
    context = multiprocessing.get_context("spawn")
    with started(system_name) if history_mib is None else started_with_history(history_mib * 2**20) as system:
        ours, theirs = context.Pipe()
        writer = context.Process(target=write_steps, args=(system_name, shape, theirs), daemon=True)
        writer.start()
        theirs.close()  # or a writer that fails would leave us waiting
        first, *later = [one_step(system, ours, shape, step) for step in range(steps + 1)]
        ours.send(None)
        writer.join()
    return {
        "puts": median(puts for puts, _ in later),
        "trainer": median(trainer for _, trainer in later),
        "step": median(map(sum, later)),
        "first": sum(first),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--steps", type=int, default=7, help="after the first, which is reported apart")
    parser.add_argument("--history", type=int, metavar="MIB", help="for the drop-in; 0 is the baseline for it")
    args = parser.parse_args()
    if args.history is not None and args.system != "dropin":
        parser.error("--history is for the drop-in")
    with quiet_environment() as variables:
        os.environ.update(variables)
        print(json.dumps(measure(args.system, args.shape, args.steps, args.history)))
