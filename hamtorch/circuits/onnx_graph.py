"""Builds ONNX graphs, one operator at a time."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from hamtorch.patterns.precision import survives

# Runtimes since 2022 read these.
_OPSET = 17
_IR_VERSION = 8
# Protocol Buffers hold 2 GB, of which the nodes get 16 MB.
_MAX_CONSTANT_BYTES = 2**31 - 2**24
_STORAGE_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.float16, torch.int32, torch.float32)
# Up to this many values, narrowing a constant saves little more than its Cast node takes.
_SMALL_CONSTANT = 64

# A value's dtype and shape, in which a string or None is a free dimension.
Port = tuple[torch.dtype, Sequence[int | str | None]]


class Graph:
    """A graph under construction. Values go by their names, and equal ones are added only once.

    Args:
        onnx: The package, which is optional and so is imported by the caller.
        parent: The enclosing graph, if this one is the body of a loop.

    Attributes:
        depth: The number of loops around it.
        sums_in_order: Whether traced sums go from first to last, so that equal rows give equal
            sums. It is slower, but ReduceSum's rounding depends on where a row lies in memory.
    """

    def __init__(self, onnx: ModuleType, parent: "Graph | None" = None) -> None:
        self._onnx = onnx
        self._root: Graph = self if parent is None else parent._root
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.sums_in_order = False
        self._names: dict[tuple, str] = {}
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: list[Any] = []
        self._constant_bytes = 0
        self._name_numbers = itertools.count()

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add an `operator` of one output."""
        key = operator, inputs, repr(attributes)
        if key not in self._names:
            (self._names[key],) = self.node(operator, 1, *inputs, **attributes)
        return self._names[key]

    def node(self, operator: str, output_count: int, *inputs: str, **attributes: Any) -> list[str]:
        """Add an `operator` of any number of outputs."""
        names = [self.new_name(operator.lower()) for _ in range(output_count)]
        # Some runtimes name a fused node after its parts, and then refuse two of one name.
        node = self._onnx.helper.make_node(operator, inputs, names, name=names[0], **attributes)
        self._nodes.append(node)
        return names

    def loop_body(self) -> "Graph":
        """A graph for the body of a loop, which can read the values of this one."""
        return Graph(self._onnx, self)

    def new_name(self, stem: str) -> str:
        """A name that no other value in the file has."""
        return f"{stem}_{next(self._root._name_numbers)}"

    def input(self, name: str, port: Port) -> str:
        """Declare the next input."""
        self._inputs.append(self._value_info(name, port))
        return name

    def cast(self, value: str, dtype: torch.dtype) -> str:
        """`value` in `dtype`."""
        return self("Cast", value, to=self._onnx_dtype(dtype))

    def slice(self, value: str, axis: int, start: int, length: int) -> str:
        """Up to `length` entries of `value` along `axis`, from `start` on."""
        bounds = [self.constant([number]) for number in (start, start + length, axis)]
        return self("Slice", value, *bounds)

    def constant(self, values: Any, dtype: torch.dtype = torch.long) -> str:
        """`values` in `dtype`. The file holds a table in the narrowest dtype that fits it."""
        name, storage_dtype = self.table(values, dtype)
        return name if storage_dtype == dtype else self._root.cast(name, dtype)

    def table(self, values: Any, dtype: torch.dtype) -> tuple[str, torch.dtype]:
        """`constant`, but left in the dtype that the file holds it in; and that dtype."""
        tensor = torch.as_tensor(
            values, dtype=None if torch.is_tensor(values) else dtype, device="cpu"
        )
        storage_dtype = _storage_dtype(tensor, dtype)
        array = tensor.to(storage_dtype).contiguous().numpy()
        key = storage_dtype, array.shape, hashlib.sha256(array.data).digest()
        root = self._root
        if key not in root._names:
            root._constant_bytes += array.nbytes
            if root._constant_bytes > _MAX_CONSTANT_BYTES:
                raise ValueError("one ONNX file holds at most 2 GB, and this export needs more")
            root._names[key] = self.new_name("constant")
            root._constants.append(self._onnx.numpy_helper.from_array(array, root._names[key]))
        return root._names[key], storage_dtype

    def to_proto(self, outputs: Mapping[str, tuple[str, Port]]) -> Any:
        """The `GraphProto` whose `outputs` are these values, under these names.

        It leaves out whatever they do not depend on.
        """
        helper = self._onnx.helper
        nodes = list(self._nodes)
        output_infos = []
        for name, (value, port) in outputs.items():
            nodes.append(helper.make_node("Identity", [value], [name]))
            output_infos.append(self._value_info(name, port))
        title = "recall" if self is self._root else "step"
        needed = set(outputs)
        used_nodes = []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                needed.update(_names_read(node))
                used_nodes.append(node)
        constants = [constant for constant in self._constants if constant.name in needed]
        return helper.make_graph(used_nodes[::-1], title, self._inputs, output_infos, constants)

    def to_bytes(
        self, outputs: Mapping[str, tuple[str, Port]], metadata: Mapping[str, str]
    ) -> bytes:
        """The file of a model whose graph is `to_proto(outputs)`."""
        helper = self._onnx.helper
        model = helper.make_model(
            self.to_proto(outputs),
            producer_name="hamtorch",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
        helper.set_model_props(model, metadata)
        return model.SerializeToString()

    def _onnx_dtype(self, dtype: torch.dtype) -> int:
        numpy_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        return self._onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype)

    def _value_info(self, name: str, port: Port) -> Any:
        dtype, shape = port
        return self._onnx.helper.make_tensor_value_info(name, self._onnx_dtype(dtype), shape)


def _names_read(node: Any) -> Iterator[str]:
    """The inputs of `node` and, if it is a loop, of all the nodes in it."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from _names_read(inner_node)


def _storage_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    """The narrowest dtype that holds `tensor` exactly, if that is narrower than `dtype`."""
    if tensor.numel() > _SMALL_CONSTANT:
        for narrow in _STORAGE_DTYPES:
            if narrow.itemsize < dtype.itemsize and survives(tensor, narrow):
                return narrow
    return dtype
