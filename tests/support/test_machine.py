import os

import psutil
import pytest

from hamtorch.cli import launch
from hamtorch.support import checks
from hamtorch.support.machine import core_count, memory_bytes

V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/memory.max": "3000000\n",
    "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
}
# Docker mounts the container's own group at the top, so the named folder is not there.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n1:pids:/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}
UNLIMITED = V1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
}


@pytest.mark.parametrize(
    ("files", "memory", "cores"), [(V2, 3e6, 3), (V1, 3e6, 3), (UNLIMITED, None, 8), ({}, None, 8)]
)
def test_a_containers_limits_count(files, memory, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_bytes(tmp_path) == (memory or psutil.virtual_memory().total)
    assert core_count(tmp_path) == cores


def test_jobs_and_threads_keep_to_those_limits(monkeypatch):
    monkeypatch.setattr(checks, "memory_bytes", lambda: 5 * 10**8)
    with pytest.raises(ValueError, match=r"about 0\.8 GB, past this machine's limit of 0\.5 GB"):
        checks.check_fits("it", 8 * 10**8, "do less")
    monkeypatch.setattr(launch, "core_count", lambda: 3)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "environ", {})
    launch.keep_to_own_cores()
    assert os.environ == {"OMP_NUM_THREADS": "3"}
