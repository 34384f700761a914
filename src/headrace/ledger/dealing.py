"""Takes by ranks: one decision for each global batch, with every rank's share reserved together."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from headrace.errors import InvalidArgument
from headrace.ledger import facts, rules
from headrace.ledger.granting import describe_rows, grant
from headrace.ledger.picking import Choice, measure, pick, tidy
from headrace.ledger.records import PRESENT, Caller, Deal, Dealer, Row, Share
from headrace.ledger.state import State
from headrace.ledger.views import OUT, View
from headrace.protocol.commands import SkipBatch, Take
from headrace.protocol.options import Ranks
from headrace.protocol.replies import Done, Ended, Granted
from headrace.scheduling.balance import attention_cost, balance
from headrace.scheduling.micro import micro_batches


def attempt(caller: Caller, take: Take, ranks: Ranks, view: View) -> Granted | Ended | None:
    dealer = view.task.dealers.get(take.series)
    if dealer is not None and dealer.size != ranks.size:
        if not dissolve_if_abandoned(view, take.series):
            raise InvalidArgument(f"`{view.task.name}` is being taken by {dealer.size} ranks, not {ranks.size}")
        dealer = None
    dealer = dealer or Dealer(ranks.size)
    index, where = take.index, view.query.where
    if index is None or (take.follows is not None and take.follows < view.partition.state.loaded_at):
        index = _next_for(dealer, caller, ranks)  # a load begins the count again
    if index >= dealer.ends.get(where, math.inf):
        return Ended()
    deal = dealer.deals.get(index)
    if deal is None or (deal.retired and not any(row.state == PRESENT for s in deal.shares for row in s.rows)):
        if index < dealer.next_index and not take.keep:
            raise InvalidArgument(
                f"batch {index} of `{view.task.name}` has been had by all its ranks and peers; "
                f"the next is {dealer.next_index}, and leaving out the index resumes there"
            )
        if not _deal(take, ranks, view, index):
            if not _over(view, take):
                return None
            name, task = view.partition.name, view.task.name
            view.partition.state.record(
                facts.DealingEnded(name, task, take.series, ranks.size, dealer.next_index, where)
            )
            return Ended()
        deal = view.task.dealers[take.series].deals[index]
    return _serve(caller, take, ranks, view, deal)


def dissolve_if_abandoned(view: View, ticket: str) -> bool:
    """Frees shares that were reserved for a set of ranks that has gone, so that another set can have the rows."""
    state, dealer = view.partition.state, view.task.dealers[ticket]
    alive = any(session in state.sessions and state.sessions[session].attached for session in dealer.sessions)
    in_use = any(share.readers or (alive and share.left) for deal in dealer.deals.values() for share in deal.shares)
    if not in_use:
        state.record(facts.Dissolved(view.partition.name, view.task.name, ticket))
    return not in_use


def _next_for(dealer: Dealer, caller: Caller, ranks: Ranks) -> int:
    """The first batch still in progress that this caller has not had, so that restarted ranks stay in step."""
    reader = (caller.session, ranks.peer)
    unseen = (i for i, deal in dealer.deals.items() if not deal.retired and reader not in deal.shares[ranks.rank].had)
    return min(unseen, default=dealer.next_index)


def go_on(state: State, session: int, command: SkipBatch) -> Done:
    """A rank cannot redo a batch alone, so rows that it gave back and goes on without join a later one."""
    partition = state.partitions.get(command.partition)
    if partition is None or command.lease < max(state.loaded_at, partition.instance):
        return Done()
    task, rank, reader = partition.tasks.get(command.task), command.rank, (session, command.peer)
    deal = task.dealers[""].deals.get(command.index) if task and "" in task.dealers else None
    if task is not None and deal is not None and rank < len(deal.shares):
        share = deal.shares[rank]
        is_last = not share.readers and len({*share.had, reader}) >= deal.peers
        rows = [row.id for row in share.own_rows if is_last and task.held.get(row.id) is share]
        state.record(facts.WentOn(partition.name, task.name, deal.index, rank, reader, rows))
    return Done()


def _final(view: View, take: Take) -> bool:
    rows_come_back = view.task.max_uses > 1 or bool(take.partial)
    return view.exhausted() and not (rows_come_back and view.task.held)


def _over(view: View, take: Take) -> bool:
    return not view.rows and _final(view, take)


def _deal(take: Take, ranks: Ranks, view: View, index: int) -> bool:
    partition = view.partition
    tidy(view, take)
    choice = pick(view, take, last_call=_final(view, take) or view.step_exhausted())
    if choice is None:
        return False
    if not choice.full and ranks.tail == "drop":
        rows = choice.rows
        partition.state.record(facts.Finished(partition.name, view.task.name, rules.ids(rows), "tail"))
        rules.free_finished(partition, rows)
        return False
    length = measure(partition, take) if ranks.balance or take.micro_tokens else None
    shares = _split(choice, ranks, length)
    plans = [facts.SharePlan(rules.ids(rows)) for rows in shares]
    if not take.keep:
        _fill(plans, shares, choice, take, ranks, length)
    partition.state.record(
        facts.Dealt(partition.name, view.task.name, take.series, index, ranks.peers, take.keep, plans)
    )
    return True


def _cost(ranks: Ranks | None) -> Callable[[int], int]:
    return partial(attention_cost, hidden_size=ranks.hidden_size) if ranks and ranks.balance == "attention" else int


def _split(choice: Choice, ranks: Ranks, length: Callable[[Row], int] | None) -> list[list[Row]]:
    units = [[row] for row in choice.rows] if ranks.split_groups else choice.units
    if ranks.balance is not None and length is not None:
        cost = _cost(ranks)
        parts = balance([sum(cost(length(row)) for row in unit) for unit in units], ranks.size, equal_counts=True)
    else:
        each, extra = divmod(len(units), ranks.size)
        starts = [rank * each + min(rank, extra) for rank in range(ranks.size + 1)]
        parts = [list(range(start, stop)) for start, stop in pairwise(starts)]
    return [[row for unit in part for row in units[unit]] for part in parts]


def _fill(
    plans: list[facts.SharePlan],
    shares: list[list[Row]],
    choice: Choice,
    take: Take,
    ranks: Ranks,
    length: Callable[[Row], int] | None,
) -> None:
    """Adds masked rows, so that no rank or micro-batch is empty and the ranks of a tail have equal counts."""
    filler = min(choice.rows, key=length) if length else choice.rows[-1]
    least = 1 if choice.full else max(map(len, shares))
    for plan, rows in zip(plans, shares):
        plan.fill = [filler.id] * max(0, least - len(rows))
    if take.micro_tokens and length:
        filled = [rows + [filler] * len(plan.fill) for plan, rows in zip(plans, shares)]
        for plan, micro in zip(plans, split_by_tokens(filled, take, length)):
            plan.micro = micro
            for part in micro:
                if not part:
                    part.append(len(plan.rows) + len(plan.fill))
                    plan.fill.append(filler.id)


def split_by_tokens(shares: list[list[Row]], take: Take, length: Callable[[Row], int]) -> list[list[list[int]]]:
    budget, lengths = take.micro_tokens or 0, [list(map(length, rows)) for rows in shares]
    for rows, counts in zip(shares, lengths):
        for row, tokens in zip(rows, counts):
            if tokens > budget:
                raise InvalidArgument(f"{row.label} has {tokens} tokens, so it can never fit in micro_tokens={budget}")
    return micro_batches(lengths, budget, take.micro_multiple, _cost(take.ranks))


def _serve(caller: Caller, take: Take, ranks: Ranks, view: View, deal: Deal) -> Granted:
    share = deal.shares[ranks.rank]
    if not share.had and take.max_staleness is not None:
        # A share can wait for its rank across an advance. The bound holds even so: its old rows arrive masked.
        oldest_allowed = view.partition.version - take.max_staleness
        held = [row for row in share.own_rows if view.task.held.get(row.id) is share]
        if stale := [row for row in held if row.stamp is not None and row.stamp < oldest_allowed]:
            rules.drop(view.partition, stale, "stale")  # regenerating would erase the values that they are sent with
    if deal.keep:
        rows, masked = [row for row in share.rows if row.state == PRESENT], list[int]()
        if not rows and share.had:
            return describe_rows(view.partition, take, [])  # a lease would wake the very poller that asks
        if due := [row for row in rows if view.judge(row) != OUT]:  # after a reset, a replay consumes them again
            view.partition.state.record(facts.Finished(view.partition.name, view.task.name, rules.ids(due)))
    else:
        masked = share.plan.masked if share.had else _masked(share, view)
        hidden = set(masked)
        rows = [row for position, row in enumerate(share.rows) if position not in hidden]
    return grant(caller, take, view, rows, facts.Seat(take.series, deal.index, ranks.rank, ranks.peer, masked))


def _masked(share: Share, view: View) -> list[int]:
    """The fillers, and rows that were taken from the share before its rank came."""
    own, held = len(share.plan.rows), view.task.held
    return [position for position, row in enumerate(share.rows) if position >= own or held.get(row.id) is not share]
