"""What shows only in real processes: imports, signals, and sharing work over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

import hamtorch as ham
from hamtorch.cli.main import COMMANDS

HAMTORCH = [sys.executable, "-m", "hamtorch"]
SMALL = {
    "size": 24,
    "count": 4,
    "fan_in": 8,
    "epochs": 3,
    "networks": 5,
    "regimes": ["random-noisy", "margin"],
}


def output_of(arguments, folder):
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_start_up_imports_nothing_heavy(tmp_path):
    program = """if True:
        import contextlib, sys
        from hamtorch.cli.main import COMMANDS, main
        for command in [[], *([name] for name in COMMANDS)]:
            with contextlib.suppress(SystemExit):
                main([*command, "--help"])
        assert "torch" not in sys.modules
        import hamtorch as ham
        ham.AssociativeMemory.from_patterns([[1, -1]]).recall([1, 1]), ham.load, ham.multilevel
        assert not {"lightning", "numba", "matplotlib"} & set(sys.modules)
    """
    usages = output_of([sys.executable, "-c", program], tmp_path).count("usage: hamtorch")
    assert usages == 1 + len(COMMANDS)


def test_sigterm_fails_the_command_with_no_framework_noise(tmp_path):
    arguments = [*HAMTORCH, "compare", "--networks", "2", "--epochs", "100000"]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as running:
        while running.poll() is None and not list(tmp_path.rglob("events.*")):
            time.sleep(0.1)
        running.send_signal(signal.SIGTERM)
        lines = [line for line in running.communicate(timeout=60)[1].splitlines() if line.strip()]
    assert running.returncode == 143
    (message,) = (line for line in lines if "epoch" not in line)
    assert "interrupted; continue with: hamtorch compare --resume logs/compare-" in message


def test_two_processes_agree_with_one_and_log_once(tmp_path, monkeypatch, events):
    (tmp_path / "job.py").write_text(
        f"""if True:
        import json, torch, hamtorch as ham, hamtorch.storing.stages.by_neuron
        hamtorch.storing.stages.by_neuron._FULL_BLOCK_VALUES = 1
        patterns = ham.random_patterns(5, 40, generator=torch.Generator().manual_seed(0))
        with ham.distributed():
            ham.compare(**{SMALL})
            memory = ham.store(patterns, fan_in=8, logdir="stored")
        ham.save(memory, "memory")
        """
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    output_of(
        [
            *torchrun,
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            "job.py",
        ],
        tmp_path,
    )

    (folder,) = (tmp_path / "logs").iterdir()
    assert len(list(folder.rglob("events.*"))) == 2
    assert len(list((tmp_path / "stored").iterdir())) == 1
    shared, alone = ham.resume_comparison(folder), ham.compare(**SMALL, logdir=tmp_path / "alone")
    assert shared.runs["margin"].connections == alone.runs["margin"].connections
    assert shared.share("margin", "generalization/one_step").mean == pytest.approx(
        alone.share("margin", "generalization/one_step").mean, abs=0.05
    )
    for tag, curve in alone.runs["random-noisy"].curves.items():
        logged = [point.value for point in events(folder / "random-noisy").Scalars(tag)]
        assert logged == pytest.approx([point[0] for point in curve.values()], abs=1e-5)

    monkeypatch.setattr("hamtorch.storing.stages.by_neuron._FULL_BLOCK_VALUES", 1)
    memory = ham.store(
        ham.random_patterns(5, 40, generator=torch.Generator().manual_seed(0)), fan_in=8
    )
    # The number of threads changes the order of sums, and so the last digits.
    spread = ham.load(tmp_path / "memory").layer
    assert torch.equal(spread.mask, memory.layer.mask)
    assert (spread.weight - memory.layer.weight).norm() < 0.01 * memory.layer.weight.norm()


def test_devices_starts_the_processes_and_prints_once(tmp_path):
    found = json.loads(
        output_of(
            [*HAMTORCH, "simulate", "--min-weight=4", "--trials=20000", "--devices=2", "--json"],
            tmp_path,
        )
    )
    alone = ham.simulate(60, 6, 4, trials=20000)
    assert (found["recall"], tuple(found["interval"])) == (alone.recall, alone.interval)


def test_the_processes_stop_when_their_launcher_is_killed(tmp_path):
    arguments = [*HAMTORCH, "simulate", "--min-weight=4", "--trials=100000000", "--devices=2"]
    launcher = psutil.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE)
    while launcher.poll() is None and len(workers := launcher.children()) < 2:
        time.sleep(0.05)
    launcher.kill()
    try:
        # The workers share this pipe, so it ends only once they have.
        assert launcher.communicate(timeout=60)[0] == b""
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()


def test_processes_outwait_torchs_timeout_but_not_a_dead_process(tmp_path):
    program = """if True:
        import os, time
        from datetime import timedelta
        import torch.distributed as dist
        from hamtorch.support.processes import OtherProcessError, distributed, gather, is_main

        def wait_for_a_slow_process():
            time.sleep(0 if is_main() else 0.6)
            assert gather(is_main()) == [True, False]

        short = timedelta(seconds=0.2)
        dist.distributed_c10d.default_pg_timeout = short
        with distributed():
            wait_for_a_slow_process()

        # The same within a group of the user's, whose own timeout is short.
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        dist.init_process_group("gloo", store=dist.FileStore("store"), timeout=500 * short, **place)
        dist.distributed_c10d._set_pg_timeout(short)
        try:
            with distributed():
                wait_for_a_slow_process()
                print("waited", flush=True)
                gather(None) if is_main() else os._exit(0)
        except OtherProcessError as error:
            print(error)
    """
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=environment | {"RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=100)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert outputs == ["waited\nanother process stopped before the work was done\n", "waited\n"]
