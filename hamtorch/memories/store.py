"""The `store` call: it checks its arguments, and hands them to a kind of memory."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hamtorch.memories.contents import (
    contents_of,
    forgotten_patterns,
    kept_indices,
    on_levels,
)
from hamtorch.memories.kind import MemoryKind
from hamtorch.memories.kind_choice import WHY_HIDDEN, required_kind, store_as, store_by_trial
from hamtorch.memories.registry import kind_of
from hamtorch.nn.base import Memory
from hamtorch.nn.contents import Patterns, check_not_merged
from hamtorch.nn.hidden_building import CHOSEN_METRIC
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.damage import Damage, damaged
from hamtorch.patterns.frames import heading_settings
from hamtorch.sparse.wiring import Wiring
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import StoreRequest, as_stages
from hamtorch.support.checks import check_integer
from hamtorch.support.files import StrPath, new_run_folder
from hamtorch.support.processes import local_device, on_main
from hamtorch.support.seeds import seeded

if TYPE_CHECKING:
    # It imports Lightning, which takes seconds.
    from hamtorch.storing.job import Stage


@torch.inference_mode(False)
@torch.no_grad()
def store(
    patterns: Patterns | None = None,
    fan_in: int | None = None,
    noise: float | None = None,
    seed: int = 0,
    *,
    targets: Values | None = None,
    hidden: bool | None = None,
    kind: str | None = None,
    metric: str | None = None,
    connections: int | None = None,
    wiring: Wiring | None = None,
    damage: Damage | None = None,
    bits: int | None = None,
    levels: int | Values | None = None,
    names: Iterable[object] | None = None,
    start: Memory | None = None,
    forget: Iterable[int | str] | int | str | None = None,
    stages: "Sequence[Stage] | None" = None,
    best_effort: bool = False,
    logdir: StrPath | None = None,
    device: str | torch.device | None = None,
    progress: bool | None = None,
) -> Memory:
    """Build a memory for `patterns`, and verify that it recalls each.

    With no `fan_in`, `connections`, `wiring`, `bits` or `stages`, the result is an
    `AssociativeMemory` where one recalls 95% of damaged probes, and otherwise a `HiddenMemory`.
    With any of those it is an `AssociativeMemory`, unless `hidden=True` or there is a `metric`.

    Args:
        patterns: Shape (count, ...), of any real values; or a `Dataset` or `DataLoader` of them.
            A data frame's headings are kept, and later frames are matched by them.
        fan_in: The most inputs a neuron may have. By default a visible neuron has all, and a
            hidden one as many as it needs; or as many as `start` was given.
        noise: The share of positions that probes are expected to have wrong; by default 0.05,
            or what `start` was trained for. Trials change at least one position, unless it is 0.
        seed: Fixes the result.
        targets: A label or a pattern for each of `patterns`, which it is to recall instead. A
            data frame's headings are kept and matched, as for `patterns`.
        hidden: Whether to use hidden neurons; by default as above, or as `start` does.
        kind: In place of `hidden`, the name of any kind of memory, such as one that you gave to
            `register_kind`.
        metric: Recall gives exactly the nearest pattern by this measure: "euclidean", "manhattan",
            "cosine", "correlation" or "mismatch". It implies hidden neurons. By default it is that
            of `start`, unless that was chosen for a `damage`.
        connections: The most connections that the whole memory may have.
        wiring: Further limits on what may connect, for a memory without hidden neurons.
        damage: A function `(patterns, generator) -> probes`, to expect in place of `noise`. With
            no `metric`, a hidden memory gets one if that recalls more of these probes.
        bits: Train for weights of 1 (±1) to 8 bits, and return a compact memory. Without
            it the memory is dense and trainable, or has the bits of a compact `start`. Hidden
            neurons always use 1 bit for two levels, and 8 for more.
        levels: The values that a position can take; by default, those of the data. A count rounds
            the data to that many even levels, and the memory then rounds probes to them too.
            Patterns that have different names or targets must still differ once rounded.
        names: A name for each pattern, which is saved with the memory.
        start: A memory to add `patterns` to, after its own. It is not changed.
        forget: The indices or names of those of `start`'s patterns to leave out. A number that is
            both is refused: give "2" for the name, or "index:2".
        stages: The stages that train a memory without hidden neurons, from `hamtorch.stages` or
            your own. By default it tries several lists, the quickest first.
        best_effort: Return the memory even if it does not recall some patterns.
        logdir: Gets a new folder of TensorBoard logs.
        device: Where to train and leave the memory; by default where the patterns are.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        A memory that takes probes, and gives states, in the data's own values and shape.

    Raises:
        StorageError: If a pattern is not recalled: by the pruned search, for hidden neurons with
            no `metric`. The message says what to change.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[0, 0, 1, 1, 1, 0], [1, 0, 0, 1, 0, 1], [0, 1, 1, 0, 0, 1]]
        >>> ham.store(patterns, fan_in=3).recall(patterns).pattern.tolist()
        [0, 1, 2]
    """
    # What the memory is to hold.
    headings = heading_settings(patterns, targets)
    kept = kept_indices(start, forget)
    contents = contents_of(patterns, targets, names, start, kept)
    contents = contents.to(local_device(contents.patterns.device if device is None else device))
    on_grid = on_levels(contents.patterns, levels, start, forgets=forget is not None)
    if not best_effort:
        check_not_merged(contents, on_grid)

    # Its kind, if the arguments settle that, and its options.
    limited = any(limit is not None for limit in (fan_in, connections, wiring, bits, stages))
    memory_kind = required_kind(kind, hidden, metric, limited, start)
    if fan_in is not None:
        check_integer("fan_in", fan_in, 1, contents.patterns[0].numel())
    options = _inherited_options(start, memory_kind).updated(
        fan_in=fan_in,
        connections=connections,
        bits=bits,
        wiring=wiring,
        noise=noise,
        damage=damage,
        metric=metric,
    )
    if options.damage is not None:
        # A faulty function should fail now, and not after the training.
        damaged(on_grid.patterns[:2], options.damage, None, seeded(0, "trial"))

    request = StoreRequest(
        patterns=on_grid.patterns,
        levels=on_grid.levels,
        targets=contents.targets,
        options=options,
        stages=None if stages is None else as_stages(stages),
        seed=check_integer("seed", seed),
        start=start,
        kept=kept,
        forgotten=forgotten_patterns(start, kept),
        best_effort=best_effort,
        folder=None if logdir is None else on_main(new_run_folder, logdir, "store"),
        progress=progress,
    )
    memory = store_by_trial(request) if memory_kind is None else store_as(memory_kind, request)

    memory.names = contents.names
    memory.rounds_probes = on_grid.rounds_probes
    memory.settings |= headings | _other_settings(start)
    if request.folder is not None:
        # Only logging needs TensorBoard, which is slow to import.
        from hamtorch.memories.reports import log_memory

        log_memory(memory, request)
    return memory


def _inherited_options(start: Memory | None, kind: MemoryKind | None) -> StoreOptions:
    """The options that hold unless others are given. Only the damage passes between kinds."""
    if start is None:
        return StoreOptions()
    if kind is None or kind is kind_of(start):
        return kind_of(start).options_of(start)
    return StoreOptions.of(start).without_limits()


def _other_settings(start: Memory | None) -> dict[str, Any]:
    """The settings of `start` that `store` does not write afresh, such as a table's headings."""
    settings = {} if start is None else start.settings
    written = StoreOptions.setting_names() | {WHY_HIDDEN, CHOSEN_METRIC}
    return {name: value for name, value in settings.items() if name not in written}
