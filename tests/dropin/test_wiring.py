import pytest
import transfer_queue as tq

from tests.ray_support import ray_node  # noqa: F401

ray = pytest.importorskip("ray")


@pytest.mark.slow
@pytest.mark.usefixtures("ray_node")
def test_patched_actor_options_reach_hand_wired_actors_and_not_init(start, monkeypatch):
    """NeMo-RL's patch makes Ray download the original for each actor."""
    from transfer_queue.controller import TransferQueueController
    from transfer_queue.storage import simple_backend, simple_storage

    assert TransferQueueController is tq.TransferQueueController
    assert simple_storage.SimpleStorageUnit is simple_backend.SimpleStorageUnit is tq.SimpleStorageUnit
    options, calls = TransferQueueController.options, []
    monkeypatch.setattr(TransferQueueController, "options", lambda **given: calls.append(given) or options(**given))
    start()
    tq.kv_put("a", "p", tag={})
    assert (tq.kv_list(), calls) == ({"p": {"a": {}}}, [])
    actor = TransferQueueController.options(name="by hand").remote()
    assert ray.get(actor.list_partitions.remote()) == []
    ray.get(actor.stop.remote())
