"""Who puts, gets, lists and clears rows, and how fast."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from headrace.cli.text import rate, table
from headrace.protocol.status import Call
from headrace.settings import format_bytes, format_duration

MIN_SECONDS = 1.0
MAX_ALIKE = 4  # lines for the processes of one title that make one kind of call


class CallRates(Struct, kw_only=True):
    """One process's calls of one kind."""

    caller: str
    call: str
    calls_per_second: float = 0.0
    rows_per_second: float = 0.0
    bytes_per_second: float = 0.0
    failed: int = 0
    seconds_since_last: float = float("inf")


class Traffic(Struct, kw_only=True):
    seconds: float  # that the rates cover
    callers: list[CallRates]


def measure_calls(calls: Iterable[Call], latest: Sequence[Call], start: float, now: float) -> Traffic:
    """`calls` hold all that ended since `start`. `latest` adds the callers that have been quiet since then."""
    seconds, found = max(now - start, MIN_SECONDS), dict[tuple[str, str], CallRates]()

    def rates_of(call: Call) -> CallRates:
        if (rates := found.get((call.worker, call.kind))) is None:
            rates = found[call.worker, call.kind] = CallRates(caller=call.worker, call=call.kind)
        rates.seconds_since_last = min(rates.seconds_since_last, max(0.0, now - call.ended))
        return rates

    for call in calls:
        if call.ended >= start:
            rates = rates_of(call)
            rates.calls_per_second += 1 / seconds
            rates.rows_per_second += call.rows / seconds
            rates.bytes_per_second += call.nbytes / seconds
            rates.failed += bool(call.error)
    for call in latest:
        rates_of(call)
    return Traffic(seconds=seconds, callers=[found[name] for name in sorted(found)])


def describe_calls(traffic: Traffic) -> list[str]:
    alike: defaultdict[tuple[str, str], list[CallRates]] = defaultdict(list)
    for rates in traffic.callers:
        alike[rates.caller.rpartition(" on ")[0], rates.call].append(rates)
    rows = []
    for (title, call), group in sorted(alike.items()):
        if len(group) <= MAX_ALIKE:
            rows += [_row(rates.caller, call, [rates]) for rates in group]
        else:
            rows.append(_row(f"{title or 'untitled'}, {len(group):,} processes", call, group))
    heading = (f"CALLER, LAST {format_duration(traffic.seconds)}", "CALL", "CALLS/S", "ROWS/S", "BYTES/S", "LATEST", "")
    return table([heading, *rows], "<<>>>><")


def _row(name: str, call: str, group: list[CallRates]) -> tuple[str, ...]:
    nbytes, failed = sum(each.bytes_per_second for each in group), sum(each.failed for each in group)
    return (
        name,
        call,
        rate(sum(each.calls_per_second for each in group)),
        rate(sum(each.rows_per_second for each in group)),
        format_bytes(round(nbytes)) if nbytes else "-",
        f"{format_duration(min(each.seconds_since_last for each in group))} ago",
        f"{failed:,} failed" if failed else "",
    )
