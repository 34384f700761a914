"""The generator, which train.py starts: `python -m examples.trl_off_policy.generate ADDRESS MODEL BATCH_SIZE`."""

import sys

import torch
from torch.nn.utils import vector_to_parameters
from transformers import AutoModelForCausalLM, AutoTokenizer

import headrace
from examples import sevens


def respond(model, tokenizer, prompts):
    """Returns the three columns that TRL expects from a `rollout_func`, without padding."""
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        max_new_tokens=sevens.RESPONSE_LENGTH,
        output_scores=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[:, inputs["input_ids"].shape[1] :]
    logprobs = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    is_end = (tokens == tokenizer.eos_token_id).int()
    kept = is_end.cumsum(1) - is_end == 0  # up to and including the first end token
    return {
        "prompt_ids": [row[mask] for row, mask in zip(inputs["input_ids"], inputs["attention_mask"].bool())],
        "completion_ids": [row[mask] for row, mask in zip(tokens, kept)],
        "logprobs": [row[mask] for row, mask in zip(logprobs, kept)],
    }


def main(address, folder, batch_size):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    version = 0
    with headrace.connect(address) as client:
        weights = client.partition("weights")
        for batch in client.partition("samples").stream("generate", ["prompt"], int(batch_size), numpy=True):
            if version < batch.version:
                latest = weights.get(["latest"])
                vector_to_parameters(latest["values"][0], model.parameters())
                version = int(latest["version"][0])
            batch.commit(respond(model, tokenizer, batch["prompt"]), version=version)


if __name__ == "__main__":
    main(*sys.argv[1:])
