"""Checks that no call waits when it could be answered, and that blocked puts go in in order."""

from dataclasses import dataclass

from headrace.ledger.commands.budget import MemoryBudget
from headrace.ledger.waiting.puts import MAX_PATIENCE_SECONDS, PATIENCE_SECONDS
from headrace.protocol import commands as do
from tests.ledger.simulation.service import finish_work


def ask_a_copy(service):
    """Sends each waiting take and watch to a ledger that has built its indexes afresh, and has never seen the call."""
    waiters = [each for each in service.ledger.waits.all.values() if _depends_on_state_alone(each.command)]
    copy = service.from_snapshot() if waiters else None
    for waiter in waiters:
        queues = copy.waits.takes if isinstance(waiter.command, do.Take) else copy.waits.watches
        copy.waits.submit(waiter.caller, waiter.command, queues)
        replies = [reply for effects in [copy.settle(), *finish_work(copy, service.now)] for reply in effects.replies]
        assert not replies, f"{waiter.command} was left waiting, but a new call gets {replies}"
        copy.cancel(waiter.caller, service.now)


def _depends_on_state_alone(command):
    if isinstance(command, do.Watch):
        return command.changed_since is None  # a copy counts changes from zero
    return isinstance(command, do.Take) and command.sampler is None


def ask_again(service, everyone):
    """For what a copy lacks: samplers, reservations, and what a waiter has seen. It brings indexes up to date."""
    waits = service.ledger.waits
    for waiter in list(waits.all.values()):
        if everyone or not (_depends_on_state_alone(waiter.command) or isinstance(waiter.command, do.ReserveSpace)):
            place = waiter.place
            waits.retry(waiter)
            assert not waits.replies, f"{waiter.command} was left waiting, but another look gives {waits.replies}"
            if isinstance(waiter.command, do.ReserveSpace) and waiter.place != place:
                break  # a put that lacks two things has changed queues, and so no longer holds up those behind it
    service.carry_out(service.ledger.settle())


def check_blocked_puts(service, reservations):
    """Each needs a reason in a budget that has counted from nothing."""
    ledger = service.ledger
    puts = [each for each in ledger.waits.all.values() if isinstance(each.command, do.ReserveSpace)]
    budget = MemoryBudget(ledger.state, ledger.settings.max_rows, service.max_tag_bytes)
    for name in ledger.state.partitions:
        budget.recount(name)
    for caller, request in reservations.values():
        budget.reserve(caller, request)
    assert +budget.reserved == +ledger.budget.reserved, "a reservation was lost, or outlived its call"
    budget.queues = ledger.budget.queues
    for put in puts:
        assert budget.obstacle(put.command, put.caller, put.arrival), f"{put.command} was left waiting for nothing"
    for resource, queue in budget.queues.items():
        assert list(queue.values()) == sorted(queue.values()), f"the queue for {resource} is out of order"
        first = ledger.waits.all[next(iter(queue))]
        assert budget.obstacle(first.command, first.caller, -1) or _queues_elsewhere(budget, first), f"{resource} idles"


def _queues_elsewhere(budget, put):
    return budget.obstacle(put.command, put.caller, put.arrival).resource != put.place


@dataclass
class _First:
    waiter: object
    passable_at: float
    patience: float = PATIENCE_SECONDS


class PutOrder:
    """A later put may pass the first in a queue only when a timer allows it: after 1 s, 2 s more, and so on."""

    def __init__(self):
        self._firsts, self._arrivals, self._places = {}, {}, {}

    def check(self, ledger, admitted, now, on_timer):
        """Call after every entrance. `admitted` has the caller and the needs of each put that it let in."""
        firsts = {resource: ledger.waits.all[next(iter(queue))] for resource, queue in ledger.budget.queues.items()}
        self._firsts = {each: first for each, first in self._firsts.items() if firsts.get(each) is first.waiter}
        for resource, first in self._firsts.items():
            passers = [
                request
                for caller, request in admitted
                if self._arrivals.get(caller, float("inf")) > first.waiter.arrival
                and _needs(ledger, request, resource)
                # One whose own queue lets it pass jumps the others too, or two queues could hold it in turn for ever.
                and not (on_timer and self._places.get(caller) != resource)
            ]
            if passers:
                assert on_timer and now >= first.passable_at, f"{passers[0]} went before {first.waiter.command}"
                first.patience = min(2 * first.patience, MAX_PATIENCE_SECONDS)
                first.passable_at = now + first.patience
        for resource, waiter in firsts.items():
            self._firsts.setdefault(resource, _First(waiter, now + PATIENCE_SECONDS))
        self._arrivals = {caller: waiter.arrival for caller, waiter in ledger.waits.all.items()}
        self._places = {caller: waiter.place for caller, waiter in ledger.waits.all.items()}


def _needs(ledger, request, resource):
    """Rows that may join a group which has begun do not queue, or that group could never be freed."""
    partition = ledger.state.partitions.get(request.partition)
    size = partition.settings.group_size if partition else None
    if request.groups is not None or (size and request.repeat % size):
        return False
    kind, which = resource
    needs = {
        "rows": True,
        "tags": request.tag_bytes,
        "policy": which == request.partition,
        "store": which in request.stores,
    }
    return needs.get(kind, False)
