"""The service starts on the Pythons that users have, and its error says why when it cannot."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import headrace
from tests.cluster.fleets import alive
from tests.support import eventually

# What conda-forge's Python 3.10 lacks. `make test-ranges` runs every test on that Python itself.
OLD_BUILD = """
import fcntl, os
for module, starts in (os, ("memfd_", "MFD_", "pidfd_")), (fcntl, ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_")):
    for name in [name for name in dir(module) if name.startswith(starts)]:
        delattr(module, name)
"""
OLD_GLIBC = """
import ctypes
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: find(self, "no such function" if name == "memfd_create" else name)
"""


@pytest.mark.parametrize("system", [OLD_BUILD, OLD_BUILD + OLD_GLIBC], ids=["old Python", "old glibc too"])
def test_shared_memory_needs_nothing_that_old_builds_lack(at_start, serve, system):
    at_start(system)
    service, values = serve(), np.arange(2**20).reshape(1, -1)
    with headrace.connect(service.address) as client:
        rows = client.partition("p")
        assert np.array_equal(rows.get(rows.put({"x": values}), numpy=True)["x"], values)
        [arena] = [fd for fd in Path(f"/proc/{service.pid}/fd").iterdir() if "memfd:headrace" in os.readlink(fd)]
        mapped_here = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines()}
        assert str(arena.stat().st_ino) in mapped_here
        with pytest.raises(PermissionError):
            os.truncate(arena, 0)


def test_the_service_ends_with_an_owner_whose_forked_child_lives_on(at_start, processes):
    at_start(OLD_BUILD)
    owner = processes.start("""
        import os, sys, headrace
        service = headrace.serve()
        if os.fork():
            print(service.pid)
        sys.stdin.read()
    """)
    pid = int(owner.stdout.readline())
    owner.kill()
    eventually(lambda: not alive(pid))


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("import sys; sys.modules['msgspec'] = None", r"(?s)status 1.*ModuleNotFoundError.*msgspec"),
        ("import os; os.kill(os.getpid(), 9)", r"signal 9 \(Killed\)"),
        ("import os; del os.ftruncate", "AttributeError.*ftruncate"),
    ],
    ids=["import", "signal", "exception"],
)
def test_the_error_gives_the_cause(at_start, fault, cause):
    at_start(fault)
    with pytest.raises(headrace.Unavailable, match=cause):
        headrace.serve()


def test_the_error_names_a_python_that_cannot_be_run(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    with pytest.raises(headrace.Unavailable, match=r"cannot run Python at .*gone"):
        headrace.serve()


def test_what_python_prints_as_it_starts_is_passed_on(at_start, capfd):
    at_start("import os; os.write(1, b'a banner\\n'); os.write(2, b'half a line')")
    with headrace.serve() as service, headrace.connect(service.address) as client:
        assert client.partitions() == []
    printed = capfd.readouterr().err
    assert "a banner" in printed and "half a line" in printed and service.secret not in printed


def test_a_users_module_in_the_current_folder_is_not_imported(tmp_path, monkeypatch, serve):
    (tmp_path / "asyncio.py").write_text("raise SystemExit('the wrong asyncio')")
    monkeypatch.chdir(tmp_path)
    with headrace.connect(serve().address) as client:
        assert client.partitions() == []
