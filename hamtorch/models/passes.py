"""Forward passes that pause inside a model, so that many can be under way at once."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any

import torch
from torch import nn
from torch.backends import cuda, mha
from torch.jit import ScriptModule
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.checkpoint import get_device_states, set_device_states

from hamtorch.models.batches import Batch
from hamtorch.nn.module import shallow_copy

# What a model may set for part of its `forward`, with the call that reads each and that sets it.
_SETTINGS: tuple[tuple[Callable, Callable], ...] = (
    (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
)


_ABANDON = object()


class Pass(Thread):
    """One call of `model`, without gradients, which runs until a hook calls `pause`.

    It is a coroutine: its thread runs only while the caller waits. Passes do not disturb one
    another. Each has its own copy of the modules' attributes, and its own random state, which
    starts from the present one, so two passes on one batch draw the same noise.

    Attributes:
        message: What `pause` was given, or None once the pass has ended.
    """

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(daemon=True)
        self.batch = batch
        self.message: Any = None
        self._model = with_own_attributes(model)
        self._random_state = self._present_random_state()
        # These belong to a thread, and include that of `torch.set_default_device`.
        self._modes = _get_current_function_mode_stack()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._messages: SimpleQueue[Any] = SimpleQueue()
        self.start()

    def resume(self, reply: Any = None) -> None:
        """Run to the first pause, or to the next. The one at which it waits returns `reply`."""
        outer_state = self._present_random_state()
        _set_random_state(*self._random_state)
        self._replies.put(reply)
        message = self._messages.get()
        self._random_state = self._present_random_state()
        _set_random_state(*outer_state)
        if isinstance(message, BaseException):
            raise message
        self.message = message

    def close(self) -> None:
        """Abandon the pass, and wait until it has left any context that it had entered."""
        self._replies.put(_ABANDON)
        self.join()

    def run(self) -> None:
        try:
            self._await_reply()
            with torch.no_grad(), ExitStack() as stack:
                for mode in self._modes:
                    _push_mode(mode)
                    stack.callback(_pop_mode)
                self.batch.output_of(self._model)
            self._messages.put(None)
        except GeneratorExit:
            pass
        except BaseException as error:
            self._messages.put(error)

    def _await_reply(self) -> Any:
        reply = self._replies.get()
        if reply is _ABANDON:
            raise GeneratorExit
        return reply

    def _present_random_state(self) -> tuple:
        tensors = self.batch.tensors() if torch.accelerator.is_available() else []
        return torch.get_rng_state(), *get_device_states(*tensors)


def pause(message: Any) -> Any:
    """Inside a `Pass`, wait with `message` and return its reply. Elsewhere, return None."""
    thread = current_thread()
    if not isinstance(thread, Pass):
        return None
    thread._messages.put(message)
    return thread._await_reply()


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation mode. Passes end their contexts out of turn, so torch's settings are put back."""
    with ExitStack() as stack, torch.autocast(device.type, enabled=False):
        for read, write in _SETTINGS:
            stack.callback(write, read())
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        # That path would hand the layers nested tensors.
        mha.set_fastpath_enabled(False)
        yield


def _set_random_state(cpu_state: torch.Tensor, devices: list[int], states: list) -> None:
    torch.set_rng_state(cpu_state)
    if devices:
        set_device_states(devices, states)


def with_own_attributes(module: nn.Module) -> nn.Module:
    """A copy that shares the tensors and hooks of `module`, but not what `forward` keeps on it."""
    twins = {
        part: shallow_copy(part) for part in module.modules() if not isinstance(part, ScriptModule)
    }
    for part, twin in twins.items():
        for name, value in vars(part).items():
            if type(value) in (list, dict, OrderedDict):
                vars(twin)[name] = copy.copy(value)
        for name, child in part._modules.items():
            twin._modules[name] = None if child is None else twins.get(child, child)
    return twins.get(module, module)
