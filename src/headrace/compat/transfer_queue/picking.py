"""`get_meta` in its three modes."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from headrace.client import lowlevel
from headrace.client.drivers import Operation
from headrace.client.session import Session
from headrace.compat.transfer_queue.address import SAMPLER, Rules
from headrace.compat.transfer_queue.errors import RequestError
from headrace.compat.transfer_queue.hosting import Choice
from headrace.compat.transfer_queue.metadata import BatchMeta
from headrace.compat.transfer_queue.samplers import LENGTH_TAG, require_positive, require_rank, require_whole_groups
from headrace.compat.transfer_queue.schema import Described
from headrace.errors import InvalidArgument, InvalidType, NotFound, Timeout
from headrace.protocol.options import Ranks
from headrace.protocol.replies import Granted, Table

BUDGET_WINDOW_ROWS = 16384  # of the oldest ready rows, so that a backlog does not slow the token-budget sampler


def describe(session: Session, partition: str, rows: list[Any] | None, shapes: bool = True) -> Operation[Table | None]:
    """Those of the rows that exist, or all. None if the partition does not."""
    try:
        return (yield from lowlevel.describe_rows(session, partition, rows, shapes=shapes))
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
    session: Session,
    rules: Rules,
    partition: str,
    task: str,
    fields: tuple[str, ...],
    batch_size: int | None,
    config: Mapping[str, Any],
    token_budget: int | None,
) -> Operation[BatchMeta]:
    if token_budget is not None and not rules.has_sampler_process:
        raise InvalidArgument("token_budget needs the sampler StreamingTokenBudgetSampler")
    if token_budget is None:
        if batch_size is None:
            raise InvalidArgument("get_meta needs a batch_size or a token_budget")
        require_positive(batch_size=batch_size)
    options: dict[str, Any] | None = {"batch_size": batch_size}
    if rules.picks == "user" or token_budget is not None:
        budget = {} if token_budget is None else {"token_budget": token_budget}
        choice = _hosted_sampler(rules, {"task_name": task, "partition_id": partition, **config, **budget})
        options = {"batch_size": batch_size, "choice": choice}
    elif rules.picks != "sequential":
        options = _built_in_sampler(rules, batch_size or 0, config)
    meta: BatchMeta | None = None
    if options is not None:
        options["make_result"] = partial(_meta, session, partition, fields)
        options["wait"], options["timeout"] = not rules.polling, None if rules.polling else rules.fetch_timeout
        try:
            meta = yield from lowlevel.consume(session, partition, task, fields, **options)
        except Timeout:
            if token_budget is None:
                raise
    if meta is not None and (meta or meta.extra_info):
        return meta
    # A fetch by tokens never raises for lack of rows: its callers ask again.
    if not rules.polling and token_budget is None:
        raise RequestError(f"the sampler has no rows of `{partition}` for this call by `{task}`")
    return BatchMeta.empty()


def _meta(session: Session, partition: str, fields: tuple[str, ...], granted: Granted) -> Operation[BatchMeta]:
    choice = msgspec.msgpack.decode(granted.result, type=Choice) if granted.result else Choice(granted.rows)
    if choice.rows and choice.rows == granted.rows and granted.plan is not None:
        described: dict[str, Described] = {cells.name: cells for cells in granted.plan.fields}
        meta = BatchMeta._of(partition, choice.rows, described, True, granted.tags)
    else:
        table = (yield from describe(session, partition, choice.rows)) if choice.rows else None
        meta = BatchMeta.empty() if table is None else meta_of(partition, table, fields)
    meta.update_extra_info(choice.extra_info)
    return meta


def _hosted_sampler(rules: Rules, config: dict[str, Any]) -> lowlevel.Sampled:
    try:
        pickled = pickle.dumps(config)
    except Exception as error:
        raise InvalidType(f"sampling_config cannot be pickled: {error}") from error
    return lowlevel.Sampled(SAMPLER, pickled, BUDGET_WINDOW_ROWS if rules.picks == "budget" else None)


def _built_in_sampler(rules: Rules, batch_size: int, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options of `consume` that make the ledger choose as this sampler would. None if the caller gets no rows."""
    rank, index, choice = config.get("dp_rank"), config.get("batch_index"), None
    if rules.picks == "ranks":
        if rank is None or index is None:
            raise InvalidArgument("RankAwareSampler needs dp_rank and batch_index in sampling_config")
        require_rank(rank)
    else:
        require_whole_groups(batch_size, rules.group_size)
    if rules.picks == "balanced":
        rank = operator.index(rank or 0)
        if not 0 <= rank < rules.dp_size:
            return None
        ranks, batch_size = Ranks(rank, rules.dp_size, balance="tokens"), batch_size * rules.dp_size
        choice = lowlevel.Numbered("balanced", operator.index(index or 0), ranks, LENGTH_TAG)
    elif rank is not None:  # each rank picks for itself
        choice = lowlevel.Numbered(f"rank {operator.index(rank)}", operator.index(index or 0), Ranks(0, 1))
    return {"batch_size": batch_size, "whole_groups": rules.picks != "ranks" and rules.group_size > 1, "choice": choice}


def call_hook(session: Session, hook: str, *arguments: Any) -> Operation[Any]:
    """Calls a method of the sampler in its process. None if it has no such method."""
    return pickle.loads((yield from lowlevel.call_sampler(session, SAMPLER, pickle.dumps((hook, arguments)))))
