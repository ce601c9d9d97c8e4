"""Recall from keys to values, which takes one step."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hamtorch.nn import naming
from hamtorch.nn.probes import flatten, known_rows
from hamtorch.nn.result import Recall
from hamtorch.patterns.coercion import Values, as_tensor

if TYPE_CHECKING:
    from hamtorch.nn.memory import AssociativeMemory


@torch.no_grad()
def recall_values(
    memory: "AssociativeMemory", probes: Values, known: Values | None, dynamics: bool
) -> Recall:
    """`recall`, for a memory with `targets`. Unknown positions take the layer's centre."""
    keys, targets = memory.keys, memory.key_targets
    assert keys is not None and targets is not None
    if dynamics:
        raise ValueError(
            "keys recall their values in one step, without asynchronous= or temperature="
        )
    flat = flatten(as_tensor(probes, "probes").to(keys.device), memory.shape, "probes")
    rows, mask = flat.reshape(-1, memory.size).clone(), known_rows(known, flat, memory.shape)
    if memory.rounds_probes and (levels := memory.levels) is not None:
        rows = levels.nearest(rows)
    if mask is not None:
        rows, mask = torch.where(mask, rows, memory.layer.centre), mask.clone()
    if not rows.isfinite().all():
        raise ValueError("probes must be finite wherever they are known, got NaN or infinity")
    values, batch = (
        memory(rows).to(targets.dtype).view(len(rows), memory.layer.out_features),
        flat.shape[:-1],
    )

    def identify() -> tuple[Tensor, Tensor]:
        pattern, far = naming.name_values(rows, mask, values, keys, targets.view(len(keys), -1))
        return pattern.view(batch), far.view(batch)

    steps = torch.ones(batch, dtype=torch.long, device=keys.device)
    return Recall.of(
        values.view((*batch, *memory.output_shape)).clone(), steps, steps.bool(), identify
    )
