import os
import textwrap

import pytest


@pytest.fixture
def at_start(tmp_path, monkeypatch):
    """Source that each new Python process runs first."""

    def write(source):
        (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return write
