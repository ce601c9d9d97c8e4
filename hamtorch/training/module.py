"""The Lightning module."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import Precision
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

    Example:
        >>> import lightning
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, -1, -1, -1], [1, -1, 1, -1, 1, -1]]
        >>> layer = ham.HebbianLayer.from_patterns(patterns, fan_in=2)
        >>> module = ham.training.MemoryModule(layer, rule=ham.training.DeltaRule())
        >>> trainer = lightning.Trainer(max_epochs=3, barebones=True)
        >>> trainer.fit(module, ham.training.PatternData(patterns))
        >>> module.to_memory().recall(patterns).state.tolist() == patterns
        True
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
        """Take one step of recall.

        Args:
            probes: Flat states, or images of as many values.

        Returns:
            The level of each neuron.

        Shape:
            (*, in) gives (*, out). A square layer keeps the shape of images.
        """
        flat = probes.flatten(-self._pattern_dims(probes))
        field = self.layer(flat if flat.is_floating_point() else flat.to(self.layer.centre))
        output = self.threshold(field)
        is_square = self.layer.out_features == self.layer.in_features
        return output.reshape(probes.shape) if is_square else output

    def to_memory(self) -> AssociativeMemory:
        """Wrap the layer and threshold as a memory, for `recall`, `compact` and `save`.

        Returns:
            An `AssociativeMemory` that shares them with this module.
        """
        return AssociativeMemory(self.layer, self.threshold, shape=self.shape)

    def configure_callbacks(self) -> Sequence[Callback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        present = any(isinstance(callback, RecallCurves) for callback in callbacks)
        return [RecallCurves(flips=())] if self.monitored and not present else []

    def setup(self, stage: str) -> None:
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
        distributed = self.trainer.world_size > 1
        # `PatternData` was checked in `setup`, and gives every process the same batches.
        pair = batch if self._serves_patterns else self._checked_batch(batch, distributed)
        probes = pair[0].to(self.layer.centre)
        targets = pair[1].to(self.layer.centre)
        examples = Batch(probes, targets, self._input_levels.to(probes))
        optimizer: Any = self.optimizers()
        self.layer.zero_grad()
        with torch.autocast(self.device.type, enabled=False):
            losses = self.rule.learn(
                self.layer, self.threshold, examples, optimizer.optimizer, self.global_step
            )
            self._step(optimizer)
        if distributed:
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
        """Rebuild the module in a checkpoint, with its layer, threshold and rule.

        Args:
            checkpoint_path: A path, a URL or an open file.
            map_location: Where to put the tensors, as for `torch.load`.
            hparams_file: A YAML or CSV file of hyperparameters, as in Lightning.
            strict: Whether the checkpoint's keys must match the module's exactly.
            weights_only: Whether to refuse a checkpoint that needs arbitrary objects unpickled.
            **parts: Arguments for the constructor. Pass `layer`, `threshold` or `rule` if its class
                is your own.

        Returns:
            The module, with the checkpoint's weights.

        Raises:
            ValueError: If a part cannot be rebuilt and was not passed.
        """
        parts = rebuilding.missing_parts(cls, checkpoint_path, weights_only, parts) | parts
        return super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, strict, weights_only, **parts
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"examples": None}

    def _pattern_dims(self, probes: Tensor) -> int:
        """How many last dimensions make one pattern: the data's, or the fewest that hold it."""
        sides = tuple(int(side) for side in probes.shape)
        if sides[-len(self.shape) :] == self.shape:
            return len(self.shape)
        for dims in range(1, len(sides) + 1):
            if math.prod(sides[-dims:]) == self.layer.in_features:
                return dims
        return 1

    def _step(self, optimizer: Any) -> None:
        """Step Lightning's wrapper of the optimiser, past any gradient scaler."""
        if getattr(self.trainer.precision_plugin, "scaler", None) is None:
            optimizer.step()
            return
        # The rules work at the weights' precision, and may leave no gradients at all, so the
        # scaler's step would raise. This is the wrapper's own `step`, at full precision.
        optimizer._on_before_step()
        Precision().optimizer_step(optimizer.optimizer, self, lambda: None)
        optimizer._on_after_step()

    def _checked_batch(self, batch: Any, distributed: bool) -> tuple[Tensor, Tensor]:
        pairs = pairs_in(batch, self.layer)
        if self.examples is None:
            self._prepare_for(self._of_all_processes(pairs))
        pairs = all_gather_pairs(pairs) if distributed else pairs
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
            is_discrete = units.holds_only(probes, self._input_levels)
            levels = self._input_levels.values if is_discrete else None
            data = PatternData(probes, pairs.targets, levels=levels)
            data.autoassociative = pairs.autoassociative
        self.examples = data
        if self.example_input_array is None:
            self.example_input_array = pairs.probes[..., :1, :].to(self.layer.centre, copy=True)

    def _choose_levels(self, pairs: Pairs) -> None:
        """Give a default threshold the levels of the first data, unless that is ±1."""
        if not self._awaits_levels:
            return
        self._awaits_levels = False
        if units.holds_only(pairs.targets, self.threshold.stairs):
            return
        fitting = self.trainer.state.fn == "fit"
        if fitting:
            units.shrink_to_hebbian_units(self.layer, pairs.probes, pairs.targets)
        levels = units.neurons_for(self.layer, pairs.probes, pairs.targets)
        self.threshold = MultilevelThreshold.from_stairs(levels)
        if not fitting:
            return
        # Weight averaging copies the module before any hook of ours can see the data, so its copy
        # has the sign's two levels. Its public `setup` is the only way to have it copy again.
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):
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
        measures = recalled(self.layer, self.threshold, probes, targets, pairs.autoassociative)
        with torch.autocast(self.device.type, enabled=False):
            output = self(probes)
        measures["error"] = output != targets.to(output)
        shares = {f"{stage}/{name}": hits.float().mean() for name, hits in measures.items()}
        self.log_dict(shares, batch_size=probes.shape[-2], sync_dist=True)
