"""Patterns from a torch `Dataset` or `DataLoader`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from hamtorch.patterns.coercion import as_tensor


class Loaded(NamedTuple):
    """The patterns, and what stood beside each: a label gives `names`, and an array `targets`."""

    patterns: Tensor
    targets: Tensor | None
    names: list[str] | None


def is_shuffled(data: object) -> bool:
    """Whether `data` is a loader that does not keep its dataset's order."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    return not isinstance(getattr(data.batch_sampler, "sampler", data.sampler), SequentialSampler)


def load_all(data: Dataset | DataLoader) -> Loaded:
    """Every item of `data`, in one pass. An item is a pattern, or a pair that starts with one."""
    batched = isinstance(data, DataLoader) and data.batch_sampler is not None
    patterns: list[Tensor] = []
    labels_or_targets: list[Any] = []
    for item in _items(data):
        # A pattern may itself be a list, but its items have too few dimensions to be patterns.
        is_tuple = isinstance(item, Sequence) and np.ndim(item[0]) >= (2 if batched else 1)
        parts = item if is_tuple else [item]
        if isinstance(item, Mapping) or len(parts) > 2:
            raise ValueError(
                "each item of a dataset must be a pattern, (pattern, label) or (key, value), got "
                f"a {type(item).__name__} of {len(item)}"
            )
        if batched and isinstance(parts[0], Sequence):
            # A loader turns patterns that are lists into one tensor for each position.
            raise ValueError(
                "a DataLoader must give tensors or arrays, got lists; pass its dataset"
            )
        first = as_tensor(parts[0], "patterns").detach()
        patterns.append(first if batched else first.unsqueeze(0))
        for second in parts[1:]:
            labels_or_targets.extend(second if batched else [second])
    shapes = {tuple(batch.shape[1:]) for batch in patterns}
    if len(shapes) != 1:
        raise ValueError(f"a dataset must hold patterns of one shape, got {sorted(shapes)[:4]}")
    joined = torch.cat(patterns)
    if not labels_or_targets or np.ndim(labels_or_targets[0]) == 0:
        names = [
            str(label.item() if hasattr(label, "item") else label) for label in labels_or_targets
        ]
        return Loaded(joined, None, names or None)
    values = torch.stack([as_tensor(target, "targets") for target in labels_or_targets])
    return Loaded(joined, None if torch.equal(values, joined) else values, None)


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, DataLoader | IterableDataset):
        return iter(data)
    return (data[index] for index in range(len(data)))
