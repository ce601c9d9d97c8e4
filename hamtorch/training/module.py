"""The Lightning module."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.training import rebuilding, units
from hamtorch.training.batches import Pairs, all_gather_pairs, pairs_in, sample_of, unique_pairs
from hamtorch.training.curves import RecallCurves
from hamtorch.training.data import PatternData
from hamtorch.training.measures import recalled
from hamtorch.training.rule import Batch, Rule
from hamtorch.training.rules import DeltaRule


class MemoryModule(LightningModule):
    """Trains a layer, or an ensemble of hundreds at once, in place.

    The layer brings the start (a prior or random weights) and the data brings the noise. Each
    epoch logs the measures of `RecallCurves`. Validation logs `val/one_step`, `val/tolerance`,
    `val/settled` and `val/error`, the share of wrong positions; testing logs the same as `test/`.

    Args:
        layer: A `HebbianLayer` or `QuadraticLayer`, single or an ensemble; or any layer that
            `rule` takes.
        threshold: The neurons, which the rules leave as they are. By default they are the sign,
            or take the levels of the first data that is not ±1.
        rule: A `DeltaRule` (the default), a `MarginRule`, a `RecallRule` or any other `Rule`.

    Attributes:
        shape: The shape of one probe in the data.
        examples: During a fit, the data that callbacks measure on.
        monitored: Whether each epoch's measures reach monitors, through a `RecallCurves` that is
            added if the Trainer has none.

    Shape:
        A batch is patterns, (patterns,) or (probes, targets). Each is (count, ...), or
        (networks, count, ...) for an ensemble.
    """

    def __init__(
        self, layer: Layer, threshold: MultilevelThreshold | None = None, rule: Rule | None = None
    ) -> None:
        super().__init__()
        if not isinstance(layer, Layer):
            raise ValueError(f"layer must be one of hamtorch's layers, got {type(layer).__name__}")
        if not isinstance(threshold, MultilevelThreshold | None):
            kind = type(threshold).__name__
            raise ValueError(f"threshold must be a MultilevelThreshold, got {kind}")
        self.layer = layer
        self.threshold = threshold or MultilevelThreshold(device=layer.centre.device)
        self.rule = DeltaRule() if rule is None else rule
        self.shape: tuple[int, ...] = (layer.in_features,)
        self.examples: PatternData | None = None
        self.monitored = True
        # The rules make several updates in a step: a step costs Lightning more than an update.
        self.automatic_optimization = False
        self._awaits_levels = threshold is None
        self._serves_patterns = False

    def forward(self, probes: Tensor) -> Tensor:
        """One step of recall: (*, in) gives (*, out). A square layer keeps the shape of images."""
        size, sides = self.layer.in_features, [int(side) for side in probes.shape]
        # A pattern is the fewest last dimensions that hold its positions, or the data's shape.
        fitting = [count for count in range(1, len(sides) + 1) if math.prod(sides[-count:]) == size]
        as_data = tuple(sides[-len(self.shape) :]) == self.shape
        flat = probes.flatten(-(len(self.shape) if as_data else min(fitting, default=1)))
        field = self.layer(flat if flat.is_floating_point() else flat.to(self.layer.centre))
        output = self.threshold(field)
        return output.reshape(probes.shape) if self.layer.out_features == size else output

    def to_memory(self) -> AssociativeMemory:
        """A memory over this layer and threshold, for `recall`, `compact` and `save`."""
        return AssociativeMemory(self.layer, self.threshold, shape=self.shape)

    def configure_callbacks(self) -> Sequence[Callback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        present = any(isinstance(each, RecallCurves) for each in callbacks)
        return [RecallCurves(flips=())] if self.monitored and not present else []

    def setup(self, stage: str) -> None:
        # The rules work at the weights' own precision, so a gradient scaler has nothing to scale.
        if isinstance(plugin := self.trainer.precision_plugin, MixedPrecision):
            plugin.scaler = None
        if stage != "fit":
            return
        self.examples = None
        data = getattr(self.trainer, "datamodule", None)
        self._serves_patterns = isinstance(data, PatternData)
        if isinstance(data, PatternData):
            pairs = pairs_in((data.patterns, data.targets), self.layer)
            if len(pairs.shape) != 1:
                raise ValueError(
                    f"PatternData needs flat patterns, got {tuple(data.patterns.shape)}; flatten "
                    "them, or use a DataLoader"
                )
            self._prepare_for(pairs, data)
            return
        # The public `train_dataloader` is not there yet, and is being read once it is.
        loader: Any = self.trainer.fit_loop._data_source.dataloader()
        # A stream could not be read twice, so its first batch will have to do.
        if sized_len(loader) is not None:
            with isolate_rng():
                sample = sample_of(loader, self.layer)
            if sample is not None:
                self._prepare_for(self._of_all_processes(sample))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.rule.optimizer(self.layer, self.threshold)

    def training_step(self, batch: Any) -> dict[str, Tensor]:
        shared = self.trainer.world_size > 1
        # `PatternData` was checked whole, and gives every process the same batches.
        given = batch if self._serves_patterns else self._checked_batch(batch, shared)
        probes, targets = (rows.to(self.layer.centre) for rows in given)
        examples = Batch(probes, targets, self._input_levels.to(probes))
        optimizer: Any = self.optimizers()
        self.layer.zero_grad()
        with torch.autocast(self.device.type, enabled=False):
            losses = self.rule.learn(
                self.layer, self.threshold, examples, optimizer.optimizer, self.global_step
            )
            optimizer.step()
        if shared:
            # Rounding must not let the processes drift apart.
            for parameter in self.layer.parameters():
                torch.distributed.broadcast(parameter.detach(), 0)
        return {"losses": losses}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch[0] if isinstance(batch, tuple | list) else batch)

    def on_train_end(self) -> None:
        self.layer.zero_grad()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[rebuilding.KEY] = rebuilding.describe(self.layer, self.threshold, self.rule)
        checkpoint[rebuilding.KEY]["shape"] = self.shape

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.shape = tuple(checkpoint.get(rebuilding.KEY, {}).get("shape", self.shape))
        self._awaits_levels = False

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool = True,
        **parts: Any,
    ) -> Self:
        """The module in a checkpoint. Pass `layer`, `threshold` or `rule` if a class is yours."""
        parts = rebuilding.missing_parts(cls, checkpoint_path, weights_only, parts) | parts
        return super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, strict, weights_only, **parts
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"examples": None}

    def _checked_batch(self, batch: Any, shared: bool) -> tuple[Tensor, Tensor]:
        pairs = pairs_in(batch, self.layer)
        if self.examples is None:
            self._prepare_for(self._of_all_processes(pairs))
        pairs = all_gather_pairs(pairs) if shared else pairs
        self._check_values(pairs)
        return pairs.probes, pairs.targets

    def _of_all_processes(self, pairs: Pairs) -> Pairs:
        return unique_pairs(all_gather_pairs(pairs)) if self.trainer.world_size > 1 else pairs

    def _prepare_for(self, pairs: Pairs, data: PatternData | None = None) -> None:
        self._choose_levels(pairs)
        self._check_values(pairs)
        self.shape = pairs.shape or (1,)
        self._input_levels = units.input_levels(pairs.probes, self.threshold.stairs)
        if data is None:
            probes = pairs.probes.to(self._input_levels.values)
            levels = (
                self._input_levels.values if units.holds_only(probes, self._input_levels) else None
            )
            data = PatternData(probes, pairs.targets, levels=levels)
            data.autoassociative = pairs.autoassociative
        self.examples = data
        if self.example_input_array is None:
            self.example_input_array = pairs.probes[..., :1, :].to(self.layer.centre, copy=True)

    def _choose_levels(self, pairs: Pairs) -> None:
        awaited, self._awaits_levels = self._awaits_levels, False
        if not awaited or units.holds_only(pairs.targets, self.threshold.stairs):
            return
        fitting = self.trainer.state.fn == "fit"
        if fitting:
            units.shrink_to_hebbian_units(self.layer, pairs.probes, pairs.targets)
        stairs = units.neurons_for(self.layer, pairs.probes, pairs.targets)
        self.threshold = MultilevelThreshold.from_stairs(stairs)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if fitting and isinstance(callback, WeightAveraging):
                # Its copy of this module has the sign's two levels.
                callback.setup(self.trainer, self, "fit")

    def _check_values(self, pairs: Pairs) -> None:
        if not pairs.probes.isfinite().all():
            raise ValueError("probes must be finite, got NaN or infinity")
        self.threshold.stairs.indices(pairs.targets, "for this threshold=, targets")

    def _evaluate(self, stage: str, batch: Any) -> None:
        pairs = pairs_in(batch, self.layer)
        if self._awaits_levels:
            self._choose_levels(self._of_all_processes(pairs))
        self._check_values(pairs)
        probes, targets = pairs.probes, pairs.targets
        found = recalled(self.layer, self.threshold, probes, targets, pairs.autoassociative)
        with torch.autocast(self.device.type, enabled=False):
            output = self(probes)
        found["error"] = output != targets.to(output)
        shares = {f"{stage}/{name}": hits.float().mean() for name, hits in found.items()}
        self.log_dict(shares, batch_size=probes.shape[-2], sync_dist=True)
