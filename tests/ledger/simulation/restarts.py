"""Checks that a ledger which has come back from its files is the same as the one that wrote them."""

from collections import defaultdict

from msgspec.structs import asdict, replace

from headrace.ledger import Caller
from headrace.ledger.recovery import loading
from headrace.protocol import commands as do
from headrace.protocol.replies import Failed, Table
from tests.ledger.bench import Shelves, received
from tests.ledger.simulation.service import finish_work
from tests.ledger.simulation.workers import Call

PROBES = 20
_CUT_INTO_RUNS = ("replaced", "keys", "origins", "stamps", "tags", "fields", "members")
# Their answers tell of times, counts of changes, or processes, all of which begin again.
_NOT_COMPARED = (do.Status, do.Why, do.History, do.Stores, do.Changed, do.Watch, do.CallSampler, do.NextSamplerRequest)


def check_same_state(one, other):
    ours, theirs = _essence(one), _essence(other)
    for name in ours.keys() | theirs.keys():
        assert ours.get(name) == theirs.get(name), f"a restart changed {name}: {ours.get(name)} to {theirs.get(name)}"


def _essence(ledger):
    """What must survive a restart. Tasks that were only named need not, nor how rows are cut into runs."""
    ledger.state.free_all()
    snapshot = loading.decode(ledger.snapshot().finish())
    found = {name: getattr(snapshot, name) for name in ("next_row", "next_serial", "loaded_at", "counters", "sessions")}
    if past := snapshot.past:
        found["marks"] = [(mark.name, mark.in_flight) for mark in past.marks]
        found["log"], found["history"] = past.log, [row for entry in past.history for row in entry.rows]
        for name, archive in ledger.state.past.archives.items():
            ids = list(archive.rows)
            columns = archive.fates.values(ids), archive.tags.read(ids), archive.keys.read(ids)
            found |= {f"row {row}, which has left `{name}`": rest for row, *rest in zip(ids, *columns)}
    for saved in snapshot.partitions:
        table = ledger.state.partitions[saved.name]
        ids = list(table.rows)
        own = {name: value for name, value in asdict(saved).items() if name not in _CUT_INTO_RUNS}
        own["tasks"] = {
            each.name: each
            for each in saved.tasks
            if each.handed or each.done or each.series or each.filter_ended or each.replay
        }
        own["policies"] = [(policy.name, policy.state, dict(policy.by_id)) for policy in saved.policies]
        own["deadlines"], own["replaced"] = dict(saved.deadlines), set(saved.replaced)
        own["columns"] = [table.keys.read(ids), table.groups.labels(ids), table.origins.values(ids)]
        own["columns"] += [table.tags.read(ids), table.first_tags.read(ids), table.stamps.by_row.values(ids)]
        for name, field in table.fields.items():
            cells = [[(chunk.blob.id, chunk.span(at, 1)) for chunk, at in field.segments(row)] for row in ids]
            own[f"field {name}"] = field.form, field.ready, field.open, cells
        found |= {f"{name} of `{saved.name}`": value for name, value in own.items()}
    return found


def check_same_answers(service, requests, workers):
    """Sends the same new calls to the ledger, caches and all, and to one from its files. The first is then spoilt."""
    old, new, now = service.ledger, service.from_disk(), service.now
    recorded = [old.cancel(caller, now) for caller in list(old.waits.all)] + list(finish_work(old, now))
    new.replay(fact for effects in recorded for fact in effects.facts)
    new.take_over(old.state, now)
    for session in old.state.sessions:
        old.budget.release(session)
    for task in (task for partition in old.state.partitions.values() for task in partition.tasks.values()):
        task.replayed_at = None  # the wait for a last advance begins again
    for number in range(2**40, 2**40 + PROBES):
        worker = requests.rng.choice(workers)
        call = Call(Caller(worker.session, 3, number), *requests.next(worker), service.stores()[:1])
        if _is_comparable(old, call.command):
            ours, theirs = (_ask(ledger, call, now) for ledger in (old, new))
            assert ours == theirs, f"{call.command} gets {ours}, but after a restart {theirs}"
            worker.hear(call.command, ours)
    check_same_state(old, new)


def _is_comparable(ledger, command):
    if isinstance(command, do.Take):
        # A weighted draw has the same chances, but depends on the order in which its pool was filled.
        return not command.sampler and not (command.order and command.order.by == "priority")
    if do.may_add_rows(command) and (partition := ledger.state.partitions.get(command.partition)):
        return partition.settings.ratio is None  # a ratio learns the batch size again from the next take
    if isinstance(command, do.Rewind) and command.tasks:  # a task that was only named is unknown after a restart
        every = [task for partition in ledger.state.partitions.values() for task in partition.tasks.values()]
        return set(command.tasks) <= {task.name for task in every if task.handed}
    return not isinstance(command, _NOT_COMPARED)


def _ask(ledger, call, now):
    shelves = Shelves(first_blob=call.caller.call)
    shelves.stores = defaultdict(dict)
    every = [ledger.handle(call.caller, call.message(shelves), now), *finish_work(ledger, now)]
    ledger.cancel(call.caller, now)
    reply = next((reply for effects in every for _, reply in received(effects)), None)
    if isinstance(reply, Table):
        return replace(reply, tasks=[], states=[(ready, unfinished) for ready, unfinished, _ in reply.states])
    if (plan := getattr(reply, "plan", None)) and len(set(plan.rows)) < len(plan.rows):
        reply.plan = None  # a row that fills a shard up may be sent once or twice
    return reply.kind if isinstance(reply, Failed) else reply
