"""Binary arrays: .npy, .npz, .pt, .mat and idx. None of these readers runs code from the file."""

import io
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hamtorch.io import signs
from hamtorch.io.options import AmbiguityError, Options, check_value_count
from hamtorch.io.rows import LABEL_HEADING
from hamtorch.io.source import PatternFile
from hamtorch.patterns.coercion import as_tensor

IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
MATLAB = "a MATLAB array"


def read_npy(data: Path | bytes, options: Options) -> PatternFile:
    """One NumPy array."""
    array: np.ndarray
    with _library(".npy array of numbers"):
        if isinstance(data, Path):
            # Mapping reads the header alone and refuses pickled objects.
            array = np.lib.format.open_memmap(data, mode="r")
        else:
            array = _checked_array(io.BytesIO(data))
    return _patterns(array, "a NumPy array", options)


def read_npz(data: bytes, options: Options) -> PatternFile:
    """The patterns among several NumPy arrays."""
    with _library(".npz archive of numbers"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        _check_unpacked(archive)
        arrays = {
            name.removesuffix(".npy"): _checked_array(archive.open(name), skip_objects=True)
            for name in archive.namelist()
        }
    return _chosen(arrays, "a NumPy array", options)


def read_pt(data: bytes, options: Options) -> PatternFile:
    """The patterns in a tensor, or in a list or dictionary of them, from `torch.save`."""
    with _library(".pt file of tensors"):
        if zipfile.is_zipfile(io.BytesIO(data)):
            _check_unpacked(zipfile.ZipFile(io.BytesIO(data)))
        try:
            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError("it holds other objects, and loading those could run code") from None
        if isinstance(saved, list | tuple) and saved and all(map(_is_labelled, saved)):
            saved = dict(zip(("patterns", "labels"), zip(*saved, strict=True), strict=True))
        if isinstance(saved, list | tuple) and len({np.shape(part) for part in saved}) > 1:
            saved = dict(enumerate(saved))
        parts = saved if isinstance(saved, Mapping) else {"": saved}
        arrays = {str(name): _from_torch(part) for name, part in parts.items()}
    return _chosen(arrays, "a torch tensor", options)


def read_mat(data: bytes, options: Options) -> PatternFile:
    """The patterns among MATLAB's variables."""
    import scipy.io
    import scipy.sparse

    with _library(".mat file"):
        if data.startswith(b"MATLAB 7.3"):
            raise ValueError("it is of version 7.3; save it with -v7")
        for name, shape, _ in scipy.io.whosmat(io.BytesIO(data)):
            check_value_count(math.prod(shape), f"{name}, of shape {shape},")
        variables = scipy.io.loadmat(io.BytesIO(data), simplify_cells=True)
    arrays = {
        name: np.asarray(value.toarray() if scipy.sparse.issparse(value) else value, dtype)
        for name, value in _fields(variables)
        for dtype in [object if isinstance(value, list) else None]
        if not name.startswith("__")
    }
    return _chosen(arrays, MATLAB, options)


def _fields(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _is_labelled(item: Any) -> bool:
    """Whether `item` is a pattern and its label, as a `Dataset` gives them."""
    pair = isinstance(item, list | tuple) and len(item) == 2
    return pair and isinstance(item[0], torch.Tensor) and item[0].ndim > 0 == np.ndim(item[1])


def read_idx(data: bytes, options: Options) -> PatternFile:
    """An array in the format of MNIST."""
    with _library("idx file"):
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        array = np.frombuffer(data, IDX_TYPES[data[2]], offset=4 + shape.nbytes).reshape(shape)
    return _patterns(array, "an idx array", options)


@contextmanager
def _library(what: str) -> Iterator[None]:
    """Parsers of damaged files raise errors of every class."""
    try:
        yield
    except AmbiguityError:
        raise
    except Exception as error:
        raise ValueError(f"it is not a whole {what} ({error})") from None


def _check_unpacked(archive: zipfile.ZipFile) -> None:
    size = sum(part.file_size for part in archive.infolist())
    check_value_count(size // 16, f"an archive of {size:,} bytes, unpacked,")


def _checked_array(file: Any, skip_objects: bool = False) -> np.ndarray:
    formats = np.lib.format
    read_header: Callable[..., Any] = (
        formats.read_array_header_1_0
        if formats.read_magic(file) == (1, 0)
        else formats.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    check_value_count(math.prod(shape) * max(1, dtype.itemsize // 16), f"shape {shape}")
    file.seek(0)
    return np.array(None) if skip_objects and dtype.hasobject else formats.read_array(file)


def _from_torch(part: Any) -> np.ndarray:
    if isinstance(part, list | tuple) and part and isinstance(part[0], torch.Tensor):
        check_value_count(sum(item.numel() for item in part), "the list of tensors")
        part = torch.stack(list(part))
    if not isinstance(part, torch.Tensor):
        return np.array(None if isinstance(part, Mapping) else part)
    check_value_count(part.numel(), f"shape {tuple(part.shape)}")
    part = part.detach().to_dense()
    return (part.float() if part.dtype == torch.bfloat16 else part).numpy()


def _chosen(arrays: dict[str, np.ndarray], form: str, options: Options) -> PatternFile:
    """The one array that could be the patterns, named by a vector that is as long."""
    numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
    matrices = [name for name, array in numeric.items() if np.squeeze(array).ndim > 1]
    candidates = matrices or [name for name, array in numeric.items() if array.size > 1]
    labelled = [name for name in numeric if _speaks_of_labels(name)]
    if options.count is not None:
        # Targets often share a file with their keys.
        candidates = labelled or candidates
    elif (
        len(candidates) == 2
        and not _alike(arrays, candidates)
        and len({len(arrays[at]) for at in candidates}) == 1
    ):
        # One-hot labels have two axes, as the patterns do.
        candidates = [name for name in candidates if name not in labelled] or candidates
    alike = _alike(arrays, candidates)
    if options.array == "all" and alike and "all" not in arrays:
        check_value_count(len(candidates) * arrays[candidates[0]].size, "the stack of arrays")
        stack = _patterns(
            np.stack([arrays[name] for name in candidates]), "several arrays", options
        )
        others = tuple(f"array {name!r}" for name in arrays if name not in candidates)
        return replace(stack, names=tuple(candidates), left_out=others)
    if options.array is not None:
        if options.array not in arrays:
            raise ValueError(f"it has no array {options.array!r}, only {', '.join(arrays)}")
        candidates = [options.array]
    if not candidates:
        raise ValueError("it holds no array of numbers")
    if len(candidates) > 1:
        listed = ", ".join(f"{name} {arrays[name].shape}" for name in candidates[:6])
        advice = f'choose one, as with array="{candidates[0]}"'
        if alike:
            advice += ', or array="all" if each is one'
        raise AmbiguityError(
            f"it holds {len(candidates)} arrays that could be the patterns: {listed}", advice
        )
    name = candidates[0]
    patterns = _patterns(arrays[name], f"{form} {name!r}" if name else form, options)
    counts = set(arrays[name].shape[:1])
    if form == MATLAB:
        counts.update(arrays[name].shape[-1:])
    vectors = [
        key
        for key, array in arrays.items()
        if key != name and np.squeeze(array).ndim == 1 and array.size in counts
    ]
    labels = [key for key in vectors if LABEL_HEADING.fullmatch(key.rpartition(".")[2])]
    labels = labels or [key for key in vectors if arrays[key].dtype.kind != "f" or key in labelled]
    notes = [
        f"array {key!r}" + (", kept as names" if key in labels[:1] else "")
        for key in arrays
        if key != name
    ]
    names = _names(arrays[labels[0]]) if labels else None
    return replace(patterns, names=patterns.names or names, left_out=(*patterns.left_out, *notes))


def _speaks_of_labels(name: str) -> bool:
    return name.rpartition(".")[2].lower() in ("y", "label", "labels", "target", "targets")


def _alike(arrays: dict[str, np.ndarray], names: list[str]) -> bool:
    return len({arrays[name].shape for name in names}) == 1


def _names(labels: np.ndarray) -> tuple[str, ...]:
    texts = labels.ravel().astype(str).tolist()
    return tuple(
        text.removesuffix(".0") if labels.dtype.kind == "f" else text.strip() for text in texts
    )


def _patterns(array: np.ndarray, form: str, options: Options) -> PatternFile:
    check_value_count(array.size, f"shape {array.shape}")
    names, notes = None, []
    if array.dtype.names:
        raise ValueError(
            f"it holds records with fields such as {array.dtype.names[0]!r}; save a plain array"
        )
    told = options.pattern_shape is not None or options.count is not None
    if array.ndim == 2 and array.size and array.dtype.kind in "biuf" and not told:
        # MATLAB's columns are ambiguous anyway. NumPy saves a transposed array in column order.
        if not form.startswith(MATLAB):
            signs.refuse_transposed(array, by_shape=not array.flags.c_contiguous)
        if options.label_column is None:
            signs.refuse_odd_end_columns(array)
    if options.label_column not in (None, "none"):
        choice = str(options.label_column)
        column = {"first": 0, "last": -1}.get(
            choice, int(choice) - 1 if choice.isdecimal() else None
        )
        if array.ndim != 2 or column is None or not -1 <= column < array.shape[1]:
            raise ValueError(f"an array of shape {array.shape} has no column {choice!r}")
        names, notes = _names(array[:, column]), [f"labels in column {choice}, kept as names"]
        array = np.delete(array, column, axis=1)
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and array.max() >= 2**63:
        raise ValueError("it holds whole numbers of 2**63 or more, which torch cannot")
    changes, origins = [], None
    if array.dtype.kind == "f" and array.itemsize > 8:
        precise, array = array, array.astype(np.float64)
        if not np.array_equal(precise, array, equal_nan=True):
            rest = np.stack([array, (precise - array).astype(np.float64)], -1)
            changes, origins = ["rounded to 64 bits"], tuple(hash(row.tobytes()) for row in rest)
    values = as_tensor(array, "patterns")
    return PatternFile(values, form, names, tuple(notes), tuple(changes), origins=origins)
