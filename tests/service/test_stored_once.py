"""Repeated bytes take room once, and cross the network once, with no change to the caller."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import headrace
from headrace.settings import KIB, MIB
from headrace.store.records import scan
from tests.client.traffic import over_tcp
from tests.cluster.fleets import Fleet, repaired
from tests.faults.support import flip, kill, rows
from tests.support import eventually

IMAGE = np.random.default_rng(0).random((500, 1176), np.float32)


def put_image(client, key, image=IMAGE):
    """Inside a dict, after text whose length differs from row to row."""
    client.partition("train").put({"inputs": [{"prompt": key * 40, "pixels": image.copy()}]}, keys=[key])


def put_eight(client):
    for worker in range(8):
        put_image(client, "w" * (worker + 1))


def images(client):
    train = client.partition("train")
    cells = train.get(keys := sorted(train.list()), numpy=True)["inputs"]
    assert [cell["prompt"] for cell in cells] == [key * 40 for key in keys]
    return [cell["pixels"] for cell in cells]


def has_images(client, count):
    return [np.array_equal(image, IMAGE) for image in images(client)] == [True] * count


def held(client):
    """In memory and on disk, by the stores that are up."""
    return sum(store.memory_bytes + store.spilled_bytes for store in client.status().stores if store.up)


def holds_about(client, nbytes):
    return eventually(lambda: nbytes <= held(client) <= 1.2 * nbytes)


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def start(serve):
    with ExitStack() as exits:

        def service_and_client(**settings):
            service = serve(**settings)
            return service, exits.enter_context(headrace.connect(service.address))

        yield service_and_client


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_image_that_eight_workers_put_at_once(start, tmp_path, transport, durable):
    service, client = start(state_dir=tmp_path if durable else None)

    def work(worker):
        with headrace.connect(service.address, transport=transport) as own:
            put_image(own, "w" * (worker + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert holds_about(client, IMAGE.nbytes) and has_images(client, 8)
    assert client.status().stores[0].saved_bytes == 7 * IMAGE.nbytes
    assert on_disk(tmp_path / "blobs") <= 1.2 * IMAGE.nbytes


@pytest.mark.parametrize("spilled", [False, True])
def test_it_crosses_the_network_once_and_each_row_is_the_readers_own(start, tmp_path, spilled):
    service, client = start(capacity_bytes=8 * MIB, spill_dir=tmp_path)
    put_eight(client)
    for number in range(8 * spilled):
        client.partition("other").put(rows([number], MIB))
    assert not spilled or eventually(lambda: client.status().stores[0].spilled_bytes > IMAGE.nbytes)
    with headrace.connect(service.address, transport="tcp") as reader:
        (first, *others), received = over_tcp(lambda: images(reader))
    assert IMAGE.nbytes < received < 1.01 * IMAGE.nbytes
    first[:] = 0
    assert all(np.array_equal(each, IMAGE) for each in others) and has_images(client, 8)


def test_a_put_of_many_values_is_shared_without_a_call_that_waits_for_it(start):
    service, client = start()
    values = np.random.default_rng(0).integers(256, size=(40, 64 * KIB), dtype=np.uint8)
    ids = client.partition("train").put({"x": (batch := np.tile(values, (8, 1)))})
    with headrace.connect(service.address, transport="tcp") as reader:
        train = reader.partition("train")
        eventually(lambda: over_tcp(lambda: train.get(ids, numpy=True))[1] < 1.01 * values.nbytes)
        assert np.array_equal(train.get(ids, numpy=True)["x"], batch)


def test_zero_copy_fields_that_share_bytes_change_apart(start):
    _, client = start()
    train, rng = client.partition("train"), np.random.default_rng(0)
    first, second = rng.random((2, 1, 40_000))
    columns = {"a": first, "small": np.ones((1, 3)), "b": second, "same": first, "start": first[:, : 16 * KIB]}
    ids = train.put(columns)
    assert client.status().stores[0].saved_bytes == first.nbytes + 128 * KIB
    for changed in columns:
        got = train.get(ids, list(reversed(columns)), numpy=True, zero_copy=True)
        got[changed][:] = -1
        assert {name for name in columns if not np.array_equal(got[name], columns[name])} == {changed}
    kept = got["b"]
    del got
    train.delete(ids)
    train.delete(train.put({"other": rng.random((1, 200_000))}))
    assert np.array_equal(kept, second)


@pytest.mark.parametrize("turn_tokens", [500, 5000])
@pytest.mark.parametrize("batched", [False, True])
def test_turns_that_repeat_their_history(start, turn_tokens, batched):
    (_, client), rng = start(), np.random.default_rng(0)
    histories, turns = [rng.integers(150_000, size=2 * turn_tokens)] * 4, []
    for _ in range(10):
        histories = [np.concatenate([each, rng.integers(150_000, size=turn_tokens)]) for each in histories]
        turns += histories
    train = client.partition("train")
    ids = [row for batch in ([turns] if batched else zip(turns)) for row in train.put({"tokens": list(batch)})]
    assert holds_about(client, 8 * 42 * turn_tokens)
    train.delete(ids[:-4])  # the last turns need all that the earlier ones brought
    assert all(map(np.array_equal, train.get(ids[-4:], numpy=True)["tokens"], histories))
    train.delete(ids[-4:-1])
    assert holds_about(client, 8 * 12 * turn_tokens)
    train.delete(ids[-1:])
    assert (held(client), client.status().stores[0].saved_bytes) == (0, 0)


def test_values_that_differ_in_one_byte_are_never_confused(client, name):
    value = np.frombuffer(os.urandom(5 * MIB + 3), np.uint8)
    places = [0, KIB - 1, KIB, 100 * KIB + 1, 4 * MIB - 1, 4 * MIB, len(value) - 4, len(value) - 1]
    train = client.partition(name)
    [original] = train.put({"x": [value]})
    for place in places:
        changed = value.copy()
        changed[place] ^= 1
        ids = [*train.put({"x": [changed]}), *train.put({"x": [changed]}), original]
        assert all(map(np.array_equal, train.get(ids, numpy=True)["x"], [changed, changed, value]))


def test_a_slice_of_shared_bytes(start):
    service, client = start()
    longer = np.concatenate([IMAGE, IMAGE[::-1]])
    ids = [row for value in (IMAGE, longer) for row in client.partition("train").put({"x": [value]})]
    assert holds_about(client, longer.nbytes)
    for transport in ("auto", "tcp"):
        with headrace.connect(service.address, transport=transport) as reader:
            for index in (np.s_[490:510], np.s_[::7, 3:90]):
                got = reader.partition("train").get(ids, slices={"x": index}, numpy=True)["x"]
                assert all(map(np.array_equal, got, [IMAGE[index], longer[index]]))


@pytest.mark.parametrize("joined", [False, True])
def test_the_budget_counts_shared_bytes_once(start, serve, joined):
    service, client = start(capacity_bytes=8 * MIB, store=not joined)
    if joined:
        serve(join=service.address, capacity_bytes=8 * MIB)
    put_eight(client)  # more than twice the budget
    other = client.partition("other")
    for number in range(5):
        other.put(rows([number], MIB), timeout=30)
    with pytest.raises(headrace.Timeout, match="full"):
        other.put(rows([5], MIB), timeout=0.1)
    assert has_images(client, 8)


def test_a_restart_keeps_the_bytes_of_a_row_that_has_gone(start, tmp_path):
    service, client = start(state_dir=tmp_path)
    put_eight(client)
    client.partition("train").delete(["w", "www"])
    kill(service)
    _, client = start(state_dir=tmp_path)
    assert holds_about(client, IMAGE.nbytes) and has_images(client, 6)
    assert client.status().stores[0].saved_bytes == 5 * IMAGE.nbytes
    client.partition("train").clear()
    assert held(client) == 0
    eventually(lambda: not any((tmp_path / "blobs").iterdir()))


@pytest.mark.parametrize("damage", ["links", "source"])
def test_damage_to_a_shared_file_is_never_read_as_data(start, tmp_path, damage):
    service, client = start(state_dir=tmp_path)
    put_image(client, "first")
    put_image(client, "second")
    kill(service)
    [pack] = (tmp_path / "blobs").iterdir()
    [(source, _), (borrower, _)] = scan(pack)
    flip(pack, borrower.end - borrower.stored - 1 if damage == "links" else source.start + 10)
    _, client = start(state_dir=tmp_path)
    with pytest.raises(headrace.CorruptData, match="damaged"):
        client.partition("train").get(["second"])
    client.partition("train").clear()
    assert held(client) == 0


def test_a_checkpoint_loads_into_the_room_that_its_rows_took(start, tmp_path):
    _, client = start(capacity_bytes=12 * MIB)
    put_eight(client)
    for number in range(4):
        put_image(client, str(number))
    client.partition("train").delete(["w"])
    for turn in range(2):  # a loaded store must know its values too
        client.save(tmp_path / str(turn))
        _, client = start(capacity_bytes=12 * MIB)
        client.load(tmp_path / str(turn))
        assert holds_about(client, IMAGE.nbytes) and has_images(client, 11)


def test_replicas_and_their_repairs_share_too(serve):
    with ExitStack() as exits:
        fleet = Fleet(serve, exits, 2, replicas=2)
        put_eight(fleet.client)
        fleet.client.partition("train").delete(["w"])
        assert holds_about(fleet.client, 2 * IMAGE.nbytes)
        for store in fleet.stores:
            fleet.join()
            fleet.lose(store)
            eventually(lambda: repaired(fleet.client))
        assert holds_about(fleet.client, 2 * IMAGE.nbytes) and has_images(fleet.client, 7)


def test_a_zero_copy_row_pins_only_itself_and_a_put_without_room_waits(start):
    (_, client), kept = start(capacity_bytes=4 * MIB), {}
    train = client.partition("train")
    with pytest.raises(headrace.Timeout, match=r"zero-copy results of rows that have gone keep 2\.\d+ MiB"):
        for first in range(0, 1600, 15):
            ids = train.put(rows(range(first, first + 15), 128 * KIB), timeout=0.3)
            kept[first] = train.get(ids[:1], ["x"], numpy=True, zero_copy=True)["x"]
            train.delete(ids)
    assert client.status().stores[0].pinned_bytes == held(client) == len(kept) * 128 * KIB
    assert all(np.array_equal(kept[number], rows([number], 128 * KIB)["x"]) for number in kept)
    with ThreadPoolExecutor(1) as pool:
        put = pool.submit(train.put, rows(range(15), 128 * KIB))
        eventually(lambda: client.status().waiting_puts)
        kept.clear()
        assert len(put.result(30)) == 15
