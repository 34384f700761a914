"""The logger that recipes borrow."""

from __future__ import annotations

import logging
import os


def get_logger(name: str | None = None, default_level: str = "WARNING") -> logging.Logger:
    """A standard logger at `TQ_LOGGING_LEVEL`, which prints to stderr if the program has set up no logging."""
    logger = logging.getLogger(name)
    logger.setLevel(os.environ.get("TQ_LOGGING_LEVEL", default_level).upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logger.addHandler(handler)
    return logger
