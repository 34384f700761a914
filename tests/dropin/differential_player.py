"""Plays seeded random calls on whichever `transfer_queue` is installed, and prints what a caller could see.

The calls depend only on the seed and on earlier answers. They keep clear of what the migration page lists as
different, except in `differences`, which probes those on purpose.
"""

import asyncio
import json
import random
import sys
import time

import numpy as np
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

KEYS = [f"key{number}" for number in range(10)]
TASKS = ["reward", "update"]
BUILT_INS = (KeyError, IndexError, ValueError, TypeError, RuntimeError, AssertionError)
RELEASE = tq.__version__.partition("+")[0]


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def numbers(rng, shape, dtype):
    return torch.tensor([rng.randrange(100) for _ in range(int(np.prod(shape)))]).reshape(shape).to(dtype)


NOTHING = "nothing" if RELEASE == "0.1.6" else None  # that release cannot read a None back

# For each field: one row's value, and how rows become a column.
FIELDS = {
    "ids": (lambda rng: numbers(rng, [rng.randrange(1, 5)], torch.int64), jagged),
    "holes": (lambda rng: numbers(rng, [rng.randrange(3), 2], torch.float32), jagged),
    "logits": (lambda rng: numbers(rng, [2, 3], torch.bfloat16), torch.stack),
    "one": (lambda rng: numbers(rng, [1], torch.bool), torch.stack),
    "reward": (lambda rng: numbers(rng, [], torch.float64), torch.stack),
    "text": (lambda rng: "why?" * rng.randrange(3), lambda rows: NonTensorStack(*rows)),
    "info": (
        lambda rng: {"n": rng.randrange(9), 7: [None, 0.5], "a": np.arange(rng.randrange(1, 3)), "t": torch.ones(2)},
        lambda rows: NonTensorData(rows, batch_size=[len(rows)]),
    ),
    "maybe": (
        lambda rng: rng.choice([NOTHING, numbers(rng, [2], torch.int32), numbers(rng, [3], torch.int32)]),
        lambda rows: NonTensorStack(*map(NonTensorData, rows)),
    ),
}


def plain(value):
    """Values as JSON, with the types and layouts that a caller could tell apart."""
    if isinstance(value, NonTensorStack):
        return ["stack", plain(value.tolist())]
    if isinstance(value, TensorDictBase):
        return ["batch", list(value.batch_size), [[name, plain(column)] for name, column in value.items()]]
    if isinstance(value, torch.Tensor):
        rows = [[list(row.shape), row.tolist()] for row in value.unbind()] if value.is_nested else value.tolist()
        return ["tensor", value.is_nested, str(value.layout), str(value.dtype), rows]
    if isinstance(value, (np.ndarray, np.generic)):
        return [type(value).__name__, str(value.dtype), value.tolist()]
    if isinstance(value, tq.KVBatchMeta):
        return plain([value.keys, value.tags, value.partition_id, value.fields, value.extra_info])
    if isinstance(value, dict):
        return sorted([repr(key), plain(item)] for key, item in value.items())
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


class Player:
    """Rows are known by the order in which they were made, since the two number them differently after a clear."""

    def __init__(self, seed, group_size, ranked):
        self.rng, self.client, self.log = random.Random(seed), tq.get_client(), []
        self.group_size, self.ranked = group_size, ranked
        self.keyed = [f"keyed{seed}_{number}" for number in range(2)]
        self.indexed = [f"indexed{seed}_{number}" for number in range(2)]
        self.metas, self.serial = [], {}

    def call(self, owner, name, **arguments):
        try:
            if self.rng.random() < 0.3:
                return asyncio.run(getattr(owner, f"async_{name}")(**arguments))
            return getattr(owner, name)(**arguments)
        except Exception as error:
            return Raised(error)

    def some(self, items, most):
        return self.rng.sample(list(items), self.rng.randint(1, min(most, len(items))))

    def batch(self, count, names=None):
        names = names or self.some(FIELDS, 4)
        columns = {name: FIELDS[name][1]([FIELDS[name][0](self.rng) for _ in range(count)]) for name in names}
        return TensorDict(columns, batch_size=[count])

    def tag(self):
        values = [None, True, 3, 0.25, "done", [1, "a"], {"deep": 1}, np.float32(2), torch.tensor([1, 2])]
        return {name: self.rng.choice(values) for name in self.some(["status", "step", "score"], 2)}

    def seen(self, meta):
        if not isinstance(meta, tq.BatchMeta):
            return meta
        rows = [self.serial.setdefault(row, len(self.serial)) for row in meta.global_indexes]
        tensors = [name for name in meta.field_names if name != "maybe"]
        schema = [[str(meta.get_dtypes(name)), meta.get_shapes(name)] for name in tensors if name != "reward"]
        return [rows, meta.partition_ids, meta.field_names, meta.is_ready, meta.custom_meta, schema]

    # By key

    def known_keys(self):
        partition = self.rng.choice(self.keyed)
        known = list(tq.kv_list(partition).get(partition, ()))
        return partition, self.some(known, 3) if known and self.rng.random() < 0.9 else ["nobody"]

    def kv_put(self):
        fields = {name: FIELDS[name][0](self.rng) for name in self.some(FIELDS, 5)}
        fields, tag = self.rng.choice([(fields, None), (fields, self.tag()), (None, self.tag()), (None, None)])
        where = {"key": self.rng.choice(KEYS), "partition_id": self.rng.choice(self.keyed)}
        return self.call(tq, "kv_put", **where, fields=fields, tag=tag)

    def kv_batch_put(self):
        keys = self.some(KEYS, 5)
        tags = self.rng.choice([None, [self.tag() for _ in keys]])
        partition = self.rng.choice(self.keyed)
        return self.call(tq, "kv_batch_put", keys=keys, partition_id=partition, fields=self.batch(len(keys)), tags=tags)

    def kv_batch_get(self):
        partition, keys = self.known_keys()
        select = self.rng.choice([None, None, "ids", self.some([*FIELDS, "absent"], 4)])
        keys += keys[: self.rng.randrange(2)]
        return self.call(tq, "kv_batch_get", keys=keys, partition_id=partition, select_fields=select)

    def kv_batch_get_by_meta(self):
        partition, keys = self.known_keys()
        meta = tq.KVBatchMeta(keys, [{}] * len(keys), partition, self.rng.choice([None, self.some(FIELDS, 6)]))
        return self.call(tq, "kv_batch_get_by_meta", meta=meta, select_fields=self.rng.choice([None, "ids"]))

    def kv_list(self):
        listing = self.call(tq, "kv_list", partition_id=self.rng.choice(self.keyed))
        return [listing, [list(keys) for keys in listing.values()]]

    def kv_clear(self):
        return self.call(tq, "kv_clear", keys=self.some(KEYS, 2), partition_id=self.rng.choice(self.keyed))

    def kv_retrieve(self):
        partition, keys = self.known_keys()
        keys += self.rng.choice([[], ["nobody"]])
        meta = self.call(self.client, "kv_retrieve_meta", keys=keys, partition_id=partition)
        back = self.call(self.client, "kv_retrieve_keys", global_indexes=meta.global_indexes, partition_id=partition)
        return [meta.field_names, meta.custom_meta, meta.is_ready, back, self.client.get_data(meta)]

    def kv_misuse(self):
        name, keys = self.rng.choice(["kv_batch_get", "kv_clear"]), self.rng.choice([[], ("key1",), ["key1", 2]])
        return self.call(tq, name, keys=keys, partition_id=self.keyed[0])

    # By index. Nothing is cleared until the end, because the original would reuse the indexes.

    def put(self):
        data = self.batch(self.group_size * self.rng.randint(1, 4), ["ids", *self.some(FIELDS, 3)])
        meta = self.call(self.client, "put", data=data, partition_id=self.rng.choice(self.indexed))
        self.metas.append(meta)
        return self.seen(meta)

    def get_meta(self):
        partition, task = self.rng.choice(self.indexed), self.rng.choice(TASKS)
        # With only some rows of a group ready, the original would mix prompts.
        fields = ["ids"] if self.group_size > 1 or self.ranked else self.some(["ids", "reward", "text"], 2)
        config = {"task_name": task, "partition_id": partition}
        if self.ranked:
            config |= {"dp_rank": self.rng.randrange(2), "batch_index": self.rng.randrange(5)}
        size = self.group_size * self.rng.randint(1, 3)
        meta = self.call(
            self.client, "get_meta",
            data_fields=fields, batch_size=size, partition_id=partition, task_name=task, sampling_config=config,
        )  # fmt: skip
        self.metas += [meta] if meta else []
        return self.seen(meta)

    def a_meta(self):
        if not self.metas:
            self.put()
        meta = self.rng.choice(self.metas)
        return meta.select_samples(self.some(range(meta.size), 4))

    def get_data(self):
        return self.call(self.client, "get_data", metadata=self.a_meta())

    def get_across_partitions(self):
        both = tq.BatchMeta.concat([self.a_meta().select_fields(["ids"]) for _ in range(2)], validate=False)
        return [self.seen(both)[:3], self.call(self.client, "get_data", metadata=both)]

    def with_current_tags(self, meta):
        """The original writes back whatever tags the metadata has, however old."""
        now = self.client.get_meta(["ids"], 1, meta.partition_ids[0], mode="force_fetch")
        return now.select_samples([now.global_indexes.index(row) for row in meta.global_indexes])

    def write_back(self):
        meta = self.with_current_tags(self.a_meta())
        if self.rng.random() < 0.5:
            meta.update_custom_meta([self.tag() for _ in range(meta.size)])
        result = self.call(self.client, "put", data=self.batch(meta.size), metadata=meta)
        return [result is meta, self.seen(meta), self.client.get_data(meta)]

    def set_custom_meta(self):
        meta = self.a_meta()
        meta.clear_custom_meta()
        meta.update_custom_meta([self.tag() for _ in range(meta.size)])
        return [self.call(self.client, "set_custom_meta", metadata=meta), self.with_current_tags(meta).custom_meta]

    def progress(self):
        where = {"partition_id": self.rng.choice(self.indexed)}
        kind, what = self.rng.choice(
            [("production", {"data_fields": self.some(FIELDS, 2)}), ("consumption", {"task_name": TASKS[0]})]
        )
        rows, flags = self.call(self.client, f"get_{kind}_status", **what, **where)
        rows = None if rows is None else [self.serial[row] for row in rows.tolist()]
        return [rows, flags, self.call(self.client, f"check_{kind}_status", **what, **where)]

    def reset_consumption(self):
        task = self.rng.choice([None, *TASKS])
        return self.call(self.client, "reset_consumption", partition_id=self.rng.choice(self.indexed), task_name=task)

    def rearrange(self):
        meta = self.a_meta()
        meta.set_extra_info("step", 1)
        pieces = meta.chunk(self.rng.randint(1, 3))
        joined = tq.BatchMeta.concat(pieces[::-1])
        joined.reorder(self.rng.sample(range(meta.size), meta.size))
        both = meta.select_fields(["ids"]).union(meta)
        try:
            overlapping = self.seen(meta[0].union(meta))
        except ValueError as error:
            overlapping = Raised(error)
        metas = [*filter(None, pieces), joined, both, meta[-1]]
        return [*map(self.seen, metas), overlapping, joined.extra_info, len(pieces)]

    def play(self, moves, count):
        for _ in range(count):
            move = self.rng.choice(moves)
            result = move()
            self.log.append([move.__name__, plain(result)])

    def run(self, calls):
        keyed = [self.kv_put, self.kv_batch_put, self.kv_batch_get] * 3
        keyed += [self.kv_batch_get_by_meta, self.kv_list, self.kv_clear, self.kv_retrieve, self.kv_misuse]
        indexed = [self.put, self.get_meta, self.get_meta, self.get_data, self.write_back] * 2
        indexed += [self.set_custom_meta, self.progress, self.progress, self.reset_consumption, self.rearrange]
        self.play([*indexed, self.get_across_partitions], calls)
        return lambda: self.play(keyed, calls)


class Raised(dict):
    def __init__(self, error):
        super().__init__(raised=" ".join(kind.__name__ for kind in BUILT_INS if isinstance(error, kind)))


def differences():
    """Whether each probe shows the behaviour that the migration page gives for Headrace."""
    client, one = tq.get_client(), TensorDict({"x": torch.ones(1, 2)}, batch_size=[1])

    def fails(call):
        try:
            call()
        except Exception:
            return True
        return False

    def both():
        return tq.kv_batch_get(["float", "int"], "dtypes")["x"]

    tq.kv_put("float", "dtypes", {"x": torch.tensor(0.5)})
    tq.kv_put("int", "dtypes", {"x": torch.tensor(2**53 + 1)})
    tq.kv_put("a", "odd", {"x": torch.ones(2), "pair": (1, 2)})
    old = client.put(one, partition_id="reused")
    client.clear_samples(old)
    new = client.put(one, partition_id="reused")
    tq.kv_put("a", "odd", tag={"n": 1})
    stale = client.kv_retrieve_meta(["a"], "odd")
    tq.kv_put("a", "odd", tag={"n": 2})
    client.put(one, metadata=stale)
    found = {
        "a put keeps newer tags": tq.kv_list("odd")["odd"]["a"] == {"n": 2},
        "tuples stay tuples": tq.kv_batch_get("a", "odd")["pair"][0] == (1, 2),
        "indexes are not reused": old.global_indexes != new.global_indexes,
        "a read across dtypes loses nothing": not fails(both) and int(both()[1]) == 2**53 + 1,
        "a refused put leaves no key": fails(lambda: tq.kv_batch_put(["d"], "odd", one, tags=[{}, {}]))
        and "d" not in tq.kv_list("odd")["odd"],
        "BatchMeta() is empty": not fails(tq.BatchMeta),
    }
    if RELEASE not in ("0.1.6", "0.1.8"):  # in those, the original fails too
        found["a get with one missing key fails"] = fails(lambda: tq.kv_batch_get(["a", "b"], "odd"))
    return found


def main(output, samplers, seeds, calls):
    ray.init(num_cpus=8, include_dashboard=False, log_to_driver=False)
    report = {"version": tq.__version__, "logs": {}}
    for name, sampler, group_size, ranked in [
        ("sequential", "SequentialSampler", 1, False),
        ("groups", tq.GRPOGroupNSampler(n_samples_per_prompt=2), 2, False),
        ("ranks", "RankAwareSampler", 1, True),
    ][:samplers]:
        conf = {"controller": {"sampler": sampler, "polling_mode": True}}
        tq.init(OmegaConf.create(conf, flags={"allow_objects": True}))
        players = [Player(f"{name}{seed}", group_size, ranked) for seed in range(seeds)]
        for by_key in [player.run(calls) for player in players]:
            by_key()
        report["logs"] |= {f"{name} {seed}": player.log for seed, player in enumerate(players)}
        report["differences"] = differences()
        tq.close()
        while "TransferQueueController" in str(ray.util.list_named_actors(all_namespaces=True)):
            time.sleep(0.1)
    with open(output, "w") as file:
        json.dump(report, file)
    ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
