"""Keeps Ray from calling anything outside this machine. Import it before Ray, or anything that imports Ray."""

import contextlib
import os
import tempfile
from pathlib import Path

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # a node's address is loopback
)


@contextlib.contextmanager
def quiet_environment():
    """Ray asks cloud metadata addresses where it runs, even with statistics off, unless it finds this file."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield {"HOME": home, "RAY_TMPDIR": home}
