"""`get_meta` in its three modes."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace import columns as codec
from headrace.client import fetching
from headrace.client.drivers import Operation, run
from headrace.client.session import Session
from headrace.compat.transfer_queue.address import SAMPLER, Rules
from headrace.compat.transfer_queue.errors import RequestError
from headrace.compat.transfer_queue.hosting import Choice
from headrace.compat.transfer_queue.metadata import BatchMeta
from headrace.compat.transfer_queue.samplers import LENGTH_TAG, require_positive, require_rank, require_whole_groups
from headrace.compat.transfer_queue.schema import Described
from headrace.errors import InvalidArgument, InvalidType, NotFound, Timeout
from headrace.protocol import commands
from headrace.protocol.options import Ranks
from headrace.protocol.replies import Answer, Done, Granted, Table

BUDGET_WINDOW_ROWS = 16384  # of the oldest ready rows, so that a backlog does not slow the token-budget sampler
_NO_VALUES = fetching.Reading(codec.ReadOptions())


def describe(session: Session, partition: str, rows: list[Any] | None, shapes: bool = True) -> Operation[Table | None]:
    """Those of the rows that exist, or all. None if the partition does not."""
    command = commands.Describe(partition=partition, rows=rows, missing_ok=True, shapes=shapes)
    try:
        return (yield from session.call(command, Table))
    except NotFound:
        return None


def common_fields(table: Table) -> list[str]:
    """The sorted names of the fields that are ready on every row."""
    names, states = list(table.fields), [ready for ready, _, _ in table.states]
    return sorted(names[position] for position in set(states[0]).intersection(*states[1:])) if states else []


def meta_of(partition: str, table: Table, fields: tuple[str, ...] | None = None) -> BatchMeta:
    """With these of its fields, or with those that are ready on every row."""
    described: dict[str, Described] = {cells.name: cells for cells in table.shapes}
    if fields is None:
        described = described if table.rows else {**table.fields}
        return BatchMeta._of(partition, table.rows, described, bool(described), table.tags)
    described = {name: described.get(name) or table.fields[name] for name in fields if name in table.fields}
    meta = BatchMeta._of(partition, table.rows, described, False, table.tags)
    needed = {position for position, name in enumerate(table.fields) if name in described}
    whole = [bool(needed) and needed.issubset(ready) for ready, _, _ in table.states]
    meta.production_status[:] = [whole[state] for state in table.state_of]
    return meta


def fetch(
    session: Session, rules: Rules, take: commands.Take, config: Mapping[str, Any], token_budget: int | None
) -> Operation[BatchMeta]:
    take.read, take.poll, take.timeout = "shapes", rules.polling, None if rules.polling else rules.fetch_timeout
    take.outlasts_clear = not rules.polling
    if token_budget is not None and not rules.has_sampler_process:
        raise InvalidArgument("token_budget needs the sampler StreamingTokenBudgetSampler")
    if token_budget is None:
        if take.batch_size is None:
            raise InvalidArgument("get_meta needs a batch_size or a token_budget")
        require_positive(batch_size=take.batch_size)
    if rules.picks == "user" or token_budget is not None:
        _ask_sampler(take, rules, config if token_budget is None else {**config, "token_budget": token_budget})
    elif rules.picks != "sequential" and not _ask_ledger(take, rules, config):
        return _nothing(rules, take, token_budget)
    taken = None
    at_once = take.sampler is None and take.ranks is None
    if at_once:
        # Rows that are there already take one trip. It blocks even on an event loop, as the commit below does.
        taken = run(fetching.take(session, replace(take, poll=True, finish=True, timeout=None), _NO_VALUES))
    if not at_once or not (taken is None or taken[0].rows or rules.polling):
        try:
            taken = yield from fetching.take(session, take, _NO_VALUES)
        except Timeout:
            if token_budget is None:
                raise
    if taken is None:
        return _nothing(rules, take, token_budget)
    granted = taken[0]
    try:
        meta = yield from _meta(session, take, granted)
    except BaseException:
        _give_back(session, take, granted)
        raise
    if granted.lease:
        # Blocking even on an event loop: a cancellation must find no await between this and the caller's result.
        finish = commands.Commit(partition=take.partition, lease=granted.lease, rows=granted.rows, implicit=True)
        finish.instance = granted.instance
        run(session.call(finish, Done))
    return meta if meta or meta.extra_info else _nothing(rules, take, token_budget)


def _give_back(session: Session, take: commands.Take, granted: Granted) -> None:
    if granted.lease and not session.closed:
        run(session.call(commands.Release(partition=take.partition, lease=granted.lease, rows=granted.rows), Done))


def _meta(session: Session, take: commands.Take, granted: Granted) -> Operation[BatchMeta]:
    choice = msgspec.msgpack.decode(granted.result, type=Choice) if granted.result else Choice(granted.rows)
    meta = yield from _meta_of_rows(session, take, granted, choice.rows)
    meta.update_extra_info(choice.extra_info)
    return meta


def _meta_of_rows(session: Session, take: commands.Take, granted: Granted, sampled: list[int]) -> Operation[BatchMeta]:
    if not sampled:
        return BatchMeta.empty()
    if sampled == granted.rows and granted.plan is not None:
        described: dict[str, Described] = {cells.name: cells for cells in granted.plan.fields}
        return BatchMeta._of(take.partition, sampled, described, True, granted.tags)
    table = yield from describe(session, take.partition, sampled)
    return BatchMeta.empty() if table is None else meta_of(take.partition, table, take.fields)


def _nothing(rules: Rules, take: commands.Take, token_budget: int | None) -> BatchMeta:
    """A fetch by tokens never raises for lack of rows: its callers ask again."""
    if not rules.polling and token_budget is None:
        raise RequestError(f"the sampler has no rows of `{take.partition}` for this call by `{take.task}`")
    return BatchMeta.empty()


def _ask_sampler(take: commands.Take, rules: Rules, config: Mapping[str, Any]) -> None:
    take.sampler, take.min_size = SAMPLER, 0  # even with no candidates, it may have an answer cached
    try:
        take.sampler_args = pickle.dumps({"task_name": take.task, "partition_id": take.partition, **config})
    except Exception as error:
        raise InvalidType(f"sampling_config cannot be pickled: {error}") from error
    if rules.picks == "budget":
        take.max_offered = BUDGET_WINDOW_ROWS


def _ask_ledger(take: commands.Take, rules: Rules, config: Mapping[str, Any]) -> bool:
    """A built-in sampler as the terms of a take. False if it would give this caller nothing."""
    rank, index, batch_size = config.get("dp_rank"), config.get("batch_index"), take.batch_size or 0
    if rules.picks == "ranks":
        if rank is None or index is None:
            raise InvalidArgument("RankAwareSampler needs dp_rank and batch_index in sampling_config")
        require_rank(rank)
    else:
        require_whole_groups(batch_size, rules.group_size)
        take.whole_groups = rules.group_size > 1
    if rules.picks == "balanced":
        rank = operator.index(rank or 0)
        if not 0 <= rank < rules.dp_size:
            return False
        take.ranks, take.batch_size = Ranks(rank, rules.dp_size, balance="tokens"), batch_size * rules.dp_size
        take.length, take.default_length, take.series = LENGTH_TAG, 1, "balanced"
    elif rank is not None:
        take.ranks, take.series = Ranks(0, 1), f"rank {operator.index(rank)}"  # each rank picks for itself
    if take.ranks is not None:
        take.index, take.keep = operator.index(index or 0), True
    return True


def call_hook(session: Session, hook: str, *arguments: Any) -> Operation[Any]:
    """Calls a method of the sampler in its process. None if it has no such method."""
    answer = yield from session.call(
        commands.CallSampler(sampler=SAMPLER, args=pickle.dumps((hook, arguments))), Answer
    )
    return pickle.loads(answer.result)
