"""The task of the verl and TRL examples: whatever digits the prompt holds, answer with sevens.

A tiny random Llama learns it in a dozen steps, so nothing has to be downloaded.
"""

import random

DIGITS = list("0123456789")
WORDS = ["<pad>", "<eos>", "<unk>", "user", "assistant", *DIGITS]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
RESPONSE_LENGTH = 8


def compute_score(solution_str, **_):
    """1 for a full response of sevens, and about 0.05 for a random one. The names are those that verl expects."""
    return solution_str.split().count("7") / RESPONSE_LENGTH


def write_model(folder):
    # Imported here, so that verl's reward worker can load this file quickly.
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prompts(count):
    rng = random.Random(0)
    return [[{"role": "user", "content": " ".join(rng.choices(DIGITS, k=rng.randint(1, 5)))}] for _ in range(count)]
