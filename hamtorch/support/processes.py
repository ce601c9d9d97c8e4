"""Sharing independent work (networks, trials or neurons) among processes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

# One process may train for hours while the others wait, so torch's 30 minutes will not do. A
# process that dies closes its connections, which ends the wait at once. 24 days is the most whose
# milliseconds fit the 32 bits of a socket's timeout.
_TIMEOUT = timedelta(days=24)


class _World(NamedTuple):
    """This process's rank among the `size` that share work, and their process group."""

    rank: int = 0
    size: int = 1
    group: Any = None


_ALONE = _World()
# Sharing is opt-in: inside a user's own distributed job, one rank may call hamtorch alone.
_world: ContextVar[_World] = ContextVar("world", default=_ALONE)
_block_numbers = itertools.count()


class OtherProcessError(OSError):
    """Another of the processes that share the work has failed."""


@contextmanager
def distributed() -> Iterator[None]:
    """Spread `compare`, `simulate` and `store` over the processes that `torchrun` started.

    Every process makes the same calls inside the block and gets the full result. One that finishes
    its share early waits for the others. Without `torchrun`, the block runs as usual.

    Returns:
        A context manager, which yields nothing.

    Raises:
        OSError: If another process fails or dies. The message gives its error where that is known.

    Example:
        >>> import hamtorch as ham
        >>> with ham.distributed():
        ...     result = ham.simulate(size=60, count=3, trials=20)
        >>> result.trials
        20
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    import torch.distributed as dist

    with _extra_group() if dist.is_initialized() else _default_group():
        yield


@contextmanager
def _default_group() -> Iterator[None]:
    """Share work through torch's default process group, which lasts for this block."""
    import torch.distributed as dist

    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives both a block and a restart of the processes.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"hamtorch/{attempt}/{next(_block_numbers)}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    try:
        with _sharing_failures(store, rank), _in_world(_World(rank, size)):
            yield
            gather(None)
    finally:
        dist.destroy_process_group()


@contextmanager
def _extra_group() -> Iterator[None]:
    """Share work through a group beside the user's, whose timeout suits their own steps."""
    import torch.distributed as dist

    group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    try:
        with _in_world(_World(dist.get_rank(), dist.get_world_size(), group)):
            yield
    finally:
        dist.destroy_process_group(group)


@contextmanager
def _sharing_failures(store: Any, rank: int) -> Iterator[None]:
    """Leave an error in `store`, for the others to give as the cause of their own end.

    They learn of it by a broken connection or by their launcher's signal, and neither says why.
    """
    try:
        yield
    except BaseException as error:
        cause = None
        # The store may have ended with the main process, which reports its own error.
        with suppress(RuntimeError):
            if isinstance(error, Exception) and not isinstance(error, OtherProcessError):
                report = f"process {rank} failed with {type(error).__name__}: {error}"
                store.compare_set("failure", "", report.encode(errors="replace"))
            elif store.check(["failure"]):
                cause = store.get("failure").decode()
        if cause is None:
            raise
        raise OtherProcessError("; ".join([cause, *getattr(error, "__notes__", [])])) from None


def alone() -> AbstractContextManager[None]:
    """A block in which this process works by itself, whatever the others do."""
    return _in_world(_ALONE)


@contextmanager
def _in_world(world: _World) -> Iterator[None]:
    token = _world.set(world)
    try:
        yield
    finally:
        _world.reset(token)


def process_count() -> int:
    """How many processes share the work."""
    return _world.get().size


def is_main() -> bool:
    """Whether this is the one process that prints and writes files."""
    return _world.get().rank == 0


def shard(total: int) -> range:
    """This process's run of `total` items. It is empty when processes outnumber the items."""
    rank, size, _ = _world.get()
    return range(total * rank // size, total * (rank + 1) // size)


def gather(value: T) -> list[T]:
    """Every process's `value`, in rank order. Move tensors to the CPU first."""
    if process_count() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * process_count()
    try:
        dist.all_gather_object(values, value, group=_world.get().group)
    except RuntimeError as error:
        raise OtherProcessError("another process stopped before the work was done") from error
    return values


def on_main(action: Callable[..., T], *args: Any) -> T:
    """Call `action(*args)` in the main process alone. Every process gets its result or error."""
    outcome: Any = None
    if is_main():
        try:
            outcome = action(*args)
        except (OSError, ValueError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def local_device(device: str | torch.device) -> torch.device:
    """Check that `device` works here. Processes that share work each get their own GPU."""
    import torch

    try:
        chosen = torch.device(device)
        if chosen.type == "cuda" and chosen.index is None and process_count() > 1:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device {str(device)!r} is not available: {reason}") from None
    return chosen
