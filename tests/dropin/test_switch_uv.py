"""A trainer whose lock file pins the real TransferQueue, started as verl's scripts start it: with `uv run --frozen`.

Its environment does not have Headrace, and the two Ray nodes run already, without the switch.
"""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import transfer_queue as tq

from tests.ray_support import ROOT, ray_node, ray_nodes  # noqa: F401

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
UV = Path(sys.executable).with_name("uv")

PROJECT = """
[project]
name = "trainer"
version = "1"
requires-python = "=={python}.*"
dependencies = ["TransferQueue=={release}"]

# The large packages are borrowed from the environment that runs the tests.
[[tool.uv.dependency-metadata]]
name = "TransferQueue"
version = "{release}"
requires-dist = ["psutil", "pyzmq"]
"""
JOB = """
import json, sys
import ray, torch
import transfer_queue as tq

@ray.remote(num_cpus=0, resources={"second": 1})
def work(module):
    import transfer_queue as tq
    tq.init()
    tq.kv_put("k", "p", {"x": torch.arange(3)})
    return tq.__version__, __import__(module).__name__

ray.init(runtime_env=json.loads(sys.argv[1]), logging_level="ERROR", log_to_driver=False)
tq.init()
print(tq.__version__, *ray.get(work.remote("users_module")), tq.kv_batch_get(["k"], "p")["x"][0].tolist())
tq.close()
"""


class Trainer:
    def __init__(self, release):
        self.release, self.folder = release, ROOT / ".envs" / f"uv-trainer-{release}"
        self.uv_run = [str(UV), "run", "--frozen", "--offline", "--quiet", "--project", str(self.folder)]
        if not (self.folder / "uv.lock").exists():
            venv.create(self.folder / ".venv", symlinks=True, clear=True)
            python = sysconfig.get_python_version()
            (self.folder / "pyproject.toml").write_text(PROJECT.format(python=python, release=release))
            # A path in a .pth file brings that folder's packages, but not its editable ones, such as Headrace.
            packages = self.folder / ".venv" / "lib" / f"python{python}" / "site-packages"
            (packages / "borrowed.pth").write_text(str(Path(ray.__file__).parents[1]))
            subprocess.run([UV, "sync", "--quiet", "--project", self.folder], check=True)

    def actor(self):
        """A Ray worker that nothing has switched."""

        class Worker:
            def init(self):
                import transfer_queue

                transfer_queue.init()

            def close(self):
                sys.modules["transfer_queue"].close()

        return ray.remote(num_cpus=0, runtime_env={"py_executable": " ".join(self.uv_run)})(Worker).remote()


@pytest.fixture(scope="module", params=["0.1.6", "0.1.11"])
def trainer(request):
    return Trainer(request.param)


def test_without_the_switch_the_trainer_has_only_the_original(trainer):
    source = "import importlib.util as u, transfer_queue as tq; print(tq.__version__, u.find_spec('headrace'))"
    assert subprocess.check_output([*trainer.uv_run, "python", "-c", source], text=True) == f"{trainer.release} None\n"


@pytest.mark.parametrize("submitted", [False, True], ids=["driver", "ray job submit"])
def test_the_switch_reaches_a_worker_on_another_node(trainer, ray_nodes, tmp_path, submitted):  # noqa: F811
    (tmp_path / "users_module").mkdir()
    (tmp_path / "users_module" / "__init__.py").write_text("# The job's own py_modules must still arrive.")
    (tmp_path / "job.py").write_text(JOB)
    modules, env, release = {"py_modules": [str(tmp_path / "users_module")]}, ray_nodes.env, trainer.release
    runtime_env = {"py_executable": " ".join(trainer.uv_run)}
    if submitted:  # as Ray's job supervisor passes it on, here with another release than the installed one
        env |= {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": modules}), "HEADRACE_TQ_VERSION": "0.1.8"}
        release = "0.1.8"
    else:
        runtime_env |= modules
    command = [*trainer.uv_run, "python", tmp_path / "job.py", json.dumps(runtime_env)]
    done = subprocess.run(
        [sys.executable, "-m", "headrace", "run", *command],
        env=env,
        cwd=trainer.folder,
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"{release}+headrace {release}+headrace users_module [0, 1, 2]\n", done.stderr[-3000:]
    assert done.stderr.count(f"serves TransferQueue {release}'s API at ") == 1


@pytest.mark.usefixtures("ray_nodes", "start")
def test_a_worker_with_the_original_is_told_that_the_job_is_mixed(trainer):
    tq.init()
    with pytest.raises(ray.exceptions.RayError, match=r"mixes Headrace and the original.*imported the original from"):
        ray.get(trainer.actor().init.remote())


@pytest.mark.usefixtures("ray_nodes", "start")
def test_the_drop_in_refuses_a_controller_that_the_original_started(trainer):
    worker = trainer.actor()
    ray.get(worker.init.remote())
    try:
        for call in (tq.init, tq.kv_list):
            with pytest.raises(RuntimeError, match=r"mixes Headrace and the original.*the original started"):
                call()
    finally:
        ray.get(worker.close.remote())
