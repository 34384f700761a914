"""The trajectories of one step. A step's number decides them, so the reader can make them again to check its reads."""

from typing import NamedTuple

import numpy as np
import torch

GROUP = 8
VOCABULARY = 150_000
LAYERS, TOP_K, EXPERTS = 48, 8, 128
PATCH_VALUES = 1176  # as in Qwen2-VL


class Trajectory(NamedTuple):
    key: str
    fields: dict
    tag: dict


def _length(rng, mean, sigma=0.7):
    return int(rng.lognormal(np.log(mean) - sigma**2 / 2, sigma)) + 1


def _tokens(rng, mean):
    return torch.from_numpy(rng.integers(VOCABULARY, size=_length(rng, mean)))


def _trajectory(rng, uid, name, prompt, response):
    sequence = torch.cat([prompt, response])
    fields = {
        "prompts": prompt.clone(),
        "responses": response,
        "response_mask": torch.ones_like(response),
        "loss_mask": torch.ones_like(response),
        "input_ids": sequence,
        "position_ids": torch.arange(len(sequence)),
        "rollout_log_probs": -torch.from_numpy(rng.random(len(response), np.float32)),
        "rm_scores": torch.zeros(len(response)),
        "uid": uid,
        "data_source": "math",
        "reward_model": {"style": "rule", "ground_truth": str(rng.integers(1000))},
        "extra_fields": {"min_global_steps": 0, "max_global_steps": 0},
    }
    tag = {"status": "success", "prompt_len": len(prompt), "response_len": len(response), "seq_len": len(sequence)}
    return Trajectory(f"{uid}_{name}", fields, tag)


def _group(rng, uid):
    prompt = _tokens(rng, 300)
    return [_trajectory(rng, uid, sample, prompt, _tokens(rng, 1700)) for sample in range(GROUP)]


def _group_with_routing(rng, uid):
    group = _group(rng, uid)
    for each in group:
        routing = rng.integers(EXPERTS, size=(each.tag["seq_len"], LAYERS, TOP_K), dtype=np.int16)
        each.fields["routed_experts"] = torch.from_numpy(routing)
    return group


def _group_with_image(rng, uid):
    height, width = rng.integers(24, 42, size=2).tolist()
    pixels, group = torch.from_numpy(rng.random((height * width, PATCH_VALUES), np.float32)), _group(rng, uid)
    for each in group:  # each rollout worker has made the same pixels for itself
        grid = torch.tensor([[1, height, width]])
        each.fields["multi_modal_inputs"] = {"pixel_values": pixels.clone(), "image_grid_thw": grid}
    return group


def _agent_turns(rng, uid, branches=4, turns=10):
    """Each turn is a row, whose prompt is the whole history."""
    histories, rows = [_tokens(rng, 1000)] * branches, []
    for turn in range(turns):
        for branch, history in enumerate(histories):
            response = _tokens(rng, 400)
            rows.append(_trajectory(rng, uid, f"{branch}_{turn}", history, response))
            histories[branch] = torch.cat([history, response, _tokens(rng, 400)])  # the last is a tool's answer
    return rows


# What makes the rows of one prompt, and the prompts of a step.
SHAPES = {
    "text": (_group, 48),
    "experts": (_group_with_routing, 12),
    "vision": (_group_with_image, 12),
    "agent": (_agent_turns, 8),
}


def trajectories(shape, step):
    (make, prompts), rng = SHAPES[shape], np.random.default_rng(step)
    return [row for prompt in range(prompts) for row in make(rng, f"s{step}p{prompt}")]
