"""Runs a command that starts Ray, so that Ray calls nothing outside this machine and leaves no process behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from headrace.cluster.quiet import quiet_variables

PR_SET_CHILD_SUBREAPER = 36
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def running(command, variables, **popen):
    """Yields the command's process. Leaving the block ends every descendant of this process.

    Ctrl-C kills the command, and KeyboardInterrupt comes only after the clean-up, so that nothing cuts that short.
    """
    # Linux now hands orphans to this process, so Ray's workers can still be found after their parent has gone.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # These would lead the command to somebody else's cluster or service.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "HEADRACE_"))}
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        private = {
            **quiet_variables(Path(home)),
            "RAY_TMPDIR": home,
            "RAY_enable_worker_prestart": "0",  # idle workers only cost time
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",  # with Ray's default of 15, training stands still on a busy machine
            "GLOO_SOCKET_IFNAME": "lo",
        }
        process = subprocess.Popen(command, env=inherited | private | variables, stdin=subprocess.DEVNULL, **popen)
        signals = []

        def stop(number, frame):
            signals.append(number)
            process.kill()

        try:
            for number in STOP_SIGNALS:
                signal.signal(number, stop)
            yield process
        finally:
            _end_descendants()
    if signals:
        raise KeyboardInterrupt


def _end_descendants():
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
