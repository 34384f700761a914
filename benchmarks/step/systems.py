"""The five calls of a step, through TransferQueue's API and through the native one."""

import contextlib
import os
import tempfile

import torch
from tensordict import NonTensorStack, TensorDict

from benchmarks.common import require

PARTITION = "train"
# With fewer than 8 cores TransferQueue logs a warning on every call unless this is lowered.
os.environ.setdefault("TQ_NUM_THREADS", str(min(8, os.cpu_count())))


class Dropin:
    """Whichever package is importable as `transfer_queue`."""

    def __init__(self, config=None):
        import transfer_queue

        self.tq = transfer_queue
        self.config = self.tq.init(config)

    @staticmethod
    def columns(fields):
        """One row, as verl's agent loop makes it."""
        row = {name: each[None] if torch.is_tensor(each) else NonTensorStack(each) for name, each in fields.items()}
        return TensorDict(row, batch_size=[1])

    def put(self, key, columns, tag):
        self.tq.kv_batch_put(keys=[key], partition_id=PARTITION, fields=columns, tags=[tag])

    def list(self):
        return self.tq.kv_list(partition_id=PARTITION)[PARTITION]

    def read(self, keys, fields=None):
        return self.tq.kv_batch_get(keys=keys, partition_id=PARTITION, select_fields=fields)

    def write(self, keys, columns):
        self.tq.kv_batch_put(keys=keys, partition_id=PARTITION, fields=columns)

    def clear(self, keys):
        self.tq.kv_clear(keys=keys, partition_id=PARTITION)

    def close(self):
        self.tq.close()


class Original(Dropin):
    """TransferQueue itself, whose processes find each other through Ray."""

    def __init__(self):
        import ray

        resources = {} if "RAY_ADDRESS" in os.environ else {"num_cpus": 8, "include_dashboard": False}
        ray.init(namespace="step", _node_ip_address="127.0.0.1", **resources)
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # for the writer
        super().__init__()

    def close(self):
        import ray

        super().close()
        ray.shutdown()


class Native:
    def __init__(self):
        import headrace

        self.client = headrace.connect()
        self.partition = self.client.partition(PARTITION)
        self.list, self.read = self.partition.list, self.partition.get
        self.write, self.clear, self.close = self.partition.update, self.partition.delete, self.client.close

    @staticmethod
    def columns(fields):
        return {name: [each] for name, each in fields.items()}

    def put(self, key, columns, tag):
        self.partition.put(columns, keys=[key], tags=tag)


SYSTEMS = {"original": Original, "dropin": Dropin, "native": Native}


@contextlib.contextmanager
def started(name):
    """A new service with default settings, and this process's client of it. Children find it in their environment."""
    with contextlib.ExitStack() as stack:
        if name != "original":
            import headrace

            service = stack.enter_context(headrace.serve())
            os.environ.update(HEADRACE_ADDRESS=service.address, HEADRACE_SECRET=service.secret)
        yield stack.enter_context(contextlib.closing(SYSTEMS[name]()))


@contextlib.contextmanager
def started_with_history(nbytes):
    """The drop-in, which starts the service from `backend.Headrace`. The history is in `TMPDIR`."""
    import headrace

    with tempfile.TemporaryDirectory() as folder:
        settings = {"history_bytes": nbytes, "spill_dir": folder} if nbytes else {}
        with contextlib.closing(Dropin({"backend": {"Headrace": settings}})) as system:
            yield system
            with headrace.connect(system.config.controller.zmq_info.address) as client:
                require(bool(client.partition(PARTITION).count(history=True)) == bool(nbytes), "the history")
