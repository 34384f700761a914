import math
from dataclasses import replace

import pytest
import torch

from headrace.recipes.grpo.loss import group_advantages, grpo_loss
from headrace.recipes.grpo.settings import Settings

SETTINGS = Settings(prompts_per_step=1, group_size=2, max_response_tokens=5, clip=0.2, max_importance=2.0)
TOKENS_PER_STEP = 10


def pull(advantage, *, old=0.2, sampled=0.2, reference=0.2, kl_weight=0.0):
    """How hard the loss raises a token whose probability is now 0.2."""
    new = torch.tensor([math.log(0.2)], requires_grad=True)
    others = {"old": old, "sampled": sampled, "reference": reference}
    grpo_loss(
        [new],
        **{name: [torch.tensor([math.log(value)])] for name, value in others.items()},
        advantages=torch.tensor([advantage]),
        settings=replace(SETTINGS, kl_weight=kl_weight),
    ).backward()
    return -new.grad.item() * TOKENS_PER_STEP


@pytest.mark.parametrize(
    ("advantage", "changes", "expected"),
    [
        pytest.param(1.5, {}, 1.5, id="on-policy"),
        pytest.param(1.0, {"old": 0.1, "sampled": 0.1}, 0.0, id="clipped rise"),
        pytest.param(-1.0, {"old": 0.4, "sampled": 0.4}, 0.0, id="clipped fall"),
        pytest.param(-1.0, {"old": 0.1, "sampled": 0.1}, -2.0, id="a wrong move is never clipped"),
        pytest.param(1.0, {"sampled": 0.8}, 0.25, id="importance"),
        pytest.param(1.0, {"sampled": 1e-60}, 2.0, id="truncated importance"),
        pytest.param(0.0, {"reference": 0.4, "kl_weight": 0.1}, 0.1, id="up to the reference"),
        pytest.param(0.0, {"reference": 0.1, "kl_weight": 0.1}, -0.05, id="down to the reference"),
    ],
)
def test_gradient(advantage, changes, expected):
    assert pull(advantage, **changes) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def columns():
    generator = torch.Generator().manual_seed(0)
    return [[-torch.rand(length, generator=generator) for length in (1, 5, 3, 2)] for _ in range(4)]


def loss_of(columns, rows=slice(None), mask=None):
    new, old, sampled, reference = (column[rows] for column in columns)
    advantages = torch.tensor([1.0, -0.5, 2.0, -1.0])[rows]
    return grpo_loss(
        new, old=old, sampled=sampled, reference=reference, advantages=advantages, settings=SETTINGS, mask=mask
    )


def test_uneven_parts_add_up_to_the_whole(columns):
    torch.testing.assert_close(loss_of(columns, slice(1)) + loss_of(columns, slice(1, 4)), loss_of(columns))


def test_masked_rows_count_for_nothing(columns):
    for column in columns:
        column[3] = torch.full((2,), math.nan)
    assert loss_of(columns, mask=torch.tensor([True, True, True, False])) == loss_of(columns, slice(3))


def test_a_batch_of_fillers_gives_zero_gradients(columns):
    first = columns[0][0].requires_grad_()
    loss_of(columns, mask=torch.zeros(4, dtype=torch.bool)).backward()
    assert first.grad.tolist() == [0.0]


@pytest.mark.parametrize("groups", [list("ababb"), torch.tensor([7, 3, 7, 3, 3])])
def test_advantages_follow_groups_in_any_order(groups):
    advantages = group_advantages(torch.tensor([0.0, 0.7, 1.0, 0.7, 0.7]), groups)
    assert advantages.tolist() == pytest.approx([-1, 0, 1, 0, 0], abs=1e-3)
