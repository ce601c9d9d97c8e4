"""Running a model on the user's data, with a pause at each layer that is to be converted.

A layer is fitted to what the layers before it give once they are sparse. Running the model afresh
for each layer would take time quadratic in its depth. So each batch runs once, as a coroutine, and
all of them wait at a layer until it is ready.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from hamtorch.models.batches import Batch, Data, batches_of
from hamtorch.models.method import Examples, Site
from hamtorch.nn.module import input_of
from hamtorch.support.seeds import seeded

# All batches are in flight together, so a loader is read only until their largest activations add
# up to this many values: 512 MB in float32.
_MAX_LIVE_VALUES = 2**27
# A layer is fitted to at most this many rows, or windows of a convolution; more barely help.
_MAX_ROWS = 2**14
# A convolution's windows are cut out this many values at a time: 64 MB.
_BLOCK_VALUES = 2**24


class _Call(NamedTuple):
    """What a dense layer was given, and what it gave."""

    site: Site
    input: Tensor
    output: Tensor

    @property
    def rows(self) -> int:
        return self.output.numel() // len(self.site.weight)


class _Coroutine(greenlet):
    """Tells a run from a plain call of the model, which does not pause."""


class _Run:
    """One forward pass, which waits at its `call` until it is resumed. That is None at its end."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.examples = batch.examples
        self._coroutine = _Coroutine(batch.output_of)
        self._wait(self._coroutine.switch(model))

    def call_at(self, site: Site) -> _Call | None:
        """The call at which it waits, if that is one of `site`."""
        return self.call if self.call is not None and self.call.site is site else None

    def resume(self, output: Tensor | None = None) -> None:
        """Go on to the next call, with `output` in place of the layer's own if it is given."""
        self._wait(self._coroutine.switch(output))

    def close(self) -> None:
        """Abandon the pass, and leave any context that it has entered."""
        if self._coroutine:
            self._coroutine.throw()

    def _wait(self, result: Any) -> None:
        self.call: _Call | None = result if self._coroutine else None


class Calibration:
    """A context in which `model` runs in evaluation mode, and pauses at `sites`.

    Call `read`, and then `examples`. The model is as it was once the context ends.

    Attributes:
        batches: Those that were read.
        values: The size of all the sites' inputs and outputs, for all of them.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self._model = model
        self._sites = {site.dense: site for site in sites}
        self._device = sites[0].weight.device
        self._generator = seeded(0, "rows")
        self._stack = ExitStack()
        self.batches: list[Batch] = []
        self.values = 0
        # The rows that each site is given, in the order of their first calls.
        self._rows: Counter[Site] = Counter()
        # Those that a pass calls more than once, such as a recurrent cell.
        self._repeated: set[Site] = set()

    def __enter__(self) -> Self:
        self._stack.enter_context(_evaluating(self._model, self._device))
        for dense in self._sites:
            self._stack.enter_context(dense.register_forward_hook(self._pause, with_kwargs=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, data: Data, samples: int | None) -> list[Site]:
        """Run the dense model on `data`, and give the sites that it reaches."""
        live_values = 0
        for batch in batches_of(self._model, data, samples):
            self.batches.append(batch.map(lambda tensor: tensor.to(self._device)))
            sizes: dict[Site, int] = {}
            for call in self._dense_calls(self.batches[-1]):
                if call.site in sizes:
                    self._repeated.add(call.site)
                sizes[call.site] = call.input.numel() + call.output.numel()
                self._rows[call.site] += call.rows
                self.values += sizes[call.site]
            live_values += max(sizes.values(), default=0)
            if live_values >= _MAX_LIVE_VALUES:
                break
        if not self._rows:
            raise ValueError("data has no examples, or reaches no layer that can be converted")
        return [site for site in self._sites.values() if site in self._rows]

    def examples(self, keeps_function: bool) -> Iterator[tuple[Site, Examples]]:
        """Each site that was reached, with examples. Fill it before asking for the next.

        The inputs are those that the filled sites before it give. With `keeps_function`, the
        targets are its outputs in the dense model, so it can make up for the others' errors.
        """
        for site in self._rows:
            if site in self._repeated:
                yield site, self._dense_examples(site)
        runs = [self._start(batch) for batch in self.batches]
        references = [self._start(batch) for batch in self.batches if keeps_function]
        while any(run.call for run in runs + references):
            site = self._earliest(runs + references)
            if site in self._rows and not site.is_filled:
                calls = _paired_calls(site, runs, references or runs)
                yield site, self._sampled(calls, _MAX_ROWS / self._rows[site])
            for run in references:
                if run.call_at(site):
                    run.resume()
            for run in runs:
                if call := run.call_at(site):
                    run.resume(site.compact(call.input).to(call.output) if site.is_filled else None)
        # Only a model that draws random numbers can have missed a site.
        for site in self._rows:
            if not site.is_filled:
                raise ValueError(f"the same data reaches {site.name} only at times; skip it")

    def _pause(self, dense: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor | None:
        coroutine = getcurrent()
        if not isinstance(coroutine, _Coroutine) or output.numel() == 0:
            return None
        caller: Any = coroutine.parent
        return caller.switch(_Call(self._sites[dense], input_of(args, kwargs), output))

    def _start(self, batch: Batch) -> _Run:
        run = _Run(self._model, batch)
        self._stack.callback(run.close)
        return run

    def _dense_calls(self, batch: Batch) -> Iterator[_Call]:
        run = self._start(batch)
        while run.call is not None:
            yield run.call
            run.resume()

    def _dense_examples(self, site: Site) -> Examples:
        """Examples from all of a site's calls, whose later inputs depend on the site itself."""
        calls = (call for batch in self.batches for call in self._dense_calls(batch))
        own_calls = (call for call in calls if call.site is site)
        return self._sampled(own_calls, _MAX_ROWS / self._rows[site])

    def _earliest(self, runs: list[_Run]) -> Site:
        waited_for = [run.call.site for run in runs if run.call is not None]
        in_order = (site for site in self._rows if site in waited_for)
        return next(in_order, waited_for[0])

    def _sampled(self, calls: Iterable[_Call], share: float) -> Examples:
        """That share of the rows of one site's `calls`."""
        inputs, targets = [], []
        for site, input, output in calls:
            layer, (neurons, size) = site.compact, site.weight.shape
            # Windows overlap, so those of a batch of images take many times its room.
            pieces = 1 + output.numel() // neurons * size // _BLOCK_VALUES if input.ndim > 3 else 1
            for piece, outputs in zip(input.chunk(pieces), output.chunk(pieces), strict=True):
                features = torch.atleast_2d(layer._to_features(piece))
                count = features.shape[:-1].numel()
                order = torch.randperm(count, generator=self._generator, device="cpu")
                rows = torch.unravel_index(order[: math.ceil(share * count)], features.shape[:-1])
                inputs.append(features[rows].to(site.dtype))
                targets.append(torch.atleast_2d(layer._to_neurons(outputs))[rows].to(site.dtype))
        examples = Examples(torch.cat(inputs), torch.cat(targets))
        if not examples.targets.isfinite().all():
            raise ValueError(f"data gives {site.name} values that are NaN or infinite")
        return examples


def _paired_calls(site: Site, runs: list[_Run], references: list[_Run]) -> list[_Call]:
    """The inputs that `site` gets in `runs`, with its outputs in the runs of the dense model."""
    calls = []
    for run, reference in zip(runs, references, strict=True):
        call, wanted = run.call_at(site), reference.call_at(site)
        # A router sends other rows here in the two models, and then one call stands alone.
        if call and wanted and call.rows == wanted.rows and call.rows % run.examples == 0:
            calls.append(call._replace(output=wanted.output))
        elif alone := call or wanted:
            calls.append(alone)
    return calls


@contextmanager
def _evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        # That path would hand the layers nested tensors.
        torch.backends.mha.set_fastpath_enabled(False)
        # These also undo any mode that runs leave behind, by ending their contexts out of turn.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        for module, mode in modes.items():
            module.training = mode
