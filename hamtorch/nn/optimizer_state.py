"""Keeps gradients and optimisers' state in step with weights whose connections come and go."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import ASGD, LBFGS, Adagrad, Optimizer, Rprop
from torch.optim.optimizer import register_optimizer_step_pre_hook

Optimizers = Optimizer | Iterable[Optimizer] | None

_FORMER_SHAPES = "_hamtorch_former_shapes"
# What torch's optimisers call the sizes of past gradients, by which they divide a step.
_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "exp_inf", "sum", "variance")


class WeightState:
    """The gradient of a weight tensor, and what optimisers hold for each of its entries.

    Make one before the connections change, so that a refusal leaves everything as it was, and call
    `move` or `restrict` afterwards.

    A tensor in `optimizer.state[weight]` of the weight's shape has a value for each entry. Step
    counts, and statistics of whole rows or columns such as Adafactor's, stay as they are.

    Args:
        weight: The parameter that holds a layer's weights.
        optimizers: Any optimisers. Those that do not train `weight` are left alone.
        is_list: Whether the weights shift along their tensor, so that state which did not follow
            would belong to other connections.

    Raises:
        ValueError: If an optimiser has state that cannot follow single connections. Also if a list
            is a parameter that none of `optimizers` holds, unless they are an empty sequence.
    """

    def __init__(self, weight: Tensor, optimizers: Optimizers, *, is_list: bool = False) -> None:
        self._weight = weight
        self._shape = weight.shape
        self._gradient = weight.grad
        self._entries: list[tuple[Optimizer, dict[str, Any], str]] = []
        distinct = distinct_optimizers(optimizers)
        is_accounted_for = optimizers is not None and not distinct
        for optimizer in distinct:
            for group in optimizer.param_groups:
                if any(parameter is weight for parameter in group["params"]):
                    is_accounted_for = True
                    names = _per_entry_names(optimizer, weight)
                    self._entries += [(optimizer, group, name) for name in names]
        if is_list and isinstance(weight, Parameter) and not is_accounted_for:
            raise ValueError(
                "these weights move as connections come and go, so pass the optimiser that trains "
                "them as optimizer=, or optimizer=[] if there is none yet"
            )

    def move(self, old_positions: Tensor, new_positions: Tensor) -> None:
        """Move the state at flat `old_positions` to `new_positions`. All else starts afresh."""
        if self._weight.shape != self._shape:
            _forget_shape(self._weight, self._shape)
        # A backward pass that saved the old weights must raise, as after any in-place change.
        torch.autograd.graph.increment_version(self._weight)

        def moved(values: Tensor, initial: Tensor | float) -> Tensor:
            result = values.new_empty(self._weight.shape)
            result[...] = initial
            result.view(-1)[new_positions] = values.flatten()[old_positions]
            # DDP's buckets and CUDA graphs refer to the old tensor's memory.
            return values.copy_(result) if result.shape == values.shape else result

        self._update(moved)

    def restrict(self, keep: Tensor) -> None:
        """Start afresh wherever the boolean `keep`, of the weight's shape, is False."""

        def restricted(values: Tensor, initial: Tensor | float) -> Tensor:
            if values.is_sparse:
                return values.mul_(keep)
            return values.copy_(values.where(keep, initial))

        self._update(restricted)

    @torch.no_grad()
    def _update(self, change: Callable[[Tensor, Tensor | float], Tensor]) -> None:
        if self._gradient is not None:
            self._weight.grad = change(self._gradient, 0)
        for optimizer, group, name in self._entries:
            state = optimizer.state[self._weight]
            state[name] = change(state[name], _initial_value(optimizer, group, name, self._weight))


def second_moments(weight: Tensor, optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """The state by which `optimizers` divide the step of each entry of `weight`."""
    states = [optimizer.state.get(weight, {}) for optimizer in optimizers]
    moments = [state[name] for state in states for name in _SECOND_MOMENTS if name in state]
    return [moment for moment in moments if moment.shape == weight.shape]


def replace_data(parameter: Tensor, values: Tensor) -> None:
    """Give `parameter` these values, of any shape. It stays the object that optimisers hold."""
    old_shape = parameter.shape
    if parameter.dtype != values.dtype:
        parameter.grad = None
    parameter.data = values
    if values.shape != old_shape:
        _forget_shape(parameter, old_shape)


def refuse_earlier_graphs(parameter: Tensor) -> None:
    """Before `parameter` is resized, make a backward pass from any earlier loss raise.

    Indexing saves no tensor whose version torch could check, so the gradient would silently have
    the old shape.
    """

    def refuse(_: object) -> None:
        raise RuntimeError("the weights were resized after this loss; call backward before add")

    if parameter.requires_grad and not parameter.is_inference():
        torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(refuse)


def _forget_shape(parameter: Tensor, old_shape: torch.Size) -> None:
    """Make autograd accept the new shape of `parameter`, and optimisers refuse the old one.

    While an earlier loss is alive, so is the node that accumulates the gradient, which insists on
    the old shape. torch drops that node only when the dtype changes. `torch.utils.swap_tensors`
    would do too, but it refuses a tensor that has views, and loses its hooks.
    """
    values = parameter.data
    other_dtype = torch.float16 if values.dtype == torch.float32 else torch.float32
    parameter.grad = None
    parameter.data = values.new_empty(0, dtype=other_dtype)
    parameter.data = values
    # Updated in place, as a stream resizes a memory's weight with every pattern.
    former_shapes = getattr(parameter, _FORMER_SHAPES, ())
    if not isinstance(former_shapes, dict):
        former_shapes = dict.fromkeys(former_shapes)
        setattr(parameter, _FORMER_SHAPES, former_shapes)
    former_shapes[tuple(old_shape)] = None
    former_shapes.pop(tuple(values.shape), None)
    _guard_optimizers()


@cache
def _guard_optimizers() -> None:
    """Check optimisers before their steps, from the first time that a parameter is resized.

    A load cannot be told which optimisers hold a parameter. Fused ones trust the size of their
    state, and would write past its end.
    """
    register_optimizer_step_pre_hook(_refuse_stale_state)


def _refuse_stale_state(optimizer: Optimizer, *_: Any) -> None:
    for parameter, state in optimizer.state.items():
        former_shapes = getattr(parameter, _FORMER_SHAPES, ())
        for value in state.values() if former_shapes else ():
            if isinstance(value, Tensor) and tuple(value.shape) in former_shapes:
                raise ValueError(
                    f"this {type(optimizer).__name__} has state for {value.numel():,} weights, but "
                    f"the layer now has {parameter.numel():,}; pass the optimiser to rewire or "
                    "prune, make a new one after add, and after loading a layer's state, load the "
                    "optimiser's too or make a new one"
                )


def distinct_optimizers(optimizers: Optimizers) -> list[Optimizer]:
    """Each optimiser once. A wrapper, such as Lightning's, shares the state of what it wraps."""
    if optimizers is None:
        return []
    by_state = {}
    for optimizer in optimizers if isinstance(optimizers, Iterable) else [optimizers]:
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise ValueError(f"optimizer must be a torch.optim.Optimizer or several, got {kind}")
        by_state[id(optimizer.state)] = optimizer
        # `ZeroRedundancyOptimizer` keeps this process's share of the state in another.
        if isinstance(inner := getattr(optimizer, "optim", None), Optimizer):
            if getattr(optimizer, "parameters_as_bucket_view", False):
                raise ValueError("weights that are rewired cannot be parameters_as_bucket_view")
            by_state[id(inner.state)] = inner
    return list(by_state.values())


def _per_entry_names(optimizer: Optimizer, weight: Tensor) -> list[str]:
    """The keys of the state that has a value for each entry of `weight`."""
    refusal = f"the state of {type(optimizer).__name__} cannot follow connections that come and go"
    advice = "change the connections without it, and then make a new optimiser"
    if isinstance(optimizer, LBFGS):
        raise ValueError(f"{refusal}, as its history spans all parameters at once; {advice}")
    names = []
    for name, value in optimizer.state.get(weight, {}).items():
        if isinstance(value, Tensor) and value.shape == weight.shape:
            names.append(name)
        elif not _is_shared(value, weight):
            raise ValueError(f"{refusal}, as {name!r} does not have the weights' shape; {advice}")
    return names


def _is_shared(value: Any, weight: Tensor) -> bool:
    """Whether `value` is one for all the weights, or one for each row or column."""
    if not isinstance(value, Tensor):
        return value is None or isinstance(value, int | float | str)
    if value.ndim != weight.ndim:
        return value.numel() == 1
    return all(side in (1, full) for side, full in zip(value.shape, weight.shape, strict=True))


def _initial_value(
    optimizer: Optimizer, group: dict[str, Any], name: str, weight: Tensor
) -> Tensor | float:
    """What the state `name` of a connection with no history is."""
    if isinstance(optimizer, Adagrad) and name == "sum":
        return group["initial_accumulator_value"]
    if isinstance(optimizer, Rprop) and name == "step_size":
        return float(group["lr"])
    if isinstance(optimizer, ASGD) and name == "ax":
        return weight.detach()
    return 0
