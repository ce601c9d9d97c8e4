"""One regime's run: its curves, logs and checkpoint, and what an interrupt leaves of them."""

import json
import pickle
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.nn.functional import normalize
from tqdm import tqdm

from hamtorch.comparison.result import GENERALIZATION_TAGS, RECALL_TAGS, Run
from hamtorch.comparison.settings import Settings
from hamtorch.maths.fields import linear_field
from hamtorch.maths.masks import strongest
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.layer import Layer
from hamtorch.support.files import write_json
from hamtorch.support.processes import gather, is_main, process_count
from hamtorch.training import MemoryModule, MemoryPictures, PatternData, RecallCurves
from hamtorch.training.checkpoints import TimedCheckpoint
from hamtorch.training.fitting import Advance, LogSettings, fit

_RESULT_FILE, _CHECKPOINT_FILE = "run.json", "last.ckpt"


@dataclass
class Recorder:
    """Trains a module for the comparison's epochs, and keeps its result in `folder`.

    Attributes:
        folder: The run's own, which is named after its regime.
        shape: That of a pattern in pictures; None for the squarest.
        result: What `fit` measured.
    """

    folder: Path
    settings: Settings
    shape: Sequence[int] | None
    device: torch.device
    bar: tqdm
    result: Run | None = None

    def fit(
        self,
        module: MemoryModule,
        data: PatternData,
        callbacks: Sequence[Callback],
        curves: RecallCurves,
    ) -> None:
        """Train with these `callbacks`, from any checkpoint, while `curves` measures."""
        settings = self.settings
        hyperparameters = asdict(settings) | asdict(settings.regime(self.folder.name))
        hyperparameters["levels"] = len(settings.levels)
        del hyperparameters["regimes"], hyperparameters["own_regimes"]
        callbacks = [
            *callbacks,
            curves,
            MemoryPictures(settings.flips, self.shape),
            LogSettings(hyperparameters),
            Advance(self.bar),
        ]
        # Several processes could be stopped between their saves, so they resume by whole regimes.
        checkpoint = self.folder / _CHECKPOINT_FILE if process_count() == 1 else None
        if checkpoint is not None:
            callbacks.append(TimedCheckpoint(checkpoint))
        fit(
            module,
            data,
            settings.epochs,
            callbacks,
            device=self.device,
            run_folder=self.folder if is_main() else None,
            checkpoint=checkpoint,
        )
        connections = sum(gather(module.layer.connections)) / settings.networks
        self.result = Run(connections, curves.curves)
        if is_main():
            write_json(self.folder / _RESULT_FILE, self.result)
            (self.folder / _CHECKPOINT_FILE).unlink(missing_ok=True)


class BudgetCurves(RecallCurves):
    """Measures each epoch's networks as if they were pruned to the budget then and there.

    Args:
        flips: As for `RecallCurves`.
        budget: The connections that a network may have.
        equal_fan_in: Whether every neuron gets as many of them as the others.
    """

    def __init__(self, flips: Sequence[int], budget: int, equal_fan_in: bool) -> None:
        super().__init__(flips)
        self.budget, self.equal_fan_in = budget, equal_fan_in

    @property
    def state_key(self) -> str:
        # The key under which checkpoints hold the curves.
        return RecallCurves.__qualname__

    def _layer_to_measure(self, layer: Layer) -> Layer:
        assert isinstance(layer, HebbianLayer) and layer.networks and layer.bias is not None
        if layer.connections <= self.budget * layer.networks:
            return layer
        weight = layer.weight.detach()
        groups = layer.out_features if self.equal_fan_in else 1
        # The scale of a neuron's weights means nothing, so it must not decide which stay.
        strength = normalize(weight, dim=-1).view(layer.networks, groups, -1)
        kept = strongest(strength, layer.mask.view_as(strength), self.budget // groups)
        mask = kept.view_as(weight)
        # Training makes up for a cut within a few steps, which this copy does not get. So its
        # neurons keep their gain, which follows the squared weights, and their field at the centre.
        energy = weight.square()
        gain = (energy.sum(-1) / (energy * mask).sum(-1)).nan_to_num(posinf=0)
        pruned = weight * mask * gain.unsqueeze(-1)
        bias = layer.bias + linear_field(layer.centre, weight - pruned)
        return HebbianLayer.from_weight(pruned, mask=mask, bias=bias, centre=layer.centre)


def finished_result(folder: Path) -> Run | None:
    """The result in a run's `folder`; or None, with the folder made ready for training on."""
    result = _read_result(folder / _RESULT_FILE)
    if result is not None:
        return result
    # A run that starts again logs its whole history, so old events would draw it twice.
    for events in folder.glob("events.out.tfevents.*"):
        events.unlink()
    checkpoint = folder / _CHECKPOINT_FILE
    if checkpoint.exists() and not _is_intact(checkpoint):
        _warn_of_damage(checkpoint)
        checkpoint.unlink()
    return None


def _read_result(path: Path) -> Run | None:
    if not path.exists():
        return None
    try:
        connections, saved_curves = json.loads(path.read_text(encoding="utf-8"))
        curves = {
            tag: {int(step): point for step, point in curve.items()}
            for tag, curve in saved_curves.items()
        }
        if all(curves.get(tag) for tag in RECALL_TAGS + GENERALIZATION_TAGS):
            return Run(float(connections), curves)
    except (AttributeError, TypeError, ValueError):
        pass
    _warn_of_damage(path)
    return None


def _is_intact(checkpoint: Path) -> bool:
    try:
        # torch writes a checksum for each tensor, but does not check it.
        with zipfile.ZipFile(checkpoint) as archive:
            if archive.testzip() is not None:
                return False
        return "state_dict" in torch.load(checkpoint, "cpu", weights_only=True)
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
    ):
        return False


def _warn_of_damage(path: Path) -> None:
    warnings.warn(f"{path} is damaged, so that run is trained again", stacklevel=1)
