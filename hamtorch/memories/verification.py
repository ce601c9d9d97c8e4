"""Keeps the promises of `store` for a kind of memory that does not check them itself."""

from collections.abc import Callable

from hamtorch.nn.base import Memory
from hamtorch.sparse.wiring import Wiring
from hamtorch.storing.request import StoreRequest
from hamtorch.support.errors import StorageError
from hamtorch.support.tables import describe


def store_and_verify(build: Callable[[StoreRequest], Memory], request: StoreRequest) -> Memory:
    """The memory that `build` makes, if it keeps to the limits and recalls the patterns."""
    # The interface of `Memory` cannot show whether these were honoured.
    if request.options.wiring != Wiring() or request.stages is not None:
        argument = "wiring" if request.stages is None else "stages"
        raise ValueError(f"this kind takes no {argument}=, unless it is registered with verifies=")
    memory = build(request)
    if not isinstance(memory, Memory):
        raise ValueError(f"a kind's store= must return a memory, got {type(memory).__name__}")
    if request.targets is not None and memory.targets is None:
        raise ValueError(f"a {type(memory).__name__} takes no targets=, as it kept none")
    _check_limits(memory, request)
    if not request.best_effort:
        _check_recall(memory, request)
    return memory


def _check_limits(memory: Memory, request: StoreRequest) -> None:
    sizes = memory.facts() | {"connections": memory.connections}
    for name in ("fan_in", "connections", "bits"):
        limit, size = getattr(request.options, name), sizes[name]
        if limit is not None and (size is None or size > limit):
            actual = "floating-point weights" if size is None else f"{size:,}"
            raise StorageError(
                f"this kind did not keep to {name}={limit}, as its memory has {actual}"
            )


def _check_recall(memory: Memory, request: StoreRequest) -> None:
    count = len(request.patterns)
    expected = request.patterns if request.targets is None else request.targets
    states = memory.recall(request.patterns).state
    lost = (states.reshape(count, -1) != expected.reshape(count, -1)).any(1).nonzero()[:, 0]
    if len(lost):
        raise StorageError(
            f"{len(lost)} of {count} patterns are not recalled ({describe(lost)}): drop them, or "
            "ask for best effort",
            lost.tolist(),
        )
