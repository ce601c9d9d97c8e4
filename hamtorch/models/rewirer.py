"""`Rewirer`: pruning and regrowing a model's connections while it trains."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hamtorch.models.budget import Budget, shares_by_size
from hamtorch.models.gradient_scorer import GradientScorer
from hamtorch.models.names import check_names, norms_after, prunable_layers, unwrapped
from hamtorch.models.replicas import Replicas
from hamtorch.models.rounds import Extent, extent, rewired
from hamtorch.models.scorer import Scorer
from hamtorch.nn.layer import Layer
from hamtorch.nn.optimizer_state import distinct_optimizers
from hamtorch.sparse.wiring import Wiring
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.seeds import seeded

# The first rounds regrow this share of the connections, and the last none. It is RigL's.
_REGROWN_SHARE = 0.3
# The limits are reached at this share of the rewiring; the rest only swaps connections.
_PRUNING_SHARE = 0.8
# A short run has this many rounds, but new weights need some steps to grow.
_ROUNDS = 12
_MIN_STEPS_PER_ROUND = 8
_REWIRED = "a layer of ours that this optimiser trains, or a frozen one, outside `skip`"


class Rewirer:
    """Prunes and regrows a model's connections during training, under any loss and optimiser.

    Call `step` after each `optimizer.step()`. Each round drops a layer's weakest connections, and
    adds those with the largest |input × error| among random candidates, as RigL does among all
    (Evci et al., 2020). New weights start at zero, and the optimiser's state follows. A model
    that is past a limit falls to it, fast at first and slowly at the end.

    It serves every layer of ours that the optimiser trains. A frozen one is only pruned, and a
    frozen memory is left alone. DDP's processes keep one wiring.

    Args:
        model: Any module that holds such layers, or is one.
        optimizer: The optimiser that trains them, or several.
        steps: The length of training, in steps of the optimiser.
        density: The most that the layers keep together, as a share of their possible connections.
        connections: The same, as a number. By default each layer keeps as many as it has.
        fan_in: The most inputs that a neuron ends with. A mapping gives layers' names their own.
        wiring: A `Wiring` for every layer, or a mapping of layers' names to their own. Its
            `allowed` and `signs` hold after every step, and `fan_out` is reached as `fan_in` is.
            Under `signs`, a batch normalisation that follows the layer in an `nn.Sequential` is
            kept from negative gains.
        skip: The names of modules whose wiring stays as it is.
        every: The steps between two rounds; by default 200, or fewer in a short run.
        until: The share of `steps` after which the wiring is final.
        seed: Fixes the candidates. Give all processes the same.

    Raises:
        ValueError: If the optimiser trains no such layer or its state cannot follow, or if a
            wiring does not fit its layer.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> layer = ham.CompactLayer(50, 10, fan_in=20, trainable=True)
        >>> optimizer = torch.optim.Adam(layer.parameters(), 0.01)
        >>> rewirer = ham.Rewirer(layer, optimizer, steps=40, density=0.1)
        >>> for inputs in torch.randn(40, 32, 50):
        ...     optimizer.zero_grad()
        ...     (layer(inputs) - inputs[:, :10]).square().mean().backward()
        ...     optimizer.step()
        ...     rewirer.step()
        >>> layer.connections
        50
    """

    _max_steps_per_round = 200

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer],
        steps: int,
        *,
        density: float | None = None,
        connections: int | None = None,
        fan_in: int | Mapping[str, int] | None = None,
        wiring: Wiring | Mapping[str, Wiring] | None = None,
        skip: str | Iterable[str] = (),
        every: int | None = None,
        until: float = 0.75,
        seed: int = 0,
    ) -> None:
        steps = check_integer("steps", steps, 1)
        self._last_step = max(1, int(steps * check_number("until", until, 0, 1)))
        usual = min(
            self._max_steps_per_round, max(_MIN_STEPS_PER_ROUND, self._last_step // _ROUNDS)
        )
        self._every = usual if every is None else check_integer("every", every, 1)
        self._seed = check_integer("seed", seed)
        optimizers = distinct_optimizers(optimizer)
        layers = prunable_layers(unwrapped(model), optimizers, skip)
        budget = Budget(density, connections, fan_in)
        self._sizes = [layer.possible_inputs * layer.out_features for layer in layers.values()]
        self._total = budget.total(sum(self._sizes), len(layers))
        self._fan_ins = budget.fan_ins(layers, _REWIRED)
        wirings = _wirings(wiring, layers)
        self._replicas = Replicas(model)
        self._scorers = {
            name: self._scorer(layer, wirings[name], optimizers) for name, layer in layers.items()
        }
        signed = {layers[name] for name, limits in wirings.items() if limits.signs is not None}
        self._signed_norms = [norm for norm in norms_after(signed, model) if norm.affine]
        self._step = 0
        # Each layer's extent at the first step, from which its limits fall.
        self._initial: dict[str, dict[str, int]] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Count one step of the optimiser, and rewire if a round is due."""
        self._step += 1
        self._keep_signs()
        if self._is_round(self._step):
            self._rewire()
        self._prepare()

    @torch.no_grad()
    def finish(self) -> None:
        """Make the wiring final and within its limits now, for a run that ends early."""
        if self._step < self._last_step or not self._initial:
            self._step = max(self._step, self._last_step)
            self._keep_signs()
            self._rewire()
            self._prepare()

    def state_dict(self) -> dict[str, Any]:
        """Plain values with which to resume, beside the model's state and the optimiser's."""
        return {"step": self._step, "initial": dict(self._initial)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a step.

        Args:
            state_dict: That of a `Rewirer` of the same layers and arguments. Load the model's
                state first.
        """
        initial = dict(state_dict["initial"])
        if initial and initial.keys() != self._scorers.keys():
            other = min(initial.keys() ^ self._scorers.keys())
            raise ValueError(f"this state is of other layers: only one of the two has {other!r}")
        self._step, self._initial = state_dict["step"], initial
        self._replicas.follow_sizes()
        self._prepare()

    def _scorer(self, layer: Layer, wiring: Wiring, optimizers: Sequence[Any]) -> Scorer:
        return GradientScorer(layer, wiring, optimizers, self._replicas)

    def _keep_signs(self) -> None:
        for scorer in self._scorers.values():
            scorer.keep_signs()
        # A negative gain would turn round all of a neuron's weights.
        for norm in self._signed_norms:
            norm.weight.clamp_(min=0)

    def _is_round(self, step: int) -> bool:
        last = self._last_step
        return step in (1, last) or (step < last and step % self._every == 0)

    def _regrown_share(self, step: int) -> float:
        # One step says too little, so the first round only prunes.
        return _REGROWN_SHARE * max(0, 1 - step / self._last_step) if step > 1 else 0

    def _prepare(self) -> None:
        """Get the scorers ready for the next step."""
        step = self._step + 1
        if step > self._last_step:
            for scorer in self._scorers.values():
                scorer.close()
        elif self._is_round(step) and self._regrown_share(step):
            for index, (name, limits) in enumerate(self._limits(step).items()):
                generator = seeded(self._seed, "candidates", step, index)
                self._scorers[name].prepare(limits.connections, generator)

    def _rewire(self) -> None:
        share = self._regrown_share(self._step)
        if share and not any(scorer.has_gradients for scorer in self._scorers.values()):
            warnings.warn(
                "no gradient reached the layers' candidates, so nothing is regrown; call step() "
                "once after each step of the optimiser, and make the Rewirer before a compiled "
                "model first runs",
                stacklevel=4,
            )
        for name, limits in self._limits(self._step).items():
            scorer = self._scorers[name]
            generator = seeded(self._seed, "candidates", self._step)
            scorer.rewire(rewired(scorer, limits, share, generator))
        self._replicas.follow_sizes()

    def _limits(self, step: int) -> dict[str, Extent]:
        """Each layer's limits at `step`: final × (initial / final) ** (1 - progress)³."""
        if not self._initial:
            self._initial = {
                name: extent(scorer)._asdict() for name, scorer in self._scorers.items()
            }
        shares = [max(1, initial["connections"]) for initial in self._initial.values()]
        if self._total is not None:
            # Under a falling budget, no layer's share is more than it started with.
            slack = max(1, self._total / sum(shares))
            shares = shares_by_size(
                self._total, self._sizes, [math.ceil(slack * n) for n in shares]
            )
        remaining = max(0, 1 - step / self._last_step / _PRUNING_SHARE) ** 3
        limits = {}
        for (name, initial), share in zip(self._initial.items(), shares, strict=True):
            final = Extent(share, self._fan_ins.get(name), self._scorers[name].wiring.fan_out)
            values: Any = {
                limit: round(value * max(1, initial[limit] / value) ** remaining)
                for limit, value in final._asdict().items()
                if value is not None
            }
            limits[name] = Extent(**values)
        return limits


def _wirings(wiring: Any, layers: Mapping[str, Layer]) -> dict[str, Wiring]:
    """The checked wiring of each layer."""
    named = {} if wiring is None else wiring
    if not isinstance(named, Mapping):
        named = dict.fromkeys(layers, wiring)
    check_names("wiring", named, layers, _REWIRED)
    for name, limits in named.items():
        if not isinstance(limits, Wiring):
            raise ValueError(f"wiring must be a hamtorch.Wiring, got {type(limits).__name__}")
        if limits.weight_noise:
            raise ValueError("rewiring adds no weight_noise; store and RecallRule do")
        try:
            limits.check_fits(layers[name].out_features, layers[name].centre.shape[-1])
        except ValueError as error:
            is_shared = named is not wiring and len(layers) > 1
            advice = "; map the layers' names to their own wirings" if is_shared else ""
            raise ValueError(f"in the layer {name!r}, {error}{advice}") from None
    return {name: named.get(name, Wiring()) for name in layers}
