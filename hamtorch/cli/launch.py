"""Runs a command in several processes on this machine, for `--devices`."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from hamtorch.support.checks import check_whole

_LAUNCHED = "HAMTORCH_LAUNCHED"


def follow_launcher() -> None:
    """In a process that `launch` started, stop if the launcher is killed."""

    def wait() -> None:
        # The launcher holds the other end of stdin, which closes however it ends.
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    if _LAUNCHED in os.environ:
        threading.Thread(target=wait, daemon=True).start()


def launch(argv: list[str], devices: int) -> int:
    """Start `devices` copies of this command, as `torchrun` would, and return the worst exit code.

    Unlike `torchrun`, this adds nothing to their output, so an error is still one line.
    """
    check_whole("devices", devices, 1, 256)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // devices)),
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(devices),
        _LAUNCHED: "1",
    }
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "hamtorch", *argv],
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.PIPE,
        )
        for rank in range(devices)
    ]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.05)
        if any(codes):
            # The main process may be about to say why.
            with suppress(subprocess.TimeoutExpired):
                workers[0].wait(timeout=5)
        return next((code if code > 0 else 128 - code for code in codes if code), 0)
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            try:
                worker.wait(timeout=5)
            except subprocess.TimeoutExpired:
                worker.kill()
