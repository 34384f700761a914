"""A Hugging Face causal model, rewarded by a Hugging Face text classifier."""

import inspect
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from headrace.errors import InvalidArgument
from headrace.recipes.grpo.policy import Policy, positions
from headrace.recipes.grpo.prompts import read_prompts
from headrace.recipes.grpo.settings import Settings

# Best first.
_POSITIVE_LABELS = ("positive", "pos", "good", "5 stars")


class HuggingFace:
    def __init__(self, settings: Settings) -> None:
        assert settings.model and settings.reward_model and settings.prompts_file
        self._settings = settings
        self._model, self._reward_model, self._file = settings.model, settings.reward_model, settings.prompts_file

    def prompts(self) -> Iterator[Tensor]:
        # Not a generator itself, so that a bad file fails at the call.
        lines = read_prompts(self._file)
        context = _context_tokens(_load("AutoConfig", self._model), self._tokenizer)
        reserved = self._settings.max_response_tokens
        encoded = self._tokenizer([line.text for line in lines], verbose=False)["input_ids"]
        for line, tokens in zip(lines, encoded):
            where = f"{self._file}, line {line.number}"
            if not tokens:
                raise InvalidArgument(f"{where}: {self._model} makes no tokens of this prompt")
            if len(tokens) + reserved > context:
                raise InvalidArgument(
                    f"{where}: the prompt has {len(tokens)} tokens, but {self._model} takes {context} in all "
                    f"and the response needs {reserved}"
                )
        return _shuffled_for_ever(encoded, self._settings.seed)

    def policy(self) -> Policy:
        model = _load_weights("AutoModelForCausalLM", self._model, "a causal language model")
        return _CausalModel(model, self._settings.max_response_tokens).eval()

    @torch.no_grad()
    def rewards(self, prompts: Sequence[Tensor], responses: Sequence[Tensor]) -> Tensor:
        tokenizer, model, label = self._classifier
        texts = [self.decode(torch.cat([prompt, response])) for prompt, response in zip(prompts, responses)]
        context = _context_tokens(model.config, tokenizer)
        # A classifier built on a decoder may have no padding token, and then reads one text at a time.
        pads = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
        batches = [texts] if pads else [[text] for text in texts]
        options = {"padding": pads, "truncation": True, "max_length": context, "return_tensors": "pt"}
        logits = torch.cat([model(**tokenizer(batch, **options)).logits for batch in batches])
        independent = logits.shape[1] == 1 or model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(1))[:, label]

    def decode(self, tokens: Tensor) -> str:
        return str(self._tokenizer.decode(tokens.tolist(), skip_special_tokens=True))

    @cached_property
    def _tokenizer(self) -> Any:
        return _load("AutoTokenizer", self._model)

    @cached_property
    def _classifier(self) -> tuple[Any, Any, int]:
        model = _load_weights("AutoModelForSequenceClassification", self._reward_model, "a text classifier")
        # A text that is too long loses the start of its prompt, never its response.
        tokenizer = _load("AutoTokenizer", self._reward_model, truncation_side="left")
        return tokenizer, model, rewarded_label(self._reward_model, model.config.id2label, self._settings.reward_label)


def rewarded_label(model: str, labels: dict[int, str], wanted: str | None) -> int:
    """The class whose probability is the reward: the one named, else the positive one."""
    indices = {name.lower(): index for index, name in labels.items()}
    if wanted is None:
        # Classes without names run from worst to best, by convention.
        if len(labels) == 1 or all(name == f"label_{index}" for name, index in indices.items()):
            return max(labels)
        for name in _POSITIVE_LABELS:
            if name in indices:
                return indices[name]
    elif wanted.lower() in indices:
        return indices[wanted.lower()]
    problem = "no label that is plainly positive" if wanted is None else f"no label {wanted!r}"
    raise InvalidArgument(f"{model} has {problem}; choose the reward label from: {', '.join(labels.values())}")


class _CausalModel(Policy):
    def __init__(self, model: Any, max_response_tokens: int) -> None:
        super().__init__()
        self.model = model
        ends = model.generation_config.eos_token_id
        self.end_tokens = [ends] if isinstance(ends, int) else ends or []
        self.max_response_tokens = max_response_tokens
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"  # renamed during transformers 5

    def forward(self, tokens: Tensor, mask: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        if cache is None and tokens.shape != mask.shape:
            raise InvalidArgument(f"{self.model.name_or_path} keeps no key-value cache, which sampling needs")
        # Not every architecture takes these two.
        optional = {"position_ids": positions(mask, tokens.shape[1]), "logits_to_keep": keep}
        output = self.model(
            input_ids=tokens,
            attention_mask=mask.long(),
            use_cache=True,
            **{self._cache_name: cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        return output.logits[:, -keep:], output.get(self._cache_name)


def _shuffled_for_ever(prompts: list[list[int]], seed: int) -> Iterator[Tensor]:
    draw = random.Random(seed)
    while True:
        yield from map(torch.tensor, draw.sample(prompts, len(prompts)))


def _context_tokens(config: Any, tokenizer: Any) -> int:
    # Either may be silent: a tokenizer then gives a number too large for its own truncation.
    return int(min(getattr(config, "max_position_embeddings", None) or 2**31, tokenizer.model_max_length))


def _load_weights(loader: str, name: str, kind: str) -> Any:
    model, report = _load(loader, name, output_loading_info=True)
    # Transformers would fill the gap with random weights, different in each process.
    if missing := sorted(report["missing_keys"]):
        raise InvalidArgument(f"{name} is not {kind}: it has no weights for {missing[0]}")
    # Small updates vanish in half precision.
    return model.float()


def _load(loader: str, name: str, **options: Any) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InvalidArgument("a Hugging Face model needs the hf extra: pip install 'headrace[hf]'") from error
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, loader).from_pretrained(name, **options)
    except Exception as error:  # the hub, the file formats and the architectures each raise their own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InvalidArgument(f"cannot load {name}: {reason}") from error
