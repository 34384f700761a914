"""What the service calls this process, in `headrace status`, in traces and in the reasons for waits."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

MAX_TITLE_CHARS = 80


def worker_name() -> str:
    """Such as `ray::AgentLoopWorker on host3 pid 4121`, or `train.py on host3 pid 4121`."""
    place, title = f"{socket.gethostname()} pid {os.getpid()}", _title()[:MAX_TITLE_CHARS]
    return f"{title.encode(errors='replace').decode()} on {place}" if title else place


def _title() -> str:
    """The title that Ray gave the process, else its script's name. Never its arguments, which may be secret."""
    with suppress(OSError):  # only Linux has the file
        title = os.fsdecode(Path("/proc/self/cmdline").read_bytes().partition(b"\0")[0])
        if title.startswith("ray::"):
            # The whole of it may be `ray::NAME:Class.method`. The class is what the workers of one stage share.
            return "ray::" + title.rpartition(":")[2].partition(".")[0].strip()
    script = Path(sys.argv[0] if sys.argv else "")
    return "" if script.name in ("-", "-c", "-m") else script.parent.name if script.stem == "__main__" else script.name
