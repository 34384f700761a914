import torch
from tensordict import TensorDict


def batch(count=None, **columns):
    return TensorDict(columns, batch_size=[count or len(next(iter(columns.values())))])


def numbered(stop, start=0):
    return batch(x=torch.arange(start, stop))


def jagged(*lengths):
    return torch.nested.as_nested_tensor([torch.arange(length) for length in lengths], layout=torch.jagged)


def rows(column):
    return [row.tolist() for row in column.unbind()]


def fetch(client, size, partition="p", task="t", fields=("x",), **config):
    """The values of `x` in the rows that one fetch gives."""
    budget = config.pop("token_budget", None)
    meta = client.get_meta(list(fields), size, partition, task_name=task, sampling_config=config, token_budget=budget)
    return client.get_data(meta)["x"].tolist() if meta else []
