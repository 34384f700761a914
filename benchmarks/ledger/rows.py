"""What many rows cost: in memory, and to a take whose filter keeps changing."""

from time import perf_counter as now

import numpy as np

from benchmarks.ledger.measure import cpu_seconds, one_core, print_head, print_row, private_bytes, require, serving

BATCH, GROUP = 50, 8
SOURCES = ["math", "code", "chat", "tools"]
FIELDS = ["prompt", "response", "log_probs", "reward", "advantage"]


def make_batch(rng):
    """Columns and tags. Cells are short, because the ledger never sees their bytes."""
    prompts, responses = rng.lognormal(3.2, 0.7, (2, BATCH)).astype(int) + 1
    columns = [
        [rng.integers(150_000, size=length, dtype=np.int32) for length in prompts],
        [rng.integers(150_000, size=length, dtype=np.int32) for length in responses],
        [-rng.random(length, np.float32) for length in responses],
        *rng.random((2, BATCH), np.float32),
    ]
    tags = [{"level": int(rng.integers(1, 1000)), "source": str(rng.choice(SOURCES))} for _ in range(BATCH)]
    return dict(zip(FIELDS, columns)), tags


def fill(partition, count, keys=False, staged=False):
    """Adds rows of five fields and two tags. With `staged`, a stage of its own writes each field after the first."""
    rng = np.random.default_rng(0)
    batches = [make_batch(rng) for _ in range(64)]
    for number in range(count // BATCH):
        columns, tags = batches[number % len(batches)]
        names = [rng.bytes(16).hex() for _ in range(BATCH)] if keys else None
        rows = partition.put({"prompt": columns["prompt"]} if staged else columns, tags=tags, keys=names)
        for field in FIELDS[1:] if staged else ():
            partition.take(field, ["prompt"], BATCH, numpy=True, lazy=True).commit({field: columns[field]})
    require(partition.count() == count // BATCH * BATCH, "the number of rows")
    got = partition.get(names or rows, numpy=True)
    require(all(np.array_equal(*pair) for field in FIELDS for pair in zip(got[field], columns[field])), "the values")


def report_memory(args):
    print_head(f"Memory at {args.rows:,} rows of five fields and two tags", "Rows", "Bytes a row")
    for name, settings, options in (
        ("Plain", {}, {}),
        (f"In groups of {GROUP}", {"group_size": GROUP}, {}),
        ("With keys of 32 characters", {}, {"keys": True}),
        ("Written by five stages", {}, {"staged": True}),
    ):
        with serving() as (service, client):
            fill(client.partition("warm-up", **settings), 4 * BATCH, **options)  # whatever is set up on first use
            partition, before = client.partition("rows", **settings), private_bytes(service)
            fill(partition, args.rows, **options)
            print_row(name, f"{(private_bytes(service) - before) / partition.count():,.0f}")


@one_core()
def report_filter(args):
    with serving() as (service, client):
        partition, prompts = client.partition("filter"), args.ready // GROUP
        for numbers in np.array_split(np.arange(prompts * GROUP) // GROUP, max(1, args.ready // BATCH)):
            partition.put({"number": numbers}, tags=[{"prompt": number} for number in numbers.tolist()])

        def take(number):
            began = cpu_seconds(service)
            batch = partition.take("reward", ["number"], GROUP, where={"prompt": number}, numpy=True, timeout=60)
            require(batch["number"].tolist() == [number] * GROUP, "the rows that pass the filter")
            cost = cpu_seconds(service) - began
            batch.commit()
            return cost

        # A tenth of the rows at most, so that the backlog keeps about its size.
        first, *later = np.random.default_rng(0).permutation(prompts)[: prompts // 10 + 2].tolist()
        first_cost, costs, deadline = take(first), [], now() + args.seconds
        while later and (not costs or now() < deadline):
            costs.append(take(later.pop()))
    print_head(
        "A take whose `==` filter has a new value each time, in ms", "Ready rows", "First", "Later, mean", "Takes"
    )
    print_row(f"{args.ready:,}", f"{1e3 * first_cost:,.1f}", f"{1e3 * np.mean(costs):,.2f}", len(costs))
