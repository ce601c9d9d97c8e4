"""A disk cache for compiled code that follows everything the code was compiled from.

numba's own cache watches only the file that defines a function. A kernel also inlines functions,
intrinsics and constants from other files, and would keep running their old versions.
"""

import functools
import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache


def cache_for(function: Callable) -> Any:
    """The cache of `function`'s machine code, which keeps nothing if no folder can hold it."""
    try:
        return _SourceCache(function)
    except (RuntimeError, OSError):
        return NullCache()


class _SourceCache(FunctionCache):
    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        # The digest goes in the file names. numba writes an index before its data, so under the
        # old names a failed write would leave a new index that points at old code.
        name = f"{self._impl.filename_base}-{source_digest(function.__module__)}"
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = IndexDataCacheFile(self.cache_path, name, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # A full disk costs the next process a compilation, and must not fail this call.
        with suppress(OSError):
            super().save_overload(signature, compiled)


def source_digest(module_name: str) -> str:
    """A digest of a module's source and constants, and of those of the modules that it uses.

    A module is used if it, or a function or class from it, is among the globals. Only hamtorch and
    the module's own package are followed. Constants count by value, wherever they come from.
    """
    packages = {module_name.partition(".")[0], __name__.partition(".")[0]}
    digest = hashlib.sha256()
    # The list grows while the loop runs.
    names = [module_name]
    for name in names:
        module = sys.modules.get(name)
        path = getattr(module, "__file__", None)
        if path is None:
            continue
        digest.update(_file_digest(path))
        for key, value in list(vars(module).items()):
            if key.startswith("__"):
                continue
            if _is_constant(value):
                digest.update(f"{key}={value!r}".encode())
            elif isinstance(value, np.ndarray):
                digest.update(value.tobytes())
            else:
                origin = _defining_module(value)
                if origin.partition(".")[0] in packages and origin not in names:
                    names.append(origin)
    return digest.hexdigest()[:16]


@functools.cache
def _file_digest(path: str) -> bytes:
    # Read once, since a later edit does not change the code that this process has imported.
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(_is_constant(item) for item in value)
    return isinstance(value, int | float | complex | str | bytes | np.generic)


def _defining_module(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return getattr(value, "__module__", None) or ""
