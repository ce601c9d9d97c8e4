"""Stores one set of multilevel patterns, by any of the three methods."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.masks import other_neurons
from hamtorch.maths.measures import exact
from hamtorch.maths.solver import NeuronProblem
from hamtorch.multilevel.retry import Limits, adjusted, checked_limits, retry
from hamtorch.multilevel.sets import bits_stored, make_threshold
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.masked import check_dense_fits
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import survives
from hamtorch.support.checks import check_choice, check_integer
from hamtorch.support.devices import on_cpu
from hamtorch.support.progress import progress_bar
from hamtorch.support.tables import describe

METHODS = ("solver", "delta", "normalised")


@dataclass(frozen=True)
class Storage:
    """The outcome of `store`.

    Attributes:
        memory: An ordinary memory with the weights that were reached.
        stored: Whether each pattern is a fixed point of it, (count,).
        failed_neurons: The neurons that are wrong on some pattern.
        reason: Why it stopped, and what to try if patterns are missing.
        bits: The information in the stored patterns.

    Example:
        >>> import hamtorch as ham
        >>> result = ham.multilevel.store([[2, 1, -1, -2], [1, -2, 2, -1]])
        >>> result.reason, result.bits
        ('every pattern is stored', 16.0)
    """

    memory: AssociativeMemory
    stored: Tensor
    failed_neurons: tuple[int, ...]
    reason: str
    bits: float


@on_cpu
def store(
    patterns: Values,
    levels: Values | None = None,
    thresholds: Values | None = None,
    *,
    method: str = "solver",
    bias: bool | None = None,
    mask: Values | None = None,
    limits: tuple[int, int, int] = Limits(),
    adjustments: int = 0,
    seed: int = 0,
) -> Storage:
    """Make multilevel patterns fixed points of a memory with no self-connections.

    The memory is on the CPU. A fixed point need not correct errors. For that, use `hamtorch.store`.

    Args:
        patterns: Shape (count, ...).
        levels: The values that a position can take; by default, those found in `patterns`.
        thresholds: One fewer than the levels; by default evenly matched to them.
        method: "solver" stores whatever can be stored, with the widest margin. "delta" is the
            paper's rule. "normalised" is that rule with a step that suits any size.
        bias: Whether the solver may use a bias; it does by default.
        mask: The connections that the solver may use, boolean (size, size).
        limits: The rule's retries (per_pattern, per_group, orderings).
        adjustments: How many other spacings of the thresholds the rule may try after a failure.
        seed: Fixes the rule's orderings.

    Returns:
        A `Storage`: the memory, which patterns it holds, and why any are missing.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[2, 1, -1, -2], [1, -2, 2, -1]]
        >>> result = ham.multilevel.store(patterns)
        >>> result.stored.tolist()
        [True, True]
        >>> result.memory.recall(patterns).state.tolist() == patterns
        True
    """
    bias = check_method(method, bias, adjustments)
    shaped = as_patterns(patterns).cpu()
    flat = shaped.flatten(1).double()
    size = flat.shape[1]
    check_dense_fits(size * size)
    threshold = make_threshold(size, Levels.of(shaped, levels).values, thresholds)
    allowed = other_neurons(torch.arange(size), size)
    if mask is not None:
        mask = as_tensor(mask, "mask").cpu()
        if method != "solver":
            raise ValueError(f"only the solver takes a mask, got method {method!r}")
        if mask.dtype != torch.bool or mask.shape != allowed.shape:
            raise ValueError(
                f"mask must be boolean ({size}, {size}), got {mask.dtype} {tuple(mask.shape)}"
            )
        allowed &= mask

    if method == "solver":
        weight, bias_values = _solve(flat, threshold, allowed, bias)
        cause = "no weights can store these patterns at neurons {}"
        cause += "; try fewer patterns or more connections" if bias else "; try bias=True"
    else:
        for tried_levels in adjusted(threshold.stairs, adjustments):
            attempt = retry(
                flat[None],
                tried_levels,
                checked_limits(limits),
                seed,
                normalised=method == "normalised",
                give_up_early=False,
            )
            if not attempt.failed.any():
                break
        weight = attempt.coefficients[0] @ flat
        bias_values = None
        threshold = MultilevelThreshold.from_stairs(tried_levels)
        stop = (
            "the weights outgrew exact arithmetic"
            if attempt.too_large.any()
            else "the retries ran out"
        )
        cause = stop + " at neurons {}; the solver stores any set that can be stored"

    if survives(weight, torch.float32) and (
        bias_values is None or survives(bias_values, torch.float32)
    ):
        weight = weight.float()
    layer = HebbianLayer.from_weight(weight, mask=allowed, bias=bias_values)
    memory = AssociativeMemory(layer, threshold, shape=shaped.shape[1:], patterns=shaped)
    rows = memory.patterns.flatten(1)
    with torch.no_grad():
        output = memory(rows)
    stored = exact(output, rows)
    failed = (output != rows).any(0).nonzero()[:, 0]
    reason = cause.format(describe(failed)) if len(failed) else "every pattern is stored"
    bits = bits_stored(int(stored.sum()), size, len(threshold.levels))
    return Storage(memory, stored, tuple(failed.tolist()), reason, bits)


def check_method(method: str, bias: bool | None, adjustments: int) -> bool:
    """Check that the options suit `method`, and return whether it uses a bias."""
    check_choice("method", method, METHODS)
    if bias and method != "solver":
        raise ValueError(f"only the solver takes a bias, got method {method!r}")
    if check_integer("adjustments", adjustments, 0, 100) and method == "solver":
        raise ValueError("adjustments are for the delta rule; the solver needs none")
    return method == "solver" if bias is None else bool(bias)


def neuron_problems(
    patterns: Tensor, threshold: MultilevelThreshold, allowed: Tensor, bias: bool
) -> Iterator[NeuronProblem]:
    """What storing `patterns` (count, size) asks of each neuron, with the inputs `allowed`."""
    levels = threshold.stairs
    edges = levels.thresholds.detach().double()
    low, high = levels.to(edges).intervals(levels.indices(patterns, "patterns"))
    unit = float(edges.diff().max()) / 2 if len(edges) > 1 else float(patterns.shape[1])
    values = patterns.double().numpy()
    for inputs, floor, ceiling in zip(allowed.numpy(), low.T.numpy(), high.T.numpy(), strict=True):
        yield NeuronProblem(values[:, inputs], floor, ceiling, unit, bias)


def _solve(
    patterns: Tensor, threshold: MultilevelThreshold, allowed: Tensor, bias: bool
) -> tuple[Tensor, Tensor | None]:
    size = patterns.shape[1]
    weight = np.zeros((size, size + 1))
    columns = np.column_stack([allowed.numpy(), np.full(size, bias)])
    with progress_bar(size, "solve", "neuron", None) as bar:
        for row, neuron in enumerate(neuron_problems(patterns, threshold, allowed, bias)):
            solved = neuron.widest_margin()
            # A neuron that cannot store them all still gets as near as least squares does.
            weight[row, columns[row]] = neuron.least_squares_fix() if solved is None else solved
            bar.update()
    return torch.from_numpy(weight[:, :-1]), torch.from_numpy(weight[:, -1]) if bias else None
