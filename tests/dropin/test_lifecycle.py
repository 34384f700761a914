import importlib
import json
import pickle
import urllib.request
from importlib.metadata import version
from importlib.resources import files

import pytest
import torch
import transfer_queue as tq
from omegaconf import OmegaConf

import headrace
from headrace.compat.transfer_queue import config
from headrace.settings import MooncakeSettings, parse_settings
from tests.dropin.helpers import fetch, numbered

PATHS = {
    "": "init kv_put async_kv_clear BatchMeta StreamingDataLoader StreamingTokenBudgetSampler StorageKeyNotFoundError",
    ".interface": "init get_metrics_endpoint async_kv_batch_get_by_meta _TQ_CLIENT _TQ_CONTROLLER",
    ".metadata": "BatchMeta KVBatchMeta",
    ".client": "TransferQueueClient AsyncTransferQueueClient",
    ".storage": "StorageKeyNotFoundError",
    ".sampler": "BaseSampler SequentialSampler GRPOGroupNSampler RankAwareSampler SeqlenBalancedSampler",
    ".sampler.base": "BaseSampler",
    ".sampler.sequential_sampler": "SequentialSampler",
    ".sampler.grpo_group_n_sampler": "GRPOGroupNSampler",
    ".sampler.rank_aware_sampler": "RankAwareSampler",
    ".sampler.seqlen_balanced_sampler": "SeqlenBalancedSampler get_seqlen_balanced_partitions",
    ".dataloader": "StreamingDataset StreamingDataLoader",
    ".dataloader.streaming_dataset": "StreamingDataset default_fetch_batch_fn chunk_batch_fn",
    ".dataloader.streaming_dataloader": "StreamingDataLoader",
    ".utils.logging_utils": "get_logger",
}


def test_the_originals_import_paths_version_and_defaults():
    for path, names in PATHS.items():
        module = importlib.import_module(f"transfer_queue{path}")
        assert [name for name in names.split() if not hasattr(module, name)] == []
    assert version("TransferQueue") == tq.__version__ == "0.1.11+headrace"
    assert OmegaConf.create((files("transfer_queue") / "config.yaml").read_text()) == config.DEFAULTS


def test_the_first_init_merges_and_later_ones_attach(start):
    for call in (tq.get_client, tq.kv_list):
        with pytest.raises(AssertionError):
            call()
    with pytest.raises(RuntimeError, match="not initialized"):
        tq.save_checkpoint("anywhere")
    assert tq.get_metrics_endpoint() is None
    given = OmegaConf.create(
        {"enable": True, "backend": {"MooncakeStore": {"odd": "${enable}"}}}, flags={"struct": True}
    )
    conf = pickle.loads(pickle.dumps(tq.init(given)))
    assert conf.enable and conf.backend.MooncakeStore.odd and len(conf.backend.SimpleStorage.zmq_info) == 2
    assert conf.controller.zmq_info.secret not in repr(conf)
    tq.kv_put("a", "p", tag={})
    assert tq.init() is None and tq.init(given) is given
    tq.interface._TQ_CLIENT = tq.interface._TQ_CONTROLLER = None
    with pytest.raises(AssertionError):
        tq.get_client()
    assert tq.kv_list() == {"p": {"a": {}}}
    tq.close()
    tq.close()
    assert tq.init().controller.sampler == "SequentialSampler" and tq.kv_list() == {}


def test_a_child_attaches_without_ray_or_torch_and_its_close_only_detaches(start, processes):
    start()
    child = processes.start("""
        import sys, transfer_queue as tq
        assert tq.init() is None
        tq.kv_put("a", "p", {"text": "from the child"})
        tq.close()
        print(sorted({"ray", "torch"} & set(sys.modules)))
    """)
    assert child.stdout.read() == "[]\n"
    assert tq.kv_batch_get("a", "p")["text"][0] == "from the child"


def test_the_environment_can_name_a_service_and_a_transport(start, serve, monkeypatch):
    service = serve()
    monkeypatch.setenv("HEADRACE_ADDRESS", service.address)
    monkeypatch.setenv("HEADRACE_TRANSPORT", "tcp")
    client = start()
    client.put(numbered(2), partition_id="p")
    assert client._session.credentials.tcp_only
    tq.close()
    with headrace.connect() as native:
        assert native.partition("p").count() == 2


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"controller": {"sampler": "Nope"}}, "GRPOGroupNSampler"),
        ({"controller": {"sampler": object}}, "BaseSampler"),
        ({"backend": {"storage_backend": "Yuanrong"}}, "SimpleStorage"),
        ({"backend": {"storage_backend": "RayStore"}}, "SimpleStorage"),
        ({"backend": {"SimpleStorage": {"ssd_offload": {"enabled": True}}}}, "path"),
        ({"backend": {"SimpleStorage": {"num_data_storage_units": 0}}}, "positive"),
        ({"backend": {"Headrace": {"capacity": 1}}}, "capacity"),
        ("config.yaml", "dict"),
    ],
)
def test_a_bad_config_says_what_to_use_and_starts_nothing(start, conf, message):
    with pytest.raises(ValueError, match=message):
        tq.init(conf)
    with pytest.raises(AssertionError):
        tq.kv_list()


def test_the_mooncake_block_becomes_settings():
    block = {"auto_init": False, "metadata_server": "127.0.0.1:8", "protocol": "rdma", "local_buffer_size": 1}
    launch = config.launch_for(config.merged({"backend": {"storage_backend": "MooncakeStore", "MooncakeStore": block}}))
    assert parse_settings(launch.settings).mooncake == MooncakeSettings(
        master="localhost:50051",
        metadata_server="http://127.0.0.1:8/metadata",
        protocol="rdma",
        segment_bytes=2**32,
        grow=True,
        buffer_bytes=2**24,
    )


def mooncake_settings(**block):
    backend = {"storage_backend": "MooncakeStore", "MooncakeStore": {"auto_init": False, **block}}
    return parse_settings(config.launch_for(config.merged({"backend": backend})).settings).mooncake


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (" p2pHandshake ", "P2PHANDSHAKE"),
        ("http://127.0.0.1:8", "http://127.0.0.1:8/metadata"),
        ("http://127.0.0.1:8/", "http://127.0.0.1:8/metadata"),
        ("http://127.0.0.1:8/metadata", "http://127.0.0.1:8/metadata"),
        ("127.0.0.1:8/metadata", "http://127.0.0.1:8/metadata"),
        ("etcd://127.0.0.1:8", "etcd://127.0.0.1:8"),
    ],
)
def test_mooncakes_metadata_server_may_be_spelled_in_several_ways(given, meant):
    assert mooncake_settings(metadata_server=given).metadata_server == meant


def test_mooncakes_sizes_may_be_floats_text_or_zero():
    sizes = [mooncake_settings(global_segment_size=size).segment_bytes for size in (4e9, "4000000000", 0)]
    assert sizes == [4 * 10**9, 4 * 10**9, 2**24]
    for bad in ({"global_segment_size": "4GB"}, {"local_buffer_size": -1}, {"metadata_server": None}):
        with pytest.raises(headrace.InvalidArgument, match=next(iter(bad))):
            mooncake_settings(**bad)


def test_the_row_limit_refuses_a_put_whole(start):
    client = start({"backend": {"SimpleStorage": {"total_storage_size": 3}}})
    meta = client.put(numbered(4), partition_id="p")
    for put in (lambda: client.put(numbered(1), partition_id="p"), lambda: tq.kv_put("a", "p", {"y": 1})):
        with pytest.raises(RuntimeError, match="4 of 4 rows"):
            put()
    client.clear_samples(client.put(numbered(4), meta)[0])
    assert tq.kv_put("b", "p", {"y": 1}) and list(tq.kv_list()["p"]) == ["b"]


def test_offload_spills_what_memory_cannot_hold(start, tmp_path):
    storage = {"ssd_offload": {"enabled": True, "path": str(tmp_path)}}
    start({"backend": {"SimpleStorage": storage, "Headrace": {"capacity_bytes": 2**22}}})
    for number in range(12):
        tq.kv_put(str(number), "p", {"x": torch.full([2**17], number)})
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    assert all(tq.kv_batch_get(str(number), "p")["x"].values().eq(number).all() for number in range(12))


def test_the_history_keeps_what_was_cleared(start, tmp_path):
    start({"backend": {"Headrace": {"history_bytes": 2**20, "spill_dir": str(tmp_path)}}})
    tq.kv_put("a", "p", {"x": torch.arange(3)})
    tq.kv_clear("a", "p")
    with headrace.connect(start.conf.controller.zmq_info.address) as client:
        assert client.partition("p").get("a", history=True)["x"][0].tolist() == [0, 1, 2]


def test_metrics_have_the_originals_names(start):
    start({"metrics": {"enabled": True}}).put(numbered(3), partition_id="p")
    assert start.conf.metrics.endpoint == tq.get_metrics_endpoint()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{tq.get_metrics_endpoint()}/metrics") as response:
        assert 'tq_partition_samples_total{partition_id="p"} 3' in response.read().decode()


def test_a_checkpoint_replaces_rows_flags_and_caches(start, tmp_path):
    client, folder = start(sampler="RankAwareSampler"), tmp_path / "step" / "queue"
    tq.kv_batch_put(list("abcd"), "p", numbered(4), [{"n": 1}] * 4)
    assert fetch(client, 2, dp_rank=0, batch_index=0) == [0, 1]
    tq.save_checkpoint(folder)
    tq.save_checkpoint(str(folder), include_storage=False, metadata={"step": 7})
    with pytest.raises(TypeError):
        tq.save_checkpoint(folder, metadata={"step": object()})
    assert json.loads((folder / "metadata.json").read_text()) == {"storage_saved": True, "user_metadata": {"step": 7}}
    assert list(folder.parent.iterdir()) == [folder]
    client.save_controller_checkpoint(tmp_path / "controller.pkl")
    client.save_storage_checkpoint(tmp_path)
    folder.rename(f"{folder}.old")
    for load, path in [
        (tq.load_checkpoint, folder),
        (client.load_controller_checkpoint, tmp_path / "controller.pkl"),
        (client.load_storage_checkpoint, tmp_path),
    ]:
        client.clear_partition("p")
        tq.kv_put("z", "other", tag={})
        load(path)
        assert tq.kv_list() == {"p": {key: {"n": 1} for key in "abcd"}}
        assert [fetch(client, 2, dp_rank=0, batch_index=index) for index in (1, 0)] == [[2, 3], [0, 1]]
    for path, message in ((tmp_path / "nothing", "not found"), (tmp_path, r"metadata\.json")):
        with pytest.raises(FileNotFoundError, match=message):
            tq.load_checkpoint(path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        tq.save_checkpoint(tmp_path)
