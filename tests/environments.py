"""The trainers' own environments, which the Makefile defines."""

import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


@functools.cache
def python_of(name):
    """The interpreter in .envs/NAME, built if need be. For "verl", the variable VERL_PYTHON can name another."""
    if given := os.environ.get(f"{name.upper()}_PYTHON"):
        return given
    subprocess.run(["make", "-s", f"PYTHON={sys.executable}", f".envs/{name}/.installed"], cwd=ROOT, check=True)
    return str(ROOT / ".envs" / name / "bin" / "python")


def variables():
    """These environments are installed without bytecode, so Python must be allowed to keep what it compiles."""
    return {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
