"""Runs plain torch code on the values of an ONNX graph, so that a definition is written once.

`torch.onnx.export` would need more packages, unroll every loop, and reduce in int64. This keeps
integers in float64, which is exact below 2⁵³: ONNX Runtime's int64 reductions are wrong on x86 in
many releases, and pass through float32 on CUDA.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hamtorch.circuits.onnx_graph import Graph


class _Node(NamedTuple):
    """A name in a graph, and its dtype there."""

    name: str
    dtype: torch.dtype


class Value(Tensor):
    """A value of a graph. Each torch function that takes it adds its operators to the graph.

    The tensor itself is only an example, from which torch infers dtypes and shapes. Its first
    dimension may have any length in the graph, and its contents cannot be read.
    """

    graph: Graph
    _node: _Node

    @staticmethod
    def of(graph: Graph, name: str, example: Tensor, dtype: torch.dtype | None = None) -> "Value":
        """The value `name`, which the graph holds in `dtype`, by default that of the `example`."""
        value = example.as_subclass(Value)
        value.graph = graph
        value._node = _Node(name, dtype or example.dtype)
        return value

    @staticmethod
    def table(graph: Graph, values: Tensor, dtype: torch.dtype = torch.float64) -> "Value":
        """A constant that `dtype` holds. Rows are gathered from it before they are widened."""
        name, storage_dtype = graph.table(values, dtype)
        return Value.of(graph, name, values, storage_dtype)

    def onnx_name(self, dtype: torch.dtype | None = None) -> str:
        """The name of this value in `dtype`, by default its own."""
        dtype = dtype or self.dtype
        name, graph_dtype = self._node
        return name if dtype == graph_dtype else self.graph.cast(name, dtype)

    def length(self) -> "Value":
        """The length of the first dimension when the graph runs, as a float64 scalar."""
        name = self.graph("Squeeze", self.graph("Shape", self._node.name, end=1))
        return Value.of(self.graph, name, _zeros((), torch.float64) + len(self), torch.long)

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.where:
            return torch.where(args[1], args[0], args[2])
        name = func.__name__.strip("_") if func.__name__.startswith("__") else func.__name__
        if name in _COMPOSITES:
            return _COMPOSITES[name](*args, **kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        if name in ("get", "len") and not isinstance(result, Tensor):
            return result
        if name not in _PRIMITIVES or not isinstance(result, Value):
            raise NotImplementedError(f"{func.__name__} has no translation into ONNX")
        if result is not args[0]:
            result.graph = _innermost(args)
            result._node = _PRIMITIVES[name](_Call(result.graph, result), *args, **kwargs)
        return result


def in_blocks(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Any], block_size: Any
) -> list[Any]:
    """`function(*tensors)`, row for row, by a loop that gives it up to `block_size` rows at a time.

    `block_size` is an integer or a scalar `Value`. With no rows nothing is computed, and the
    results must then have one dimension.
    """
    graph = _innermost([*tensors, block_size])
    total = tensors[0].length()
    trips = (total / block_size).ceil()
    # A loop stacks its outputs, so blocks have one length, and the last wraps round.
    width = (total / trips.clamp_min(1)).ceil()
    zero = graph.constant(0)
    offsets = graph("Range", zero, width.onnx_name(torch.long), graph.constant(1))
    example_offsets = _zeros([1 if isinstance(block_size, Value) else block_size], torch.long)

    body = graph.loop_body()
    trip = Value.of(
        body, body.input(body.new_name("trip"), (torch.long, [])), _zeros((), torch.long)
    )
    going = body.input(body.new_name("going"), (torch.bool, []))
    rows = ((trip * width + Value.of(graph, offsets, example_offsets)) % total).long()
    results: Sequence[Any] = function(*(tensor[rows] for tensor in tensors))
    outputs: dict[str, Any] = {body.new_name("going"): (going, (torch.bool, []))}
    for result in results:
        port = result.dtype, [None] * result.ndim
        outputs[body.new_name("block")] = result.onnx_name(), port

    inputs = trips.onnx_name(torch.long), graph.constant(True, torch.bool)
    stacks = graph.node("Loop", len(results), *inputs, body=body.to_proto(outputs))
    end = graph("Shape", tensors[0]._node.name, end=1)
    joined = []
    for stack, result in zip(stacks, results, strict=True):
        shape = graph("Concat", graph.constant([-1]), graph("Shape", stack, start=2), axis=0)
        padded = graph("Reshape", stack, shape)
        example = _zeros([len(tensors[0]), *result.shape[1:]], result.dtype)
        joined.append(Value.of(graph, graph("Slice", padded, graph.constant([0]), end), example))
    return joined


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


def _innermost(arguments: Sequence[Any]) -> Graph:
    """The graph that can read all the values among `arguments`. So constants leave a loop."""

    def graphs(arguments: Sequence[Any]) -> Iterator[Graph]:
        for argument in arguments:
            if isinstance(argument, Value):
                yield argument.graph
            elif isinstance(argument, list | tuple):
                yield from graphs(argument)

    return max(graphs(arguments), key=lambda graph: graph.depth)


def _as_float(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float64


def _looks_neutral(constant: Tensor) -> bool:
    """Whether ONNX Runtime would drop a sum or product with this, as it is 0 or 1 in float32."""
    return constant.numel() == 1 and constant.item() not in (0, 1) and constant.float() in (0, 1)


class _Call:
    """Translates one call of a torch function, whose example `result` is at hand."""

    def __init__(self, graph: Graph, result: Tensor) -> None:
        self.graph = graph
        self.result = result
        self.dtype = _as_float(result.dtype)

    def name(self, operand: Any, dtype: torch.dtype) -> str:
        if isinstance(operand, Value):
            return operand.onnx_name(dtype)
        return self.graph.constant(operand, dtype)

    def arithmetic(self, *operands: Any, operator: str) -> _Node:
        names = []
        for operand in operands:
            if type(operand) is Tensor and _looks_neutral(operand):
                operand = operand.expand(self.result.shape[-1])
            names.append(self.name(operand, self.dtype))
        return _Node(self.graph(operator, *names), self.dtype)

    def logic(self, *operands: Any, operator: str) -> _Node:
        names = [self.name(operand, torch.bool) for operand in operands]
        return _Node(self.graph(operator, *names), torch.bool)

    def compare(self, first: Any, second: Any, *, operator: str) -> _Node:
        examples = [
            _zeros([1] * operand.ndim, operand.dtype) if isinstance(operand, Tensor) else operand
            for operand in (first, second)
        ]
        dtype = _as_float(torch.result_type(*examples))
        names = self.name(first, dtype), self.name(second, dtype)
        return _Node(self.graph(operator, *names), torch.bool)

    def reduce(self, value: Value, dim: int, keepdim: bool = False, *, operator: str) -> _Node:
        name = value.onnx_name(self.dtype)
        if operator == "ReduceSum" and self.graph.sums_in_order:
            sums = self.graph("CumSum", name, self.graph.constant(dim))
            name = self.graph(
                "Gather", sums, self.graph.constant([-1] if keepdim else -1), axis=dim
            )
        elif operator == "ReduceSum":
            name = self.graph(operator, name, self.graph.constant([dim]), keepdims=keepdim)
        else:
            name = self.graph(operator, name, axes=[dim], keepdims=keepdim)
        return _Node(name, self.dtype)

    def move(self, value: Value, *indices: Any, operator: str, **attributes: Any) -> _Node:
        """An operator that only rearranges `value`, and so needs no cast."""
        names = [self.name(index, torch.long) for index in indices]
        name, dtype = value._node
        return _Node(self.graph(operator, name, *names, **attributes), dtype)

    def cast(self, value: Value, *_: Any) -> _Node:
        return _Node(value.onnx_name(self.result.dtype), self.result.dtype)

    def where(self, condition: Value, chosen: Any, other: Any) -> _Node:
        names = self.name(chosen, self.dtype), self.name(other, self.dtype)
        return _Node(self.graph("Where", self.name(condition, torch.bool), *names), self.dtype)

    def argmin(self, value: Value, dim: int, keepdim: bool = False) -> _Node:
        name = value.onnx_name(_as_float(value.dtype))
        return _Node(self.graph("ArgMin", name, axis=dim, keepdims=keepdim), torch.long)

    def argsort(self, value: Value, dim: int, stable: bool) -> _Node:
        """TopK is stable: among equals, it takes the lower index."""
        name = value.onnx_name(_as_float(value.dtype))
        length = self.graph("Shape", name, start=dim, end=dim + 1)
        return _Node(self.graph.node("TopK", 2, name, length, axis=dim, largest=0)[1], torch.long)

    def cat(self, values: Sequence[Any], dim: int = 0) -> _Node:
        dtype = self.result.dtype
        names = [self.name(value, dtype) for value in values]
        return _Node(self.graph("Concat", *names, axis=dim), dtype)

    def reshape(self, value: Value, *_: Any) -> _Node:
        return self.move(value, [-1, *self.result.shape[1:]], operator="Reshape")

    def full_like(self, value: Value, fill: float, **_: Any) -> _Node:
        shape = self.graph("Shape", value._node.name)
        return _Node(self.graph("Expand", self.name(fill, self.dtype), shape), self.dtype)

    def new_zeros(self, value: Value, _: int, *sides: int) -> _Node:
        """The first side must be the length of `value`."""
        length = self.graph("Shape", value._node.name, end=1)
        shape = self.graph("Concat", length, self.graph.constant(sides), axis=0)
        return _Node(self.graph("Expand", self.name(0, self.dtype), shape), self.dtype)

    def scatter(
        self, value: Value, dim: int, index: Value, source: Any, **attributes: Any
    ) -> _Node:
        if not isinstance(source, Tensor):
            source = torch.full_like(index, source, dtype=self.dtype)
        names = value.onnx_name(self.dtype), index.onnx_name(), self.name(source, self.dtype)
        return _Node(self.graph("ScatterElements", *names, axis=dim, **attributes), self.dtype)

    def getitem(self, value: Value, index: Any) -> _Node:
        """A tensor of rows; or integers, an ellipsis, slices of fixed length and a last None."""
        if isinstance(index, Tensor):
            return self.move(value, index, operator="Gather")
        parts = list(index) if isinstance(index, tuple) else [index]
        if None in parts[:-1]:
            raise NotImplementedError(f"{index} has no translation into ONNX")
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (value.ndim - len(parts) + 1)
        name, dtype = value._node
        for axis, part in reversed(list(enumerate(parts))):
            if isinstance(part, int):
                name = self.graph("Gather", name, self.graph.constant(part), axis=axis)
            elif part is None:
                name = self.graph("Unsqueeze", name, self.graph.constant([axis]))
            elif part != slice(None):
                start, stop, step = part.indices(value.shape[axis])
                if step != 1 or (axis == 0 and value.graph.depth > 0):
                    raise NotImplementedError(f"{part} has no translation into ONNX here")
                name = self.graph.slice(name, axis, start, stop - start)
        return _Node(name, dtype)


def _each(method: Callable, **operators: str) -> dict[str, Callable]:
    return {name: functools.partial(method, operator=op) for name, op in operators.items()}


# The torch functions that become operators, by name.
_PRIMITIVES: dict[str, Callable[..., _Node]] = {
    **_each(_Call.arithmetic, add="Add", sub="Sub", mul="Mul", div="Div", matmul="MatMul"),
    **_each(_Call.arithmetic, neg="Neg", abs="Abs", ceil="Ceil", floor="Floor", round="Round"),
    **_each(_Call.arithmetic, sqrt="Sqrt", log="Log", exp="Exp", reciprocal="Reciprocal"),
    **_each(_Call.arithmetic, minimum="Min", maximum="Max", clamp_max="Min", clamp_min="Max"),
    **_each(_Call.arithmetic, clamp="Clip"),
    **_each(_Call.logic, **{"and": "And", "or": "Or"}, logical_and="And", xor="Xor", invert="Not"),
    **_each(_Call.compare, eq="Equal", lt="Less", gt="Greater", ge="GreaterOrEqual"),
    **_each(_Call.reduce, sum="ReduceSum", amin="ReduceMin", amax="ReduceMax"),
    **_each(_Call.move, t="Transpose"),
    **dict.fromkeys(["to", "float", "double", "long", "byte", "bool"], _Call.cast),
    **dict.fromkeys(["reshape", "view", "flatten"], _Call.reshape),
    "argmin": _Call.argmin,
    "argsort": _Call.argsort,
    "cat": _Call.cat,
    "full_like": _Call.full_like,
    "gather": lambda call, x, dim, at: call.move(x, at, operator="GatherElements", axis=dim),
    "getitem": _Call.getitem,
    "index_select": lambda call, x, dim, at: call.move(x, at, operator="Gather", axis=dim),
    "new_zeros": _Call.new_zeros,
    "scatter": _Call.scatter,
    "scatter_add": functools.partial(_Call.scatter, reduction="add"),
    "unsqueeze": lambda call, x, dim: call.move(x, [dim], operator="Unsqueeze"),
    "where": _Call.where,
}


def _along(value: Tensor, dim: int, index: int | slice) -> Tensor:
    return value[(slice(None),) * (dim % value.ndim) + (index,)]


def _split(value: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, value.shape[dim], size)
    return [_along(value, dim, slice(start, start + size)) for start in starts]


def _nonzero(value: Value) -> Value:
    """The example is as long as the result can be."""
    name = value.graph("Transpose", value.graph("NonZero", value.onnx_name()))
    return Value.of(value.graph, name, _zeros([len(value), value.ndim], torch.long))


def _sort(value: Tensor, dim: int, stable: bool) -> Any:
    order = value.argsort(dim=dim, stable=stable)
    return torch.return_types.sort((value.gather(dim, order), order))


def _logaddexp2(first: Tensor, second: Tensor) -> Tensor:
    return first.maximum(second) + (1 + (-(first - second).abs() * math.log(2)).exp()).log2()


# The torch functions that are written in terms of those, or that make their own example.
_COMPOSITES: dict[str, Callable] = {
    "all": lambda x, dim: ~(~x).any(dim),
    "any": lambda x, dim: x.sum(dim) > 0,
    "clone": lambda x: x,
    "floordiv": lambda x, y: (x.double() / y).floor().to(x.dtype),
    "log2": lambda x: x.log() / math.log(2),
    "logaddexp2": _logaddexp2,
    "masked_fill": lambda x, mask, fill: torch.where(mask, fill, x),
    "mean": lambda x, dim, keepdim=False: x.sum(dim, keepdim) / x.shape[dim],
    "min": lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    "ne": lambda x, y: ~x.eq(y),
    "nonzero": _nonzero,
    "ones_like": lambda x, dtype=None: torch.full_like(x, 1, dtype=dtype),
    "rdiv": lambda x, y: x.reciprocal() * y,
    "remainder": lambda x, y: x - x // y * y,
    "rsub": lambda x, y: -x + y,
    "sort": _sort,
    "split": _split,
    "square": lambda x: x * x,
    "stack": lambda values, dim: torch.cat([value.unsqueeze(dim) for value in values], dim),
    "unbind": lambda x, dim=0: [_along(x, dim, index) for index in range(x.shape[dim])],
}
