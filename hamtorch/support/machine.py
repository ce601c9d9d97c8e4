"""The memory and cores that this process may use, which a container or a scheduler can limit."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of this process's control group if that is less."""
    limits = [psutil.virtual_memory().total]
    for folder in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


def core_count(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its quota of processor time if that is less."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for folder in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match [number for name in names for number in _numbers(folder / name)]:
                case [quota, period]:
                    limits.append(math.ceil(quota / period))
    return min(limit or 1 for limit in limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's Linux control groups, of either version, and their parents."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                path = Path(group.lstrip("/"))
                yield from (mount / folder for folder in (path, *path.parents))


def _numbers(path: Path) -> list[int]:
    """The limits in a file. An absent file, "max" and -1 all mean that there is none."""
    try:
        return [int(word) for word in path.read_bytes().split() if word.isdigit()]
    except OSError:
        return []
