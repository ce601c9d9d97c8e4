"""Runs a command in several processes on this machine, for `--devices`."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from hamtorch.support.checks import check_integer
from hamtorch.support.machine import core_count

_LAUNCHER = "HAMTORCH_LAUNCHER"
# How long a process gets to report its error or tidy up, before it is made to stop.
_GRACE_SECONDS = 5


def keep_to_own_cores() -> None:
    """Have torch, not yet imported, start no more threads than a container's quota of cores."""
    if (cores := core_count()) < (psutil.cpu_count(logical=False) or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def follow_launcher() -> None:
    """In a process that `launch` started, stop if the launcher is killed."""

    def watch(pid: int) -> None:
        # Waiting on a pipe instead would deadlock Windows, if a library is loaded meanwhile.
        with suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(pid)
            while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        signal.raise_signal(signal.SIGTERM)

    if _LAUNCHER in os.environ:
        threading.Thread(target=watch, args=[int(os.environ[_LAUNCHER])], daemon=True).start()


def launch(argv: list[str], devices: int) -> int:
    """Start `devices` copies of this command, as `torchrun` would, and return the worst exit code.

    Unlike `torchrun`, this adds nothing to their output, so an error is still one line.
    """
    check_integer("devices", devices, 1, 256)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = {
        "OMP_NUM_THREADS": str(max(1, core_count() // devices)),
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(devices),
        _LAUNCHER: str(os.getpid()),
    }
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "hamtorch", *argv],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.DEVNULL,
        )
        for rank in range(devices)
    ]
    try:
        codes = _wait_for_all_or_a_failure(workers)
        if killed := {rank: -code for rank, code in enumerate(codes) if code and code < 0}:
            rank, number = killed.popitem()
            hint = "; it may have run out of memory" if number == signal.SIGKILL else ""
            raise ChildProcessError(f"process {rank} ended by {signal.Signals(number).name}{hint}")
        if any(codes):
            # The main process may be about to say why.
            with suppress(subprocess.TimeoutExpired):
                workers[0].wait(timeout=_GRACE_SECONDS)
        return next((code for code in codes if code), 0)
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            try:
                worker.wait(timeout=_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                worker.kill()


def _wait_for_all_or_a_failure(workers: list[subprocess.Popen]) -> list[int | None]:
    """Each worker's exit code, or None for those still running when another failed."""
    while True:
        codes = [worker.poll() for worker in workers]
        if None not in codes or any(codes):
            return codes
        time.sleep(0.05)
