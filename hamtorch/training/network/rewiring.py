"""The callback that runs a `Rewirer`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from hamtorch.models.budget import Budget
from hamtorch.models.names import named_layers
from hamtorch.models.rewirer import Rewirer
from hamtorch.models.scorer import Scorer
from hamtorch.nn.layer import Layer
from hamtorch.patterns.coercion import Values
from hamtorch.sparse.wiring import Wiring
from hamtorch.support.checks import check_integer
from hamtorch.training.module import MemoryModule
from hamtorch.training.network.optimizer import ConnectionAdam
from hamtorch.training.network.scorer import RecallScorer
from hamtorch.training.pruning import averages_weights


class Rewiring(Callback):
    """Prunes a module's layers as they train, and moves connections to where they are needed.

    It runs a `Rewirer` on any `LightningModule`, and keeps its state in checkpoints. A run that
    stops early still ends within its limits. A `MemoryModule` needs `RecallRule`.

    Args:
        connections: The most that the layers keep together; by default, what each starts with.
        density: The same, as a share of their possible connections.
        fan_in: The most inputs that a neuron ends with. A mapping gives layers' names their own.
        wiring: A `Wiring` for every layer, or a mapping of layers' names to their own.
        fan_out: Short for `wiring=Wiring(fan_out=)`.
        allowed: Short for `wiring=Wiring(allowed=)`.
        skip: The names of modules whose wiring stays as it is.
        steps: The training step at which the wiring is final; by default 75% of the run's, or of
            a memory's rule's.
        every: The steps between two rounds; by default 200, or 25 for a memory, and fewer in a
            short run.

    Example:
        >>> import lightning
        >>> import torch
        >>> import hamtorch as ham
        >>> from hamtorch import training
        >>> patterns = ham.random_patterns(2, 16, generator=torch.Generator().manual_seed(0))
        >>> layer = ham.HebbianLayer.from_patterns(patterns, bias=True)
        >>> module = training.MemoryModule(layer, rule=training.RecallRule(steps=8))
        >>> callbacks = [training.Rewiring(64)]
        >>> trainer = lightning.Trainer(max_epochs=1, callbacks=callbacks, barebones=True)
        >>> trainer.fit(module, training.PatternData(patterns, batches=8))
        >>> layer.connections
        64
    """

    # An instance that format 2 pickled has none of these.
    skip: str | Sequence[str] = ()
    wiring: Wiring | Mapping[str, Wiring] | None = None
    _rewirer: Rewirer | None = None

    def __init__(
        self,
        connections: int | None = None,
        *,
        density: float | None = None,
        fan_in: int | Mapping[str, int] | None = None,
        wiring: Wiring | Mapping[str, Wiring] | None = None,
        fan_out: int | None = None,
        allowed: Values | None = None,
        skip: str | Sequence[str] = (),
        steps: int | None = None,
        every: int | None = None,
    ) -> None:
        budget = Budget(density, connections, fan_in)
        fan_out = None if fan_out is None else check_integer("fan_out", fan_out, 1)
        self.limits: dict[str, Any] = vars(budget) | {"fan_out": fan_out}
        if wiring is not None and not (fan_out is None and allowed is None):
            raise ValueError("with wiring=, give fan_out and allowed in the Wiring")
        self.wiring = wiring
        self.allowed = allowed
        self.skip = skip
        self.steps = None if steps is None else check_integer("steps", steps, 1)
        self.every = None if every is None else check_integer("every", every, 1)
        # The state while there is no rewirer. Pickles hold it under this name.
        self._first: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._first if self._rewirer is None else self._rewirer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if averages_weights(trainer):
            raise ValueError(
                "Rewiring cannot run beside weight averaging, whose copy would keep connections "
                "that have since moved; average in a second fit, without Rewiring"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        options: dict[str, Any] = self.limits | {"skip": self.skip, "every": self.every}
        in_short = Wiring(options.pop("fan_out", None), allowed=self.allowed)
        options["wiring"] = self.wiring or in_short
        rewirer_class, steps = Rewirer, trainer.estimated_stepping_batches
        if trainer.max_steps > 0:
            # That counts a step of each optimiser.
            steps = min(steps, trainer.max_steps / len(trainer.optimizers))
        if isinstance(pl_module, MemoryModule):
            if not isinstance(trainer.optimizers[0], ConnectionAdam):
                raise ValueError("Rewiring needs MemoryModule(..., rule=RecallRule(...))")
            rule: Any = pl_module.rule
            rewirer_class, steps, options["seed"] = _RecallRewirer, rule.steps, rule.seed
        if self.steps is not None:
            steps, options["until"] = self.steps, 1
        elif not 0 < steps < float("inf"):
            raise ValueError("the length of this run is not known, so give Rewiring(steps=)")
        self._rewirer = rewirer_class(pl_module, trainer.optimizers, int(steps), **options)
        self._global_step = trainer.global_step
        if trainer.global_step:
            self._rewirer.load_state_dict(self._resumed_state(trainer.global_step))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # A batch whose gradients are only accumulated is no step.
        if self._rewirer is not None and trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._rewirer.step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._rewirer is not None and trainer.global_step:
            layers = named_layers(pl_module).values()
            before = sum(layer.connections for layer in layers)
            self._rewirer.finish()
            dropped = before - sum(layer.connections for layer in layers)
            if dropped and not isinstance(pl_module, MemoryModule):
                warnings.warn(
                    f"training stopped before the budget was reached, so {dropped:,} connections "
                    "were pruned at once, and checkpoints still have them; give Rewiring(steps=) "
                    "and Trainer(min_steps=) the same number",
                    stacklevel=2,
                )
        self._release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        self._release()

    def _release(self) -> None:
        self._first, self._rewirer = self.state_dict(), None

    def _resumed_state(self, step: int) -> dict[str, Any]:
        if "step" in self._first:
            return self._first
        # Format 2 kept only the extent of a memory's layer.
        return {"step": step, "initial": {"layer": self._first} if self._first else {}}


class _RecallRewirer(Rewirer):
    # The rule's rate is high and its runs are short, so new weights grow sooner.
    _max_steps_per_round = 25

    def _scorer(self, layer: Layer, wiring: Wiring, optimizers: Sequence[Any]) -> Scorer:
        return RecallScorer(optimizers[0], wiring)
