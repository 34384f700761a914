"""What a GRPO run trains, and how. Every stage process gets a copy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headrace.errors import InvalidArgument


@dataclass(frozen=True)
class Settings:
    """The defaults suit the built-in counting task; `for_model` gives those for a pretrained model."""

    model: str | None = None
    reward_model: str | None = None
    reward_label: str | None = None  # the reward model's class to aim for; by default the positive one
    prompts_file: Path | None = None
    seed: int = 0
    steps: int = 120
    prompts_per_step: int = 16
    group_size: int = 8
    max_response_tokens: int = 10  # the end token included
    learning_rate: float = 1e-3
    max_grad_norm: float = 1.0
    clip: float = 0.2
    kl_weight: float = 0.05  # also keeps samples varied, so that filtering out uniform groups leaves enough
    max_importance: float = 2.0

    @classmethod
    def for_model(cls, model: str, reward_model: str, prompts_file: Path, **changes: Any) -> "Settings":
        tuned = cls(
            model=model,
            reward_model=reward_model,
            prompts_file=prompts_file,
            steps=35,
            prompts_per_step=4,
            learning_rate=3e-5,
            kl_weight=0.01,
        )
        return replace(tuned, **changes)

    def __post_init__(self) -> None:
        needed = {"a model": self.model, "a reward model": self.reward_model, "a prompts file": self.prompts_file}
        missing = [name for name, value in needed.items() if not value]
        if 0 < len(missing) < len(needed):
            raise InvalidArgument(f"training a Hugging Face model also needs {' and '.join(missing)}")
        if self.reward_label is not None and missing:
            raise InvalidArgument("reward_label needs a reward model")
        # One sample alone has nothing to be better than, so a group needs two.
        least = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_response_tokens": 1, "kl_weight": 0}
        for name, bound in least.items():
            if not getattr(self, name) >= bound:
                raise InvalidArgument(f"{name} must be at least {bound}, not {getattr(self, name)}")
        for name in ("learning_rate", "max_grad_norm", "clip", "max_importance"):
            if not getattr(self, name) > 0:
                raise InvalidArgument(f"{name} must be above 0, not {getattr(self, name)}")

    @property
    def rows_per_step(self) -> int:
        return self.prompts_per_step * self.group_size
