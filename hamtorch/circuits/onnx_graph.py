"""Builds ONNX graphs, one operator at a time."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hamtorch.export.writing import optional_package
from hamtorch.patterns.precision import survives

# Runtimes since 2022 read these.
_OPSET, _IR_VERSION = 17, 8
_MOST_BYTES = 2**31 - 2**24
_NARROW_FIRST = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.float32)

# A value's dtype and shape, in which a string is a free dimension.
Port = tuple[torch.dtype, Sequence[int | str]]


class Graph:
    """A graph under construction. Values go by their names.

    Args:
        outer: The graph that holds this one as the body of a loop.
    """

    def __init__(self, outer: "Graph | None" = None) -> None:
        self._onnx = optional_package("onnx")
        self._root: Graph = self if outer is None else outer._root
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: list[Any] = []
        self._numbers, self._bytes = itertools.count(), 0

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add an `operator` of one output."""
        return self.several(operator, 1, *inputs, **attributes)[0]

    def several(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """Add an `operator` of `count` outputs."""
        names = [self._name(operator.lower()) for _ in range(count)]
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, names, **attributes))
        return names

    def input(self, name: str, port: Port) -> str:
        """Declare the next input."""
        self._inputs.append(self._declared(name, port))
        return name

    def cast(self, value: str, dtype: torch.dtype) -> str:
        """`value` in `dtype`."""
        return self("Cast", value, to=self._type(dtype))

    def constant(self, values: Any, dtype: torch.dtype = torch.long) -> str:
        """`values` in `dtype`. The file holds a table in the narrowest dtype that fits it."""
        tensor = torch.as_tensor(
            values, dtype=None if torch.is_tensor(values) else dtype, device="cpu"
        )
        held = dtype
        if tensor.numel() > 64:
            narrower = (each for each in _NARROW_FIRST if each.itemsize < dtype.itemsize)
            held = next((each for each in narrower if survives(tensor, each)), dtype)
        root, name = self._root, self._name("constant")
        root._bytes += tensor.numel() * held.itemsize
        if root._bytes > _MOST_BYTES:
            raise ValueError("one ONNX file holds at most 2 GB, and this memory needs more")
        root._constants.append(self._onnx.numpy_helper.from_array(tensor.to(held).numpy(), name))
        return name if held == dtype else root.cast(name, dtype)

    def finished(self, outputs: Mapping[str, tuple[str, Port]]) -> Any:
        """The graph whose `outputs` are these values, under these names."""
        helper = self._onnx.helper
        ends = [
            helper.make_node("Identity", [value], [name]) for name, (value, _) in outputs.items()
        ]
        declared = [self._declared(name, port) for name, (_, port) in outputs.items()]
        name = "recall" if self is self._root else "step"
        return helper.make_graph(self._nodes + ends, name, self._inputs, declared, self._constants)

    def file(self, outputs: Mapping[str, tuple[str, Port]], metadata: Mapping[str, str]) -> bytes:
        """The bytes of a model of the `finished` graph."""
        helper = self._onnx.helper
        model = helper.make_model(
            self.finished(outputs),
            producer_name="hamtorch",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
        helper.set_model_props(model, metadata)
        return model.SerializeToString()

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._root._numbers)}"

    def _type(self, dtype: torch.dtype) -> int:
        empty: Tensor = torch.empty(0, dtype=dtype, device="cpu")
        return self._onnx.helper.np_dtype_to_tensor_dtype(empty.numpy().dtype)

    def _declared(self, name: str, port: Port) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self._type(port[0]), port[1])
