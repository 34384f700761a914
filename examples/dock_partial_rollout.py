"""Three steps of partial rollout on MindSpeed-RL's transfer dock, with a scripted generator.

Long responses are carried over from step to step, and each step trains the two oldest complete groups.
"""

import torch

from headrace.compat.dock import GRPOTransferDock

GBS_TRAIN, SAMPLES, MAX_AGE, MAX_TOKENS = 2, 2, 3, 12
TABLE_ROWS = 2 * GBS_TRAIN * SAMPLES
FINAL_LENGTHS = {
    "A": (2, 11),
    "B": (3, 4),
    "C": (1, 2),
    "D": (4, 3),
    "E": (9, 2),
    "F": (3, 1),
    "G": (5, 1),
    "H": (2, 12),
}


def add_prompts(dock, letters):
    prompts = [torch.tensor([ord(letter), sample]) for letter in letters for sample in range(SAMPLES)]
    dock.put_experience({"prompts": prompts}, dock.prefetch_request_index(len(prompts)), is_prompt=True)


def name(prompt):
    return f"{chr(prompt[0])}{prompt[1]}"


def generate_round(dock):
    """Adds up to MAX_TOKENS // MAX_AGE tokens to every unfinished response."""
    batch, indexes = dock.get_experience("actor_rollout", ["prompts", "responses"], TABLE_ROWS, pad=False)
    written = {"responses": [], "response_length": [], "input_ids": [], "rollout_completed": []}
    for prompt, so_far in zip(batch["prompts"], batch["responses"]):
        final = FINAL_LENGTHS[chr(prompt[0])][prompt[1]]
        response = torch.cat([so_far, torch.arange(len(so_far), min(len(so_far) + MAX_TOKENS // MAX_AGE, final))])
        written["responses"].append(response)
        written["response_length"].append(len(response))
        written["input_ids"].append(torch.cat([prompt, response]))
        written["rollout_completed"].append(len(response) == final)
    dock.put_experience(written, indexes)
    print("  generated", *map(name, batch["prompts"]))


def train(dock):
    while not dock.all_consumed("actor_train"):
        batch, indexes = dock.get_experience("actor_train", ["prompts", "input_ids"], SAMPLES)
        for prompt, versions in zip(batch["prompts"], dock.get_response_versions(indexes)):
            print(f"  trained {name(prompt)}, whose tokens have versions {''.join(map(str, versions))}")


def show_kept(dock):
    batch, _ = dock.get_experience(
        "grpo_metrics",
        ["prompts", "response_length", "rollout_completed", "age"],
        indexes=range(GBS_TRAIN * SAMPLES),
        allow_partial_ready_data=True,
    )
    rows = zip(batch["prompts"], batch["response_length"], batch["rollout_completed"], batch["age"])
    print("  kept", ", ".join(f"{name(p)}={int(n)}{'' if done else '*'} age {int(age)}" for p, n, done, age in rows))


def run(dock):
    add_prompts(dock, "AB")
    for step, letters in enumerate(["CD", "EF", "GH"], start=1):
        add_prompts(dock, letters)
        print(f"step {step}: {dock.get_incomplete_response_num()} responses to go")
        while not dock.all_consumed("actor_rollout"):
            generate_round(dock)
        train(dock)
        dock.clear()
        show_kept(dock)


if __name__ == "__main__":
    dock = GRPOTransferDock(2 * GBS_TRAIN, SAMPLES, max_age=MAX_AGE, gbs_train=GBS_TRAIN)
    run(dock)
    dock.close()
