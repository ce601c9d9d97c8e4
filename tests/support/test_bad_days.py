"""No stderr, a full disk, and processes that fail alone or are forked."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

import hamtorch as ham
from hamtorch import training
from hamtorch.support.progress import progress_bar
from hamtorch.training.fitting import LogSettings, fit

resource = pytest.importorskip("resource")


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def logged_fit(folder, epochs):
    callbacks = [training.RecallCurves(), training.MemoryPictures(), LogSettings({"seed": 0})]
    module, data = training.MemoryModule(ham.HebbianLayer(4)), training.PatternData([[1, -1] * 2])
    fit(module, data, epochs, callbacks, run_folder=folder)


def output_of(program, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("show", [None, True])
def test_work_goes_on_with_no_stderr(show, monkeypatch, tmp_path, events):
    monkeypatch.setattr(sys, "stderr", None)
    with progress_bar(2, "work", "step", show) as bar:
        bar.update()
        logged_fit(tmp_path, 1)
    assert len(events(tmp_path).Scalars("recall/one_step")) == 2


def test_a_process_logs_whatever_lightning_takes_its_rank_to_be(monkeypatch, tmp_path, events):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    logged_fit(tmp_path, 2)
    run = events(tmp_path)
    assert [point.step for point in run.Scalars("recall/one_step")] == [0, 1, 2]
    assert "mask" in run.Tags()["images"]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_while_logging_names_the_file(tmp_path):
    with pytest.raises(OSError, match="tfevents") as caught, files_of_at_most(1000):
        logged_fit(tmp_path, 50)
    assert caught.value.errno == errno.EFBIG


def test_a_full_disk_keeps_the_earlier_checkpoint_and_names_it(tmp_path):
    saver, path = training.AtomicCheckpointIO(), tmp_path / "last.ckpt"
    saver.save_checkpoint({"step": 1}, path)
    with pytest.raises(OSError, match=r"last\.ckpt"), files_of_at_most(2000):
        saver.save_checkpoint({"weight": torch.ones(1000)}, path)
    assert torch.load(path) == {"step": 1}


def test_a_process_that_fails_alone_gives_the_others_its_cause():
    program = """if True:
        import multiprocessing, os, socket, torch.distributed
        from hamtorch.support.processes import distributed, gather

        def work(rank, port, fault):
            os.environ.update(RANK=str(rank), MASTER_PORT=str(port))
            try:
                with distributed():
                    gather(rank)
                    if rank == 1:
                        fault()
            except Exception as error:
                if rank == 0:
                    print(type(error).__name__, error, flush=True)

        for fault in (lambda: 1 / 0, lambda: os._exit(9)):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            start = multiprocessing.get_context("fork").Process
            workers = [start(target=work, args=(rank, port, fault)) for rank in range(2)]
            for action in ("start", "join"):
                for worker in workers:
                    getattr(worker, action)()
    """
    assert output_of(program, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1").splitlines() == [
        "OtherProcessError process 1 failed with ZeroDivisionError: division by zero",
        "OtherProcessError another process stopped before the work was done",
    ]


def test_the_retry_loop_runs_in_threads_and_in_a_forked_worker():
    program = """if True:
        import multiprocessing, torch
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from hamtorch import multilevel

        def work(_):
            stored = multilevel.store([[1, 2, -1, -2], [2, -1, 1, 1]], method="delta").stored
            return stored.tolist(), multilevel.storage_rate(5, 4, trials=20).rate

        torch.set_num_threads(2)
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(work, range(6)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            found += pool.map(work, range(1), timeout=100)
        print(len(found), found.count(work(0)))
    """
    assert output_of(program, NUMBA_NUM_THREADS="2") == "7 7\n"


def raising(error):
    def run(*_):
        raise error

    return run


@pytest.mark.parametrize(
    "run",
    [
        lambda _: torch.empty(2**60, dtype=torch.uint8),
        raising(torch.OutOfMemoryError("Tried to allocate 2.00 GiB.\nGPU 0 has 1.00 GiB.")),
        raising(RuntimeError("CUDA error: out of memory\nFor debugging consider ...")),
        raising(MemoryError()),
    ],
)
def test_running_out_of_memory_is_one_line(run, command, monkeypatch):
    monkeypatch.setattr("hamtorch.cli.design.run", run)
    status, _, errors = command("design --count 5")
    assert status == 1
    assert errors == "hamtorch design: error: there is not enough memory for this job\n"


def test_another_runtime_error_keeps_its_traceback(command, monkeypatch):
    monkeypatch.setattr("hamtorch.cli.design.run", raising(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        command("design --count 5")
