"""Binary arrays: .npy, .npz, .pt, .mat and idx. None of these readers runs code from the file."""

import io
import math
import pickle
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import torch

from hamtorch.io.columns import LABEL_HEADING, as_name, chosen_columns
from hamtorch.io.options import (
    MAX_BYTES,
    NoNumbersError,
    Options,
    ReadError,
    check_value_count,
    in_memory,
    parsing,
)
from hamtorch.io.source import PatternFile
from hamtorch.patterns.coercion import as_tensor

MATLAB = "a MATLAB array"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_TARGET_NAMES = ("y", "label", "labels", "target", "targets")


def read_npy(file: BinaryIO, options: Options) -> PatternFile:
    """One NumPy array."""
    with parsing(".npy array of numbers"):
        array = _read_array(file, *_npy_header(file))
    return _patterns(array, "a NumPy array", options)


def read_idx(file: BinaryIO, options: Options) -> PatternFile:
    """An array in the format of MNIST."""
    with parsing("idx file"):
        *_, code, axes = file.read(4)
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        array = _read_array(file, shape, False, np.dtype(_IDX_TYPES[code]))
    return _patterns(array, "an idx array", options)


def read_npz(file: BinaryIO, options: Options) -> PatternFile:
    """The patterns among several NumPy arrays."""
    with parsing(".npz archive of numbers"), zipfile.ZipFile(in_memory(file)) as archive:
        parts = {name.removesuffix(".npy"): archive.open(name) for name in archive.namelist()}
        headers = {name: _npy_header(part) for name, part in parts.items()}
        count = sum(_value_count(shape, dtype) for shape, _, dtype in headers.values())
        check_value_count(count, "the size of its arrays")
        arrays = {
            name: np.array(None) if header[2].hasobject else _read_array(parts[name], *header)
            for name, header in headers.items()
        }
    return _chosen(arrays, "a NumPy array", options)


def read_pt(file: BinaryIO, options: Options) -> PatternFile:
    """The patterns in a tensor, or in a list or dictionary of them, from `torch.save`."""
    with parsing(".pt file of tensors"):
        if zipfile.is_zipfile(data := in_memory(file)):
            size = sum(part.file_size for part in zipfile.ZipFile(data).infolist())
            if size > MAX_BYTES:
                raise ReadError(
                    f"its {size:,} bytes, unpacked, are past the limit of {MAX_BYTES:,}"
                )
        data.seek(0)
        try:
            saved = torch.load(data, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ReadError("it holds other objects, and loading those could run code") from None
        check_value_count(_expanded_size(saved, {}), "the size of its tensors and lists")
        if isinstance(saved, list | tuple) and saved and all(map(_is_labelled, saved)):
            saved = dict(zip(("patterns", "labels"), zip(*saved, strict=True), strict=True))
        if isinstance(saved, list | tuple) and len({np.shape(part) for part in saved}) > 1:
            saved = dict(enumerate(saved))
        parts = saved if isinstance(saved, Mapping) else {"": saved}
        arrays = {str(name): _from_torch(part) for name, part in parts.items()}
    return _chosen(arrays, "a torch tensor", options)


def read_mat(file: BinaryIO, options: Options) -> PatternFile:
    """The patterns among MATLAB's variables."""
    import scipy.io
    from scipy.sparse import issparse

    # SciPy warns of MATLAB's own classes, such as strings, which hold no patterns.
    with parsing(".mat file"), warnings.catch_warnings(action="ignore"):
        data = in_memory(file)
        if data.getvalue().startswith(b"MATLAB 7.3"):
            raise ReadError("it is of MATLAB's version 7.3; save it with -v7")
        check_value_count(_mat_size(data), "the size of its variables")
        variables = scipy.io.loadmat(data).items()
        arrays = dict(_fields({name: value for name, value in variables if name[:2] != "__"}))
        check_value_count(
            sum(math.prod(x.shape) for x in arrays.values()), "the size of its arrays"
        )
        arrays = {name: x.toarray() if issparse(x) else x for name, x in arrays.items()}
    return _chosen(arrays, MATLAB, options)


def stacked(arrays: list[np.ndarray]) -> np.ndarray:
    """`arrays` along a new first axis, unless their common dtype would round integers."""
    stack = np.stack(arrays)
    for array, layer in zip(arrays, stack, strict=True):
        if array.dtype.kind != stack.dtype.kind and (layer.astype(array.dtype) != array).any():
            raise ReadError("it has integers too large to keep exactly beside its other values")
    return stack


def _npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _value_count(shape: tuple[int, ...], dtype: np.dtype) -> int:
    # Text can take any number of bytes an element.
    return math.prod(shape) * max(1, dtype.itemsize // 8)


def _read_array(file: Any, shape: tuple[int, ...], fortran: bool, dtype: np.dtype) -> np.ndarray:
    check_value_count(_value_count(shape, dtype), f"shape {shape}")
    if dtype.hasobject:
        raise ReadError("it holds Python objects, and loading those could run code")
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    # A read past the end makes gzip and zip compare their checksums.
    if file.readinto(data) < len(data) or file.read(1):
        raise ValueError("its length does not match its header")
    return np.ndarray(shape, dtype, data, order="F" if fortran else "C")


def _expanded_size(item: Any, sizes: dict[int, int]) -> int:
    """The values in `item`. A list that is saved once and used often counts each time."""
    if isinstance(item, torch.Tensor):
        return item.numel()
    if not isinstance(item, list | tuple | Mapping):
        return 1 + (len(item) // 2 if isinstance(item, str | bytes) else 0)
    if id(item) not in sizes:
        parts = item.values() if isinstance(item, Mapping) else item
        sizes[id(item)] = max(1, sum(_expanded_size(part, sizes) for part in parts))
    return sizes[id(item)]


def _is_labelled(item: Any) -> bool:
    """Whether `item` is a pattern and its label, as a `Dataset` gives them."""
    pair = isinstance(item, list | tuple) and len(item) == 2
    return pair and isinstance(item[0], torch.Tensor) and item[0].ndim > 0 and not np.ndim(item[1])


def _from_torch(part: Any) -> np.ndarray:
    if isinstance(part, list | tuple) and part and isinstance(part[0], torch.Tensor):
        part = torch.stack(list(part))
    if not isinstance(part, torch.Tensor):
        return np.array(None if isinstance(part, Mapping) else part)
    part = part.detach().to_dense()
    return (part.float() if part.dtype == torch.bfloat16 else part).numpy()


def _mat_size(data: io.BytesIO) -> int:
    """The values that a .mat file expands to, by the shapes and byte counts in its headers."""
    from scipy.io import matlab

    if matlab.matfile_version(data)[0] == 0:
        return sum(math.prod(shape) for _, shape, _ in matlab.whosmat(data))
    total = 0
    for _, variable in matlab.varmats_from_mat(data):
        start = variable.getvalue()[: 2**10]
        tag = "<2I" if start[126:128] == b"IM" else ">2I"
        is_compressed = struct.unpack(tag, start[128:136])[0] == 15
        start = zlib.decompressobj().decompress(start[136:], 8) if is_compressed else start[128:136]
        # The shape of a struct or a cell array says nothing of what is in it.
        count = struct.unpack(tag, start)[1] // 8
        # MATLAB's own classes have no shape.
        with suppress(TypeError):
            count = max(count, *(math.prod(shape) for _, shape, _ in matlab.whosmat(variable)))
        total += count
    return total


def _fields(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """MATLAB's variables as arrays, and the fields of its structs as such as `set.X`."""
    for name, value in variables.items():
        if type(value) is np.ndarray and value.dtype.names and value.size == 1:
            yield from _fields({f"{name}.{key}": value[key].item() for key in value.dtype.names})
        elif value.dtype == object and len({np.shape(cell) for cell in value.flat}) == 1:
            yield name, np.stack(list(value.flat))
        else:
            yield name, value


def _chosen(arrays: dict[str, np.ndarray], form: str, options: Options) -> PatternFile:
    """The one array that could be the patterns, named by a vector that is as long."""
    numeric = [name for name, array in arrays.items() if array.dtype.kind in "biuf"]
    targets = [name for name in numeric if name.rpartition(".")[2].lower() in _TARGET_NAMES]
    matrices = [name for name in numeric if np.squeeze(arrays[name]).ndim > 1]
    candidates = matrices or [name for name in numeric if arrays[name].size > 1] or numeric
    alike = len({arrays[name].shape for name in candidates}) == 1
    if options.array == "all" and alike and "all" not in arrays:
        stack = stacked([arrays[name] for name in candidates])
        others = tuple(f"array {name!r}" for name in arrays if name not in candidates)
        source = _patterns(stack, "several arrays", options)
        return replace(source, names=tuple(candidates), left_out=others)
    if options.array is not None:
        if options.array not in arrays:
            raise ReadError(f"it has no array {options.array!r}, only {', '.join(arrays)}")
        candidates = [options.array]
    elif options.count is not None:
        # Targets often share a file with their keys.
        candidates = targets or candidates
    elif not alike:
        # One-hot labels have two axes, as the patterns do.
        candidates = [name for name in candidates if name not in targets] or candidates
    if not candidates:
        raise NoNumbersError("it holds no array of numbers")
    name = candidates[0]
    if len(candidates) > 1:
        listed = ", ".join(f"{name} {arrays[name].shape}" for name in candidates[:6])
        raise ReadError(
            f"it holds {len(candidates)} arrays that could be the patterns: {listed}",
            f'choose one, as with array="{name}"'
            + (', or array="all" if each is one' if alike else ""),
        )
    array = arrays.pop(name)
    source = _patterns(array, f"{form} {name!r}" if name else form, options)
    counts = (*array.shape[:1], *array.shape[-1:]) if form == MATLAB else array.shape[:1]
    vectors = [
        key for key, other in arrays.items() if np.squeeze(other).ndim == 1 and other.size in counts
    ]
    labels = [key for key in vectors if LABEL_HEADING.fullmatch(key.rpartition(".")[2])]
    labels += [key for key in vectors if arrays[key].dtype.kind in "biuUS" or key in targets]
    labels = [] if source.names else labels[:1]
    notes = [f"array {key!r}" + (", kept as names" if key in labels else "") for key in arrays]
    names = _names(arrays[labels[0]]) if labels else source.names
    return replace(source, names=names, left_out=(*source.left_out, *notes))


def _names(labels: np.ndarray) -> tuple[str, ...]:
    return tuple(as_name(text.strip()) for text in labels.ravel().astype(str).tolist())


def _patterns(array: np.ndarray, form: str, options: Options) -> PatternFile:
    if array.dtype.names:
        raise ReadError(
            f"it holds records with fields such as {array.dtype.names[0]!r}; save a plain array"
        )
    names, notes = None, []
    if options.label_column not in (None, "none"):
        if array.ndim != 2 or not array.size:
            raise ReadError(f"an array of shape {array.shape} has no label_column=")
        columns = chosen_columns(options.label_column, range(array.shape[1]), [])
        names = _names(array[:, columns]) if len(columns) == 1 else None
        notes = [f"labels in column {options.label_column}" + (", kept as names" if names else "")]
        array = np.delete(array, columns, axis=1)
    if array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) >= 2**63:
        raise ReadError("it holds whole numbers of 2**63 or more, which torch cannot")
    if array.dtype.kind == "f" and array.itemsize > 8:
        precise, array = array, array.astype(np.float64)
        if not np.array_equal(precise, array, equal_nan=True):
            raise ReadError("it holds long doubles, which torch would round; save it as float64")
    # The array is ours, so it need not be copied if torch can share it.
    is_plain = array.dtype.kind in "biuf" and array.dtype.isnative and array.flags.carray
    values = as_tensor(torch.from_numpy(array) if is_plain else array, "patterns")
    return PatternFile(values, form, names, tuple(notes))
