"""GRPO. Importing this package, its settings or its prompts reader does not import torch."""
