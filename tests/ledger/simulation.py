"""The real ledger among simulated workers, stores and faults. One seed replays one history.

python -m tests.ledger.simulation --steps 1000000
"""

import argparse
import copy
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from headrace.ledger import Caller, Ledger, facts
from headrace.ledger.image import Image
from headrace.protocol import commands as do
from headrace.protocol.options import Gate, Order, PartitionSettings, Ranks
from headrace.protocol.replies import Done, Failed, Granted
from tests.ledger.auditor import Auditor
from tests.ledger.bench import Shelves, store_status

EPISODE_STEPS = 500
TASKS = ("gen", "score", "train")
_facts = msgspec.msgpack.Decoder(list[facts.AnyFact])
_commands = msgspec.msgpack.Decoder(do.LedgerCommand)


@dataclass
class Call:
    caller: Caller
    command: object
    values: list
    outcome: object = None  # the first answer, if there has been one


@dataclass
class Worker:
    session: int
    call: Call | None = None
    batches: list = field(default_factory=list)  # (take, lease, rows)
    places: dict = field(default_factory=dict)  # where its stream is, by partition and rank


def random_settings(rng):
    def maybe(value, chance=0.3):
        return value if rng.random() < chance else None

    return PartitionSettings(
        group_size=maybe(2, 0.7),
        tasks=maybe(TASKS, 0.8),
        generator="gen",
        gate=maybe(Gate(3, rng.randrange(3), maybe(4))),
        quota=maybe(3, 0.2),
        group_timeout=maybe(40.0, 0.2),
        drop_uniform=maybe("reward"),
        uses=maybe({"train": 2}, 0.2),
        keep_rows=maybe(20, 0.15),
        max_tries=maybe(2),
    )


class Simulation:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.settings = {name: random_settings(self.rng) for name in ("p", "q")}
        self.ranked = {name: self.rng.choice([None, None, 1, 2]) for name in self.settings}  # peers of `train`
        self.ledger, self.shelves = Ledger(service=1), Shelves()
        self.auditor = Auditor(self.shelves, self.settings)
        self.snapshot, self.journal, self.checkpoint = self.ledger.snapshot(), [], None
        self.serial, self.calls, self.network = itertools.count(1), {}, []
        self.happened = Counter()
        self.workers = [self.new_worker() for _ in range(6)]
        self.replicas = self.rng.choice([1, 2])
        for _ in range(2):
            self.add_store()

    def new_worker(self):
        worker = Worker(next(self.serial))
        self.carry_out(self.ledger.attach(worker.session, f"worker{worker.session}", self.now))
        return worker

    def add_store(self):
        self.shelves.stores[store := next(self.serial)] = {}
        self.carry_out(self.ledger.store_joined(store_status(store), [], self.now))

    # What workers do

    def cells(self, names, count):
        return {name: [(next(self.serial),) * self.rng.randrange(4) for _ in range(count)] for name in names}

    def random_take(self, worker, name):
        rng, task = self.rng, self.rng.choice(TASKS)
        take = do.Take(partition=name, task=task, batch_size=rng.choice([2, 4]), timeout=rng.choice([0.0, 3.0, 9.0]))
        take.fields = {"gen": ("prompt", "response"), "score": ("response",), "train": ("response", "score")}[task]
        take.lease_timeout = rng.choice([None, None, 20.0])
        if task == "gen":
            take.partial, take.min_size = ("response",), rng.choice([None, 1])
            return take
        take.whole_groups = rng.random() < 0.4
        if task == "score":
            take.where = rng.choice([None, None, None, {"reward": {"exists": False}}])
            take.order = rng.choice([None, None, Order("random"), Order("highest", "kind"), Order("priority", "kind")])
            take.until = rng.choice(["end", "end", "step"])
            take.max_tokens = rng.choice([None, None, 12])
            return take
        take.max_staleness, take.on_stale = rng.choice([(None, "drop"), (1, "drop"), (1, "regenerate"), (2, "wait")])
        take.where = rng.choice([None, None, None, {"reward": {">": 0}}])
        if peers := self.ranked[name]:
            take.ranks = Ranks(rng.randrange(2), 2, peers, balance=rng.choice([None, "tokens"]))
            take.length, take.micro_tokens = "response", rng.choice([None, 40])
            if rng.random() < 0.5:
                take.index, take.follows = worker.places.get((name, take.ranks.rank), (None, None))
        return take

    def finish(self, worker):
        rng = self.rng
        take, lease, held = batch = rng.choice(worker.batches)
        rows = rng.sample(held, rng.randrange(1, len(held) + 1)) if held and rng.random() < 0.3 else list(held)
        held[:] = [row for row in held if row not in rows]
        if not held:
            worker.batches.remove(batch)
        where, luck = {"partition": take.partition, "lease": lease, "rows": rows}, rng.random()
        if luck < 0.1:
            return do.Release(**where, failed=rng.random() < 0.5), []
        if luck < 0.13:
            return do.Drop(**where, reason="bad", whole_group=rng.random() < 0.7), []
        command = do.Commit(**where)
        values = [self.cells({"gen": ["response"], "score": ["score"], "train": []}[take.task], len(rows))]
        if take.task == "gen" and rng.random() < 0.6:
            command.done = [rng.random() < 0.6 for _ in rows]
        elif take.task == "gen" and rng.random() < 0.2:
            command.emit, command.emit_again = do.NewRows(2), rng.random() < 0.3
            values = [rng.choice([values[0], {}]), self.cells(["response"], 2)]
        elif take.task == "score":
            command.tags = [{"reward": rng.randrange(3)} for _ in rows]
        return command, values

    def random_command(self, worker):
        rng, name = self.rng, self.rng.choice("pppq")
        luck, partition = rng.random(), self.ledger.state.partitions.get(name)
        some = rng.sample(sorted(partition.rows), min(2, len(partition.rows))) if partition else []
        where = {"partition": name, "settings": self.settings[name]}
        if worker.batches and luck < 0.6:
            return self.finish(worker)
        luck, group = rng.random(), f"g{self.now // 20 + rng.randrange(3):.0f}"
        if luck < 0.2:
            new = do.NewRows(rng.randrange(1, 3), rng.choice([1, 1, 2]))
            new.tags = [{"kind": rng.randrange(3)} for _ in range(new.count * new.repeat)]
            new.groups = [group] * len(new.tags) if rng.random() < 0.3 else None
            new.keys = [f"k{rng.randrange(200)}" for _ in new.tags] if rng.random() < 0.3 else None
            return do.Put(**where, rows=new), [self.cells(["prompt"], new.count)]
        if luck < 0.23 and worker.places:
            (name, rank), (index, lease) = rng.choice(sorted(worker.places.items()))
            return do.SkipBatch(partition=name, task="train", lease=lease, index=index - 1, rank=rank, peer=0), []
        if luck < 0.86:
            return self.random_take(worker, name), []
        if luck < 0.88:
            return do.Update(partition=name, rows=some, version=rng.choice([None, 0])), [
                self.cells(["score"], len(some))
            ]
        rare = [do.Seal(**where), do.Clear(partition=name)] if rng.random() < 0.15 else []
        chores = [
            *[do.Advance(**where)] * 4,
            do.Delete(partition=name, rows=some[:1]),
            do.Reset(partition=name, task=rng.choice(TASKS), rows=some),
            do.CloseGroups(partition=name, groups=[group]),
            do.FailGroups(**where, groups=[group], reason="failed", after=rng.choice([0.0, 10.0])),
            do.Status(),
            do.Describe(partition=name),
        ]
        return rng.choice(chores + rare), []

    def act(self, worker):
        command, values = self.random_command(worker)
        worker.call = call = Call(Caller(worker.session, 0, next(self.serial)), command, values)
        self.calls[call.caller] = call
        self.network.append(call)
        if self.rng.random() < 0.1:
            self.network.append(call)  # a retry that crosses the first answer

    # The service around the ledger

    def deliver(self, call):
        session = self.ledger.state.sessions.get(call.caller.session)
        if session is None or not session.attached:
            return
        command = _commands.decode(msgspec.msgpack.encode(call.command))
        stores = self.rng.sample(sorted(self.shelves.stores), self.replicas)
        for name, columns in zip(("write", "emit_write"), call.values):
            setattr(command, name, self.shelves.write(columns, stores) if columns else None)
        effects = self.ledger.handle(call.caller, command, self.now)
        if not isinstance(command, do.Take) and isinstance(dict(effects.replies).get(call.caller), Failed):
            assert not effects.facts, f"a refused {type(command).__name__} changed something"
        self.carry_out(effects)

    def carry_out(self, effects):
        if effects.facts:
            self.journal.append(msgspec.msgpack.encode(effects.facts))
        # In the order in which things happened: an answer counts from the fact that records it.
        replies = dict(effects.replies)
        for fact in effects.facts:
            self.happened[type(fact).__name__] += 1
            if isinstance(fact, facts.Answered) and (caller := Caller(fact.session, fact.slot, fact.call)) in replies:
                self.answer(caller, replies.pop(caller), anew=True)
            elif isinstance(fact, facts.Unleased) and fact.how in ("lease timed out", "host went silent"):
                self.auditor.revoke(lambda serial, hold, lease=fact.lease: serial == lease)
            self.auditor.decided(fact)
        for caller, reply in replies.items():
            self.answer(caller, reply, anew=False)
        self.shelves.collect(effects.garbage)

    def answer(self, caller, reply, anew):
        call = self.calls.get(caller)
        if call is None:
            return
        self.happened[type(reply).__name__] += 1
        assert not isinstance(reply, Failed) or reply.kind != "InternalError"
        if anew:
            assert not isinstance(call.outcome, Done), f"{type(call.command).__name__} took effect twice"
            self.auditor.answered(caller.session, call.command, call.values, reply, self.now)
            call.outcome = reply
        elif isinstance(reply, Done) and not isinstance(call.command, do.SkipBatch):
            assert reply == call.outcome, "a retry got another answer"
        worker = next((worker for worker in self.workers if worker.call is call), None)
        if worker is not None and self.rng.random() < 0.05:
            self.network.append(call)  # the answer is lost
        elif worker is not None:
            worker.call = None
            if isinstance(call.command, do.Take):  # a real retry is sent only while no answer has come
                self.network = [each for each in self.network if each is not call]
            if isinstance(reply, Granted) and reply.lease:
                rows = [row for position, row in enumerate(reply.rows) if position not in reply.masked]
                worker.batches.append((call.command, reply.lease, rows))
                if ranks := call.command.ranks:
                    worker.places[call.command.partition, ranks.rank] = (reply.index + 1, reply.lease)

    # Faults

    def kill(self, worker):
        self.auditor.revoke(lambda _, hold: hold.session == worker.session)
        self.carry_out(self.ledger.detach(worker.session, self.now))
        successor = self.workers[self.workers.index(worker)] = self.new_worker()
        successor.batches = worker.batches[:1]  # it only seemed dead, and its late commit is on the way

    def abandon(self, worker):
        call, worker.call = worker.call, None
        if isinstance(call.outcome, Granted):
            self.auditor.revoke(lambda serial, _: serial == call.outcome.lease)
        abandon = do.Abandon(slot=call.caller.slot, call=call.caller.call)
        self.carry_out(self.ledger.handle(Caller(worker.session, 0, 0), abandon, self.now))

    def lose_store(self):
        store = self.rng.choice(sorted(self.shelves.stores))
        del self.shelves.stores[store]
        self.carry_out(self.ledger.store_down(store, 0.0, self.now))
        self.add_store()

    def restart(self):
        before, self.ledger = self.ledger, Ledger(service=1, now=self.now)
        self.ledger.restore(self.snapshot)
        for fact in itertools.chain.from_iterable(map(_facts.decode, self.journal)):
            self.ledger.replay(fact)
        assert essence(self.ledger) == essence(before), "a restart changed the state"
        self.ledger.resume(self.now)
        for hold in self.auditor.holds.values():
            hold.ends_by = min(hold.ends_by, self.now) if hold.take.lease_timeout else hold.ends_by
        for store, blobs in self.shelves.stores.items():
            self.carry_out(self.ledger.store_joined(store_status(store), set(blobs), self.now))
        for worker in self.workers:
            self.carry_out(self.ledger.attach(worker.session, "", self.now))
            if worker.call is not None:
                self.network.append(worker.call)

    def save(self):
        if all(blob.homes for blob in self.ledger.state.blobs.by_id.values()):
            image, saved = self.ledger.checkpoint()
            packs = [self.shelves.bytes_of(spans, saved.homes) for spans in saved.packs]
            self.checkpoint = image, packs, copy.deepcopy(self.auditor.rows)

    def load(self):
        image, packs, rows = self.checkpoint
        writes = [self.shelves.write({"": [tuple(pack)]}, [min(self.shelves.stores)]) for pack in packs]
        for write in writes:
            write.columns = []
        self.auditor.rows, self.auditor.holds = copy.deepcopy(rows), {}
        caller = Caller(self.workers[0].session, 1, next(self.serial))
        effects = self.ledger.handle(caller, do.Load(packs=writes, image=image), self.now)
        assert (caller, Done()) in effects.replies, effects.replies
        self.carry_out(effects)

    def step(self):
        rng, luck = self.rng, self.rng.random()
        worker = rng.choice(self.workers)
        self.now += rng.random()
        self.carry_out(self.ledger.tick(self.now))
        if luck < 0.01:
            self.kill(worker)
        elif luck < 0.02:
            self.restart()
        elif luck < 0.025:
            self.snapshot, self.journal = self.ledger.snapshot(), []
        elif luck < 0.027:
            self.lose_store()
        elif luck < 0.032:
            self.save()
        elif luck < 0.034 and self.checkpoint:
            self.load()
        elif luck < 0.05 and worker.call and isinstance(worker.call.command, do.Take):
            self.abandon(worker)
        elif worker.call is None:
            self.act(worker)
        if self.network and rng.random() < 0.9:
            self.deliver(self.network.pop(rng.randrange(len(self.network))))
        self.check()

    def check(self):
        ledger = self.ledger
        ledger.validate()
        for store, status in ledger.state.blobs.stores.items():
            assert self.shelves.live_bytes(store) == status.stored_bytes, "bytes leaked, or were freed too soon"
        for waiter in list(ledger.waits.all.values()):
            ledger.waits.attempt(waiter)
            assert ledger.waits.why(waiter), "a wait cannot say what it waits for"
        assert not ledger.waits.replies, f"a take was left waiting for rows that were there: {ledger.waits.replies}"
        self.carry_out(ledger.settle())

    def drain(self):
        """With the faults over, every row that is left can still be finished: none is lost in between."""
        for worker in list(self.workers):
            self.kill(worker)
        session = self.workers[0].session

        def call(command, values=()):
            made = Call(Caller(session, 2, next(self.serial)), command, [*values])
            self.calls[made.caller] = made
            self.deliver(made)
            return made.outcome

        for name in list(self.ledger.state.partitions):
            partition = self.ledger.state.partitions[name]
            call(do.Seal(partition=name))
            for _ in range(len(partition.rows) + 2):
                call(do.Advance(partition=name))
                for task in TASKS:
                    while (got := call(do.Take(partition=name, task=task, poll=True))) is not None:
                        call(do.Commit(partition=name, lease=got.lease, rows=got.rows), [{}])
            for task in TASKS:
                assert not partition.unfinished(partition.task(task)), f"`{task}` can never finish `{name}`"
            call(do.Clear(partition=name))
        self.check()
        assert not any(self.shelves.stores.values()), "bytes outlived their rows"


def essence(ledger):
    """What must survive a restart. Names that were only asked for, never written or finished, need not."""
    image, result = msgspec.msgpack.decode(ledger.snapshot(), type=Image), []
    for saved in image.partitions:
        partition = ledger.state.partitions[saved.name]
        fields = partition.written.items()
        rows = [
            (row.id, row.key, row.tags, row.stamp, row.state, row.tries, row.holds, row.group and row.group.id,
             {name for name, task in partition.tasks.items() if row.done & task.bit},
             {name: [(c.blob.id, c.span(at, 1)) for c, at in f.segments(row.id)] for name, f in fields},
             {name for name, f in fields if row.ready & f.bit})
            for row in partition.rows.values()
        ]  # fmt: skip
        tasks = {task.name: task for task in saved.tasks if task.handed or task.finished or task.dealers}
        counters = (saved.version, saved.sealed, saved.admitted, saved.step, saved.dropped, saved.forbidden)
        counters += (saved.closed_step, set(saved.filter_ended))
        result.append((saved.name, saved.instance, rows, tasks, saved.groups, counters))
    return result, image.next_row, image.sessions, sorted((blob.id, blob.homes) for blob in image.blobs)


def simulate(seed, steps=EPISODE_STEPS):
    simulation = Simulation(seed)
    for _ in range(steps):
        simulation.step()
    simulation.drain()
    return simulation.happened


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    args, happened = parser.parse_args(), Counter()
    for seed in range(args.seed, args.seed + -(-args.steps // EPISODE_STEPS)):
        try:
            happened += simulate(seed)
        except Exception:
            print(f"failed; replay with --seed {seed} --steps 1")
            raise
    print(f"{args.steps} steps kept every promise: {dict(happened.most_common())}")


if __name__ == "__main__":
    main()
