"""Two stores that exchange rows through Mooncake. docs/mooncake.md says what to install.

On a cluster each store runs on its own host, with `"protocol": "rdma"` and the address of a master that you run.
"""

import numpy as np

import headrace

settings = {"mooncake": {"master": "127.0.0.1:50051", "start_master": True}, "capacity_bytes": 64 * 2**20}

with (
    headrace.serve(**settings) as first,
    headrace.serve(join=first.address, **settings) as second,
    headrace.connect(first.address, store=first.address) as writer,
    headrace.connect(first.address, store=second.address) as reader,
):
    tokens = np.arange(8 * 4096).reshape(8, 4096)
    writer.partition("train", tasks=["update"]).put({"tokens": tokens})

    batch = reader.partition("train").take("update", ["tokens"], 8, numpy=True)
    assert np.array_equal(batch["tokens"], tokens)
    batch.commit()
    print(f"read {len(batch)} rows through Mooncake")
