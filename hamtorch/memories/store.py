"""The `store` call: it checks its arguments, and hands them to the right kind of memory."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from hamtorch.memories.contents import (
    Contents,
    Patterns,
    after_start,
    kept_of,
    new_contents,
    on_levels,
)
from hamtorch.memories.kind_choice import store_as
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.damage import OWN, Damage, damaged, name_of, parse
from hamtorch.sparse.rounding import code_range
from hamtorch.storing.request import Request
from hamtorch.storing.wiring import Wiring
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.files import StrPath, new_run_folder
from hamtorch.support.processes import local_device, on_main
from hamtorch.support.seeds import seeded

_USUAL_NOISE = 0.05
# `store` sets these afresh. Any other settings of `start`, such as a table's headings, stay.
_OWN_SETTINGS = {
    "fan_in",
    "connections",
    "bits",
    "noise",
    "damage",
    "why_hidden",
    *(each.name for each in fields(Wiring)),
}


def store(
    patterns: Patterns | None = None,
    fan_in: int | None = None,
    noise: float | None = None,
    seed: int = 0,
    *,
    targets: Values | None = None,
    hidden: bool | None = None,
    connections: int | None = None,
    wiring: Wiring | None = None,
    damage: Damage | None = None,
    bits: int | None = None,
    levels: int | Values | None = None,
    names: Iterable[object] | None = None,
    start: Memory | None = None,
    forget: Iterable[int | str] | int | str | None = None,
    best_effort: bool = False,
    logdir: StrPath | None = None,
    device: str | torch.device | None = None,
    progress: bool | None = None,
) -> Memory:
    """Build a memory for `patterns`, and verify that it recalls each.

    With no `fan_in`, `connections`, `wiring` or `bits`, the result is an `AssociativeMemory` where
    one recalls 95% of damaged probes, and otherwise a `HiddenMemory`. With any of those it is an
    `AssociativeMemory`, unless `hidden=True`.

    Args:
        patterns: Shape (count, ...), of any real values; or a `Dataset` or `DataLoader` of them.
        fan_in: The most inputs a neuron may have. By default a visible neuron has all, and a
            hidden one as many as it needs; or as many as `start` was given.
        noise: The share of positions that probes are expected to have wrong; by default 0.05,
            or what `start` was trained for.
        seed: Fixes the result.
        targets: A label or a pattern for each of `patterns`, which it is to recall instead.
        hidden: Whether to use hidden neurons; by default as above, or as `start` does.
        connections: The most connections that the whole memory may have.
        wiring: Further limits on what may connect, for a memory without hidden neurons.
        damage: A function `(patterns, generator) -> probes`, to expect in place of `noise`.
        bits: Train for weights of 8, 4, 2 or 1 (±1) bits, and return a compact memory. Without
            it the memory is dense and trainable, or has the bits of a compact `start`. Hidden
            neurons always use 1 bit for two levels, and 8 for more.
        levels: The values that a position can take; by default, those of the data. A count rounds
            the data to that many even levels, and the memory then rounds probes to them too.
        names: A name for each pattern, which is saved with the memory.
        start: A memory to add `patterns` to, after its own. It is not changed.
        forget: The indices or names of those of `start`'s patterns to leave out.
        best_effort: Return the memory even if it does not recall some patterns.
        logdir: Gets a new folder of TensorBoard logs.
        device: Where to train and leave the memory; by default where the patterns are.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        A memory that takes probes, and gives states, in the data's own values and shape.

    Raises:
        StorageError: If a pattern is not recalled. The message says what to change.

    Example:
        >>> patterns = [[0, 0, 1, 1, 1, 0], [1, 0, 0, 1, 0, 1], [0, 1, 1, 0, 0, 1]]
        >>> store(patterns, fan_in=3).recall(patterns).steps.tolist()
        [0, 0, 0]
    """
    with torch.inference_mode(False), torch.no_grad():
        kept = () if start is None else kept_of(start, forget)
        if start is None and forget is not None:
            raise ValueError("forget= needs start=, the memory that holds those patterns")
        noise, damage = _expected(noise, damage, {} if start is None else start.settings)
        _check_options(noise, hidden, wiring, bits)
        contents = _contents(patterns, targets, names, start, kept)
        where = local_device(contents.patterns.device if device is None else device)
        given, values = (
            None if each is None else each.detach().to(where, copy=True).contiguous()
            for each in contents[:2]
        )
        assert given is not None
        given, found, rounds = on_levels(given, levels, start, forget is not None)
        size = given[0].numel()
        if damage is not None:
            damaged(given[:2], damage, None, seeded(0, "trial"))
        request = Request(
            patterns=given,
            levels=found,
            targets=values,
            fan_in=None if fan_in is None else check_integer("fan_in", fan_in, 1, size),
            connections=None
            if connections is None
            else check_integer("connections", connections, 1),
            wiring=wiring,
            bits=None if bits is None else int(bits),
            noise=float(noise),
            damage=damage,
            seed=check_integer("seed", seed),
            start=start,
            kept=kept,
            best_effort=best_effort,
            folder=None if logdir is None else on_main(new_run_folder, logdir, "store"),
            progress=progress,
        )
        memory = store_as(request, None if hidden is None else bool(hidden))
        memory.names, memory.rounds_probes = contents.names, rounds
        memory.settings["noise"] = float(noise)
        if damage is not None:
            memory.settings["damage"] = name_of(damage)
        if start is not None:
            memory.settings |= {
                name: value for name, value in start.settings.items() if name not in _OWN_SETTINGS
            }
        if request.folder is not None:
            # Only logging needs TensorBoard, which is slow to import.
            from hamtorch.memories.reports import log_memory

            log_memory(memory, request)
        return memory


def _expected(
    noise: float | None, damage: Damage | None, old: dict[str, Any]
) -> tuple[float, Damage | None]:
    """The noise and damage to train for: those given, or else those in `start`'s settings."""
    if noise is None and damage is None and "damage" in old:
        if old["damage"] == OWN:
            raise ValueError(
                "start was trained for a damage of your own, which a memory cannot keep; give "
                "damage= again, or noise= to train for that instead"
            )
        damage = parse(old["damage"])
    return old.get("noise", _USUAL_NOISE) if noise is None else noise, damage


def _check_options(noise: float, hidden: object, wiring: object, bits: int | None) -> None:
    if check_number("noise", noise) >= 0.5:
        raise ValueError(f"noise must be a share below 0.5, got {noise!r}")
    if not isinstance(hidden, bool | np.bool_ | None):
        raise ValueError(f"hidden must be True, False or None, got {hidden!r}")
    if not isinstance(wiring, Wiring | None):
        raise ValueError(f"wiring must be a hamtorch.Wiring, got {type(wiring).__name__}")
    if bits is not None:
        code_range(bits)


def _contents(
    patterns: Patterns | None,
    targets: Values | None,
    names: Iterable[object] | None,
    start: Memory | None,
    kept: tuple[int, ...],
) -> Contents:
    if start is None:
        if patterns is None:
            raise ValueError("store needs patterns, or a memory as start=")
        return new_contents(patterns, targets, names)
    if patterns is None and not (targets is None and names is None):
        raise ValueError("targets= and names= belong to new patterns, and none were given")
    if patterns is None or (
        isinstance(patterns, list | torch.Tensor | np.ndarray) and not len(patterns)
    ):
        return after_start(start, kept, None)
    return after_start(start, kept, new_contents(patterns, targets, names))
