"""Trains each neuron for its margin against noise, while pruning it."""

import copy
from dataclasses import dataclass

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from hamtorch.storing.job import Job
from hamtorch.storing.blocks import Block, Rows
from hamtorch.training import GradualPruning, MarginRule, MemoryModule, MemoryPictures, RecallCurves
from hamtorch.training.fitting import LogSettings, fit

STEPS_AN_EPOCH = 10


@dataclass(frozen=True)
class MarginTraining:
    """`steps` of `MarginRule`, over the first two thirds of which the inputs fall to `fan_in`."""

    fan_in: int
    steps: int = MarginRule.steps

    def method(self, noise: float, inputs_each: int) -> tuple[MarginRule, list[Callback]]:
        """The rule and callbacks, for neurons that start with `inputs_each`."""
        pruning: list[Callback] = [GradualPruning(self.fan_in, self.steps * 2 // 3)]
        return MarginRule(noise, self.steps), pruning if self.fan_in < inputs_each else []

    def __call__(self, job: Job, block: Block, rows: Rows) -> Rows:
        task, layer, epochs = job.task, block.layer(rows), self.steps // STEPS_AN_EPOCH
        rule, callbacks = self.method(task.noise, task.size - task.autoassociative)
        callbacks.append(
            LambdaCallback(
                on_train_epoch_end=lambda trainer, _: block.advance(
                    trainer.global_step / self.steps
                )
            )
        )
        if job.folder is not None:
            settings = {"fan_in": self.fan_in, "noise": task.noise, "bits": job.limits.bits}
            callbacks += [RecallCurves(flips=()), MemoryPictures()]
            callbacks.append(LogSettings(settings | {"seed": job.seed}))
        module, device = MemoryModule(layer, copy.deepcopy(task.threshold), rule), rows.bias.device
        data = block.data(STEPS_AN_EPOCH)
        fit(module, data, epochs, callbacks, device=device, run_folder=job.folder)
        layer.to(device)
        assert layer.bias is not None
        weight, kept = (each.detach().view_as(rows.weight) for each in (layer.weight, layer.mask))
        return Rows(weight, kept, layer.bias.detach().flatten(), rows.scale)
