"""Kernels run on torch's threads, and their cached code follows its sources."""

import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils
from numba.extending import intrinsic

from hamtorch.sparse.kernels import caching as our_caching
from hamtorch.sparse.kernels.threads import parallel_kernel

MUCH_WORK = 2**30


@pytest.fixture
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@intrinsic
def thread_id(_):
    def emit(context, builder, *_):
        function_type = ir.FunctionType(ir.IntType(64), [])
        return builder.call(ir.Function(builder.module, function_type, "pthread_self"), [])

    return types.int64(), emit


@parallel_kernel
def record_parts(part, parts, failing_part, out):
    if part == failing_part:
        raise IndexError("this part failed")
    out[part, 0] += parts
    out[part, 1] = thread_id()


def run_parts(work=MUCH_WORK, failing_part=-1):
    out = np.zeros((4, 2), np.int64)
    record_parts(work, failing_part, out)
    return out[:, 0].tolist(), set(out[:, 1].tolist()) - {0}


def test_each_part_runs_once_on_a_thread_of_its_own(three_threads):
    parts, threads = run_parts()
    assert parts == [3, 3, 3, 0]
    assert len(threads) == 3
    assert run_parts(work=100) == ([1, 0, 0, 0], {threading.get_ident()})
    torch.set_num_threads(2)
    assert run_parts()[0] == [2, 2, 0, 0]


@pytest.mark.parametrize(("work", "failing_part"), [(MUCH_WORK, 0), (MUCH_WORK, 2), (1, 0)])
def test_an_error_in_a_part_reaches_the_caller(work, failing_part, three_threads):
    with pytest.raises(IndexError, match="this part failed"):
        run_parts(work, failing_part)


@intrinsic
def is_counted(_, array):
    def emit(context, builder, signature, arguments):
        meminfo = context.make_array(array)(context, builder, arguments[0]).meminfo
        return cgutils.is_not_null(builder, meminfo)

    return types.boolean(array), emit


def test_parts_share_no_reference_count():
    @parallel_kernel
    def kernel(part, parts, nested, out):
        out[0] = is_counted(nested[1]) or is_counted(out)

    kernel(1, (1, np.ones(1)), out := np.ones(1))
    assert out[0] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_python_threads_and_forked_children_may_call_kernels(three_threads):
    with ThreadPoolExecutor(3) as pool:
        for parts, _ in pool.map(run_parts, [MUCH_WORK] * 12):
            assert parts == [3, 3, 3, 0]
    run_parts()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(run_parts()[0] != [1, 0, 0, 0]), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_numbas_threads_are_never_started():
    """They would abort a forked worker's own parallel code, and ignore torch's thread count."""
    program = """if True:
        import numba, psutil, pytest, torch
        import hamtorch as ham
        torch.set_num_threads(2)
        torch.ones(2**20).sum()
        import hamtorch.sparse.kernels.threads, scipy.linalg
        threads = psutil.Process().num_threads()
        ham.HebbianLayer(512).prune(fan_in=9)(torch.ones(512))
        assert psutil.Process().num_threads() <= threads
        with pytest.raises(ValueError, match="not initialized"):
            numba.threading_layer()
    """
    environment = os.environ | {"NUMBA_NUM_THREADS": "32"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux")
def test_a_forked_worker_runs_parallel_numba_of_its_own():
    program = """if True:
        import numba, torch
        import hamtorch as ham

        @numba.njit(parallel=True)
        def total(batch):
            count = 0
            for _ in numba.prange(1000):
                count += batch
            return count

        torch.set_num_threads(2)
        layer, rows = ham.HebbianLayer(512).prune(fan_in=9), torch.ones(64, 512)
        before = layer(rows)
        loader = torch.utils.data.DataLoader(
            [3], batch_size=None, collate_fn=total, num_workers=1, timeout=30
        )
        assert list(loader) == [3000]
        assert torch.equal(layer(rows), before) and torch.get_num_threads() == 2
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Writes a package whose kernel inlines two other files, and imports it afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (folder := tmp_path / "edited").mkdir()
    header = "from hamtorch.sparse.kernels.threads import jit, parallel_kernel\n"
    (folder / "kernel.py").write_text(
        f"{header}from edited.constants import FACTOR\nfrom edited.helper import term\n"
        "@parallel_kernel\ndef kernel(part, parts, out):\n    out[0] = FACTOR * term()\n"
    )

    def forget():
        our_caching._file_digest.cache_clear()
        for name in [name for name in sys.modules if name.startswith("edited")]:
            del sys.modules[name]

    def write_and_import(factor, term):
        (folder / "constants.py").write_text(f"FACTOR = {factor}\n")
        (folder / "helper.py").write_text(f"{header}@jit\ndef term():\n    return {term}\n")
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("edited.kernel").kernel

    yield write_and_import
    forget()


def test_the_cache_follows_inlined_functions_and_constants(import_kernel):
    for factor, term, is_cached in [(2, 3, False), (2, 3, True), (2, 5, False), (7, 5, False)]:
        kernel = import_kernel(factor, term)
        out = np.zeros(1)
        kernel(1, out)
        assert out[0] == factor * term
        assert bool(kernel.stats.cache_hits) == is_cached


@pytest.mark.parametrize("trouble", ["read-only", "full"])
def test_kernels_compile_where_nothing_can_be_cached(trouble, import_kernel, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    if trouble == "read-only":
        monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [])
    else:
        monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", fail)
    out = np.zeros(1)
    import_kernel(2, 3)(1, out)
    assert out[0] == 6
