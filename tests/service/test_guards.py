"""What another user of the same host can reach without the secret: local socket names, and the metrics port."""

import os
import resource
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import headrace
from headrace.protocol import handshake
from headrace.service.scrapes import MAX_CONNECTIONS
from headrace.settings import split_address
from tests.cli.test_metrics import page
from tests.faults.support import contents, descriptors, rows
from tests.support import eventually

NOBODY = 65534
LISTENER = """
    import os, socket, sys
    os.setuid(int(sys.argv[2]))
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind("\\0" + sys.argv[1])
        sock.listen()
        print("ready")
        while True:
            with sock.accept()[0] as caller:
                try:
                    caller.sendall(bytes.fromhex(sys.argv[3]))
                    print(len(caller.recv(4096)))
                except OSError:
                    print(0)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to start a process as another user")
@pytest.mark.parametrize("with_secret", [False, True])
def test_a_client_sends_nothing_to_another_users_socket(serve, processes, monkeypatch, with_secret):
    service = serve()
    host, port = split_address(service.address)
    # A client tries several names, and the service holds only one of them.
    names = [handshake.local_name("0.0.0.0", port), handshake.local_name(host, port)]
    monkeypatch.setattr(handshake, "local_names", lambda *_: names)
    greeting = handshake.GREETING.pack(handshake.MAGIC, handshake.VERSION, bytes(16))
    stranger = processes.start(LISTENER, names[0][1:], NOBODY, greeting.hex())
    assert stranger.stdout.readline() == "ready\n"
    with headrace.connect(service.address, secret=service.secret if with_secret else None) as client:
        assert stranger.stdout.readline() == "0\n"
        assert client.partitions() == []


def idle_connections(stack, service, count):
    address = ("127.0.0.1", service.metrics_port)
    return [stack.enter_context(socket.create_connection(address, 30)) for _ in range(count)]


def test_idle_metrics_connections_stop_neither_puts_nor_scrapes(serve, tmp_path):
    service = serve(metrics_port=0, state_dir=tmp_path)
    with headrace.connect(service.address) as client, ExitStack() as stack:
        train = client.partition("train")
        train.put(rows([0]))
        limit = descriptors(service.pid) + MAX_CONNECTIONS + 8
        resource.prlimit(service.pid, resource.RLIMIT_NOFILE, (limit, limit))
        oldest = idle_connections(stack, service, 3 * MAX_CONNECTIONS)[0]
        assert oldest.recv(1) == b""
        assert "headrace_rows_put_total 1.0" in page(service)
        train.put(rows([1]))
        assert contents(train) == [0, 1]


@pytest.mark.slow
def test_a_metrics_request_that_never_ends_is_closed(serve):
    service = serve(metrics_port=0)
    before = descriptors(service.pid)
    with ExitStack() as stack:
        silent, dripping = idle_connections(stack, service, 2)
        eventually(lambda: descriptors(service.pid) == before + 2)

        def both_closed():
            with suppress(OSError):
                dripping.send(b"G")
            return descriptors(service.pid) == before

        eventually(both_closed, seconds=90)
        assert silent.recv(1) == b""


@pytest.mark.slow
def test_the_metrics_port_rests_while_no_descriptor_is_left(serve):
    def cpu_ticks():
        return sum(map(int, Path(f"/proc/{service.pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]))

    service = serve(metrics_port=0)
    limits = resource.prlimit(service.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(service.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with ExitStack() as stack:
        idle_connections(stack, service, 1)
        before = cpu_ticks()
        time.sleep(3)
        assert cpu_ticks() - before < os.sysconf("SC_CLK_TCK") / 5
    resource.prlimit(service.pid, resource.RLIMIT_NOFILE, limits)
    assert "headrace_clients" in page(service)
