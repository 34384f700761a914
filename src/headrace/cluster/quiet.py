"""The environment for a private Ray that calls nothing outside this machine."""

from pathlib import Path

# Ray reads the last when it is imported. Without it, Ray turns a loopback address into the host's own.
BEFORE_IMPORT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def quiet_variables(home: Path) -> dict[str, str]:
    """Ray asks cloud metadata addresses where it runs, even with statistics off, unless this file is in its home."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {**BEFORE_IMPORT, "HOME": str(home)}
