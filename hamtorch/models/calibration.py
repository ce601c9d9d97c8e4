"""Running a model on the user's data, with a pause at each layer that is to be converted.

A layer is fitted to what the layers before it give once they are sparse. Running the model afresh
for each layer would take time quadratic in its depth. So each batch runs once, as a coroutine, and
all of them wait at a layer until it is ready.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from hamtorch.models.batches import Batch, Data, batches_of
from hamtorch.models.method import Examples, Site
from hamtorch.models.passes import Pass, evaluating, pause
from hamtorch.nn.module import input_of
from hamtorch.support.seeds import seeded

# All examples are in flight together, so it takes no more than give one layer this many inputs and
# outputs: 512 MB in float32.
_MAX_LIVE_VALUES = 2**27
# Each waits in two threads, and each of those has an OpenMP team of its own.
_MAX_BATCHES = 128
# A few examples show how large the activations are, before a large batch can exhaust the memory.
_TRIAL_EXAMPLES = 4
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

    @property
    def values(self) -> int:
        return self.input.numel() + self.output.numel()


class Calibration:
    """A context in which `model` runs in evaluation mode, and pauses at `sites`.

    Call `read`, and then `examples`. The model is as it was once the context ends.

    Attributes:
        batches: Those that were read.
        values: The size of all the sites' inputs and outputs, for all of them.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self._model = model
        self._sites = sites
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
        self._stack.enter_context(evaluating(self._model, self._device))
        for site in self._sites:
            hook = site.dense.register_forward_hook(partial(_pause_at, site), with_kwargs=True)
            self._stack.enter_context(hook)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, data: Data, samples: int | None) -> list[Site]:
        """Run the dense model on up to `samples` of `data`, and give the sites that it reaches."""
        examples = live_values = 0
        for batch in islice(batches_of(self._model, data, self._device), _MAX_BATCHES):
            if samples is not None and batch.examples > _TRIAL_EXAMPLES:
                batch = self._thinned(batch, samples - examples, _MAX_LIVE_VALUES - live_values)
            self.batches.append(batch)
            sizes: dict[Site, int] = {}
            for call in self._dense_calls(batch):
                if call.site in sizes:
                    self._repeated.add(call.site)
                sizes[call.site] = call.values
                self._rows[call.site] += call.rows
                self.values += call.values
            examples += batch.examples
            live_values += max(sizes.values(), default=0)
            if samples is not None and (examples >= samples or live_values >= _MAX_LIVE_VALUES):
                break
        if not self._rows:
            raise ValueError("data has no examples, or reaches no layer that can be converted")
        return [site for site in self._sites if site in self._rows]

    def examples(self, keeps_function: bool) -> Iterator[tuple[Site, Examples]]:
        """Each site that was reached, with examples. Fill it before asking for the next.

        The inputs are those that the filled sites before it give. With `keeps_function`, the
        targets are its outputs in the dense model, so it can make up for the others' errors.
        """
        yield from self._examples_of_repeated_sites()
        passes = [self._start(batch) for batch in self.batches]
        references = [self._start(batch) for batch in self.batches if keeps_function]
        while waiting := [run.message.site for run in passes + references if run.message]:
            site = next((site for site in self._rows if site in waiting), waiting[0])
            if site in self._rows and not site.is_filled:
                calls = _paired_calls(site, passes, references or passes)
                yield site, _joined(site, [self._sampled(call) for call in calls])
            for run in references:
                if _call_at(site, run):
                    run.resume()
            for run in passes:
                if call := _call_at(site, run):
                    run.resume(site.compact(call.input).to(call.output) if site.is_filled else None)
        for site in self._rows:
            if not site.is_filled:
                raise ValueError(f"the same data reaches {site.name!r} only at times; skip it")

    def check_replaced(self) -> None:
        """Once the layers are swapped, raise unless the model runs without the dense ones."""
        for call in self._dense_calls(self.batches[0].thinned(_TRIAL_EXAMPLES)):
            if call.site.is_filled:
                raise ValueError(
                    f"the model also holds {call.site.name!r} outside its modules, as in a plain "
                    "list, where it cannot be replaced; use an nn.ModuleList, or skip it"
                )

    def _start(self, batch: Batch) -> Pass:
        run = Pass(self._model, batch)
        self._stack.callback(run.close)
        run.resume()
        return run

    def _dense_calls(self, batch: Batch) -> Iterator[_Call]:
        try:
            run = self._start(batch)
            while run.message is not None:
                yield run.message
                run.resume()
        except Exception as error:
            error.add_note(f"sparsify had called the model on its data as {batch}.")
            raise

    def _thinned(self, batch: Batch, examples: int, values: int) -> Batch:
        """At most so many `examples` of `batch`, which give no layer over so many `values`."""
        try:
            calls = self._dense_calls(batch.thinned(_TRIAL_EXAMPLES))
            largest = max((call.values for call in calls), default=1)
        except Exception:
            # Its rows belong together, as a graph's do. Any other error returns in the next pass.
            return batch._replace(is_divisible=False)
        return batch.thinned(min(examples, math.ceil(values * _TRIAL_EXAMPLES / largest)))

    def _examples_of_repeated_sites(self) -> Iterator[tuple[Site, Examples]]:
        """From all their calls in the dense model, as later inputs depend on the site itself."""
        # One pass serves as many of them as there is room for.
        groups: dict[int, list[Site]] = defaultdict(list)
        values = 0
        for site, rows in self._rows.items():
            if site in self._repeated:
                values += min(rows, _MAX_ROWS) * sum(site.weight.shape)
                groups[values // _MAX_LIVE_VALUES].append(site)
        for group in groups.values():
            parts: dict[Site, list[Examples]] = {site: [] for site in group}
            for batch in self.batches:
                for call in self._dense_calls(batch):
                    if call.site in parts:
                        parts[call.site].append(self._sampled(call))
            yield from ((site, _joined(site, parts.pop(site))) for site in group)

    def _sampled(self, call: _Call) -> Examples:
        """This call's share of the rows to which its site is fitted."""
        site, input, output = call
        layer, share = site.compact, _MAX_ROWS / self._rows[site]
        # Windows overlap, so those of a batch of images take many times its room.
        pieces = 1 + call.rows * layer.in_features // _BLOCK_VALUES if input.ndim > 3 else 1
        inputs, targets = [], []
        for piece, outputs in zip(input.chunk(pieces), output.chunk(pieces), strict=True):
            features = torch.atleast_2d(layer._to_features(piece))
            count = features.shape[:-1].numel()
            order = torch.randperm(count, generator=self._generator, device="cpu")
            rows = torch.unravel_index(order[: math.ceil(share * count)], features.shape[:-1])
            inputs.append(features[rows])
            targets.append(torch.atleast_2d(layer._to_neurons(outputs))[rows])
        return Examples(torch.cat(inputs), torch.cat(targets))


def _pause_at(site: Site, dense: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Any:
    return pause(_Call(site, input_of(args, kwargs), output)) if output.numel() else None


def _call_at(site: Site, run: Pass) -> _Call | None:
    return run.message if run.message is not None and run.message.site is site else None


def _paired_calls(site: Site, passes: list[Pass], references: list[Pass]) -> list[_Call]:
    """The inputs that `site` gets in `passes`, with its outputs in those of the dense model."""
    calls = []
    for run, reference in zip(passes, references, strict=True):
        call, wanted = _call_at(site, run), _call_at(site, reference)
        # A router sends other rows here in the two models, and then one call stands alone.
        if call and wanted and call.rows == wanted.rows and call.rows % run.batch.examples == 0:
            calls.append(call._replace(output=wanted.output))
        elif alone := call or wanted:
            calls.append(alone)
    return calls


def _joined(site: Site, parts: list[Examples]) -> Examples:
    examples = Examples(*(torch.cat(rows).to(site.dtype) for rows in zip(*parts, strict=True)))
    if not examples.targets.isfinite().all():
        raise ValueError(f"data gives the layer {site.name!r} values that are NaN or infinite")
    return examples
