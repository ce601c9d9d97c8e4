"""`sparsify`: one call that makes a whole model sparse."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from hamtorch.models.batches import Data
from hamtorch.models.budget import Budget, Quota, shares_by_importance
from hamtorch.models.calibration import Calibration
from hamtorch.models.conversion import dense_form, obstacles, replace_modules
from hamtorch.models.fresh import FreshWiring
from hamtorch.models.method import Method, Site
from hamtorch.models.names import skipped_modules, unwrapped
from hamtorch.models.refitting import Refitting
from hamtorch.models.sensitivity import measure_sensitivities
from hamtorch.nn.module import AnyModule
from hamtorch.sparse.rounding import check_bits
from hamtorch.support.checks import check_integer
from hamtorch.support.progress import progress_bar

# Statistics of fewer rows than this choose worse than none.
_MIN_ROWS = 32


def sparsify(
    model: AnyModule,
    density: float | None = None,
    *,
    connections: int | None = None,
    fan_in: int | Mapping[str, int] | None = None,
    data: Data | None = None,
    fresh: bool = False,
    bits: int | None = None,
    skip: str | Iterable[str] = (),
    samples: int | None = 2048,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
) -> AnyModule:
    """Replace a model's `nn.Linear`, `nn.Conv2d` and Transformers' `Conv1D` with compact layers.

    Give one of `density`, `connections` and `fan_in`. A trained model is refitted, layer by layer,
    to give its old outputs on `data`; without data, it keeps its largest weights. Tied weights,
    layers that `data` never reaches and those that cannot be served stay dense, as `summary` shows.
    Make the optimiser afterwards.

    Args:
        model: It is changed in place, and only once everything has succeeded.
        density: The share of the converted layers' weights to keep, all layers together.
        connections: The number of them to keep.
        fan_in: The inputs that each neuron keeps, or all that it has if those are fewer. A mapping
            gives layers' names their own, and leaves the other layers dense.
        data: A batch of the model's input (a tensor, a tuple of arguments or a mapping of
            keywords), or a list or shuffled loader of such. Of a loader's [inputs, labels], the
            model gets as many as `forward` requires. At most 128 batches are read.
        fresh: The model is not yet trained. Its layers get new weights, and wiring from the
            Hebbian statistics of `data`, or random wiring without.
        bits: Round the weights to this many bits, from 1 to 8, in every forward pass. Gradients go
            straight through, so the model trains for the rounding. With `fresh`, a layer's
            neurons share one scale, which makes the smallest circuits.
        skip: The names of modules to leave dense, with all that they hold.
        samples: The most examples of `data` to use, counted along its first dimension. It uses
            fewer if one layer's activations would take over 512 MB. None lifts both limits.
        generator: The source of fresh wiring and weights; torch's default if None.
        progress: Whether to show a progress bar; by default, only on a terminal.

    Returns:
        The model.

    Raises:
        ValueError: If a name is wrong, no layer can be converted, or a value is not finite.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
        >>> model = ham.sparsify(model, density=0.1, data=torch.randn(256, 64))
        >>> model[0].connections + model[2].connections
        740
    """
    inner = unwrapped(model)
    if [density, connections, fan_in].count(None) != 2:
        raise ValueError("give exactly one of density, connections and fan_in")
    budget = Budget(density, connections, fan_in)
    samples = None if samples is None else check_integer("samples", samples, 1)
    method: Method = FreshWiring(generator) if fresh else Refitting()
    bits = None if bits is None else check_bits(bits)
    with torch.inference_mode(False), torch.no_grad():
        sites = [
            Site(name, inner.get_submodule(name), bits, shared_scale=fresh)
            for name in _names_to_convert(inner, skip, budget)
        ]
        if data is None:
            for site, quota in _quotas(sites, budget).items():
                site.fill(method.without_data(site, quota))
            replace_modules(inner, {site.dense: site.compact for site in sites})
            return model
        with Calibration(inner, sites) as calibration:
            sites = calibration.read(data, samples)
            if method.keeps_function:
                measure_sensitivities(inner, sites, calibration.batches, calibration.values)
            quotas = _quotas(sites, budget)
            _fill_from_examples(quotas, method, calibration, progress)
            try:
                replace_modules(inner, {site.dense: site.compact for site in sites})
                calibration.check_replaced()
            except BaseException:
                replace_modules(inner, {site.compact: site.dense for site in sites})
                raise
    return model


def _fill_from_examples(
    quotas: dict[Site, Quota], method: Method, calibration: Calibration, progress: bool | None
) -> None:
    with progress_bar(len(quotas), "sparsify", "layer", progress) as bar:
        for site, examples in calibration.examples(method.keeps_function):
            if len(examples.inputs) < _MIN_ROWS:
                site.fill(method.without_data(site, quotas[site]))
            else:
                site.fill(method.from_examples(site, quotas[site], examples))
            bar.update()


def _names_to_convert(model: nn.Module, skip: Any, budget: Budget) -> list[str]:
    if dense_form(model):
        raise ValueError(
            f"a {type(model).__name__} cannot replace itself; put it in an nn.Sequential first"
        )
    skipped = skipped_modules(model, skip)
    reasons = {
        name: "skipped" if model.get_submodule(name) in skipped else reason
        for name, reason in obstacles(model).items()
    }
    names = [name for name, reason in reasons.items() if reason is None]
    if names and budget.fan_in is not None:
        names = list(budget.fan_ins(names, "a layer that can be converted"))
    if not names:
        counts = Counter(reason or "not in fan_in" for reason in reasons.values())
        causes = ", ".join(f"{reason}: {count}" for reason, count in counts.items())
        raise ValueError(
            "this model has no nn.Linear, nn.Conv2d or Conv1D that can be converted"
            + (
                f" ({causes})"
                if causes
                else "; to prune or round layers of ours, densify the model first"
            )
        )
    return names


def _quotas(sites: list[Site], budget: Budget) -> dict[Site, Quota]:
    weights = [site.weight for site in sites]
    total = budget.total(sum(map(torch.numel, weights)), len(sites))
    if total is not None:
        shares = shares_by_importance(total, weights, [site.importance for site in sites])
        return dict(zip(sites, map(Quota, shares), strict=True))
    fan_ins = budget.fan_ins([site.name for site in sites], "a layer that the data reaches")
    quotas = {}
    for site in sites:
        neurons, size = site.weight.shape
        quotas[site] = Quota(neurons * min(size, fan_ins[site.name]), per_neuron=True)
    return quotas
