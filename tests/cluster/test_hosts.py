"""Between hosts with addresses of their own, where only TCP can serve."""

import os
import signal

import pytest

import headrace
from tests.cluster.hosts import Network
from tests.support import eventually

SECRET = "known to every host"
MIB = 2**20


def start(network, stores, **settings):
    """The ledger is on the first host. Every host gets a `client`, and `rows`."""
    head = network.hosts[0]
    settings = {"listen": head.listen, "store": False, "secret": SECRET, **settings}
    address = head(f"ledger = headrace.serve(**{settings!r}); ledger.address")
    for host in stores:
        host(f"store = headrace.serve(join={address!r}, secret={SECRET!r})")
    for host in network.hosts:
        host(f"client = headrace.connect({address!r}, secret={SECRET!r}); rows = client.partition('rows')")
    return address


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_bytes_go_from_store_to_reader_and_never_by_the_ledger(processes, family):
    network = Network(processes, 3, family)
    head, first, second = network.hosts
    address = start(network, [first, second])
    with pytest.raises(headrace.AuthenticationError, match="needs its secret"):
        first(f"headrace.connect({address!r})")
    first(f"rows.put(values([0, 1], {MIB // 8}))")
    second(f"rows.put(values([2, 3], {MIB // 8}))")
    assert all(sum(host.traffic()) < MIB // 8 for host in network.hosts)  # each wrote to its own store
    assert first("numbers_in(rows.take('train', ['n', 'x'], 4, numpy=True))") == [0, 1, 2, 3]
    assert 2 * MIB < first.traffic()[0] < 3 * MIB
    assert sum(head.traffic()) < MIB // 8

    head(f"rows.put(values([4], {MIB // 8}))")  # from a host that has no store
    before = head.traffic()[0]
    assert head("read_all(rows)") == [0, 1, 2, 3, 4]
    assert head.traffic()[0] - before > 5 * MIB


@pytest.mark.slow
def test_a_repair_does_not_pass_through_the_ledger(processes):
    network = Network(processes, 4, "ipv6")
    head, *others = network.hosts
    start(network, others, replicas=2)
    others[0](f"rows.put(values(range(4), {MIB // 8}))")
    for host in others[:2]:
        eventually(lambda: head("repaired(client)"))
        host("kill(store.pid)")
        eventually(lambda: host("store.address not in stored(client)"))  # noqa: B023
    assert others[2]("read_all(rows)") == [0, 1, 2, 3]
    assert sum(head.traffic()) < 2 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("fault", "has_store", "family"), [("frozen", True, "ipv4"), ("cut", True, "ipv6"), ("cut", False, "ipv4")]
)
def test_a_silent_host_loses_its_leases_and_its_late_commit_is_refused(processes, fault, has_store, family, replicas):
    network = Network(processes, 3, family)
    _, sound, silent = network.hosts
    start(network, [sound, silent] if has_store else [sound], host_timeout=3, replicas=replicas)
    sound("rows.put(values([0, 1]))")
    silent("client.partition('own').put(values([7]))")
    silent("batch = rows.take('score', ['n'], 2, numpy=True)")
    pids = [silent.pid, silent("store.pid")] if fault == "frozen" else []
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        if fault == "cut":
            network.cut(silent)
        assert sound("batch = rows.take('score', ['n', 'x'], 2, numpy=True, timeout=60); numbers_in(batch)") == [0, 1]
        eventually(lambda: sound("len(stored(client))") == 1)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    network.mend(silent)
    with pytest.raises(headrace.LeaseLost):
        silent("batch.commit({'score': batch['n'] + 100})")
    sound("_ = batch.commit({'score': batch['n']})")
    assert silent("rows.get(list(rows.list()), ['score'], numpy=True)['score'].tolist()") == [0, 1]
    lost = has_store and replicas == 1
    assert sound("client.partition('own').status().dropped") == ({"lost": 1} if lost else {})
    if has_store:
        eventually(lambda: sound("len(stored(client))") == 2 and sound(f"repaired(client, {replicas})"))


@pytest.mark.slow
def test_a_host_that_vanishes_before_it_acknowledges_the_welcome_loses_its_leases(processes):
    """The kernel sends no keepalive probes while it has bytes to retransmit."""
    network = Network(processes, 2, "ipv4")
    head, worker = network.hosts
    address = start(network, [head], host_timeout=2)
    head("rows.put(values([0]))")
    worker("rows.get(list(rows.list()), numpy=True); import fcntl, socket, struct")  # so that all is imported
    worker(
        f"rows = headrace.connect({address!r}, secret={SECRET!r}).partition('rows')\n"
        "batch = rows.take('score', ['n'], 1, numpy=True)\n"
        "_ = fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16s24x', b'eth0'))"  # link down, before a delayed ACK
    )
    assert head("numbers_in(rows.take('score', ['n', 'x'], 1, numpy=True, timeout=20))") == [0]


@pytest.mark.slow
def test_a_cut_shorter_than_the_deadline_costs_nothing(processes):
    network = Network(processes, 2, "ipv4")
    head, worker = network.hosts
    start(network, [worker])
    worker("rows.put(values([0])); batch = rows.take('score', ['n'], 1, numpy=True)")
    network.cut(worker)
    before = worker.traffic()[1]
    worker.send("_ = batch.commit({'score': batch['n']})")
    eventually(lambda: worker.traffic()[1] > before)
    network.mend(worker)
    worker.result()
    assert head("rows.status().tasks['score'].finished, read_all(rows)") == (1, [0])


@pytest.mark.slow
def test_a_client_cut_off_from_the_ledger_gets_an_error(processes):
    network = Network(processes, 2, "ipv4")
    head, worker = network.hosts
    start(network, [head], host_timeout=2)
    worker.send("rows.take('train', ['n'], 1, numpy=True)")
    eventually(lambda: head("'train' in rows.status().tasks"))
    network.cut(worker)
    with pytest.raises(headrace.Unavailable):
        worker.result()
