"""A pruned hetero-associative `HebbianLayer` as a classifier, beside `nn.Linear` on that budget."""

from collections import defaultdict

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.utils import prune

import hamtorch as ham
from experiments import small_digits
from experiments.common import report, start

_FAN_IN, _EPOCHS = 16, (0, 1, 2, 5, 20)


class Classifier(LightningModule):
    """Any head under cross-entropy and Adam. `history` is its held-out accuracy at each epoch."""

    def __init__(self, head: nn.Module, held_out: small_digits.Split) -> None:
        super().__init__()
        self.head, self.held_out, self.history = head, held_out, []

    def training_step(self, batch: small_digits.Split) -> Tensor:
        return nn.functional.cross_entropy(self.head(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        pixels, labels = self.held_out
        accuracy = float((self.head(pixels).argmax(1) == labels).double().mean())
        self.logger.log_metrics({"accuracy": accuracy}, len(self.history))
        self.history.append(accuracy)

    on_train_start = on_train_epoch_end


def _heads(pixels: Tensor, labels: Tensor) -> dict[str, nn.Module]:
    targets = nn.functional.one_hot(labels).float()
    hebbian = ham.HebbianLayer.from_patterns(
        pixels, targets=targets, prior="covariance", fan_in=_FAN_IN, field_std=1
    )
    masks = {"a random mask": hebbian.mask[:, torch.randperm(64)], "the Hebbian mask": hebbian.mask}
    linear = {
        f"nn.Linear on {name}": prune.custom_from_mask(nn.Linear(64, 10), "weight", mask)
        for name, mask in masks.items()
    }
    return {"HebbianLayer": hebbian, **linear, "nn.Linear unpruned": nn.Linear(64, 10)}


def main() -> None:
    folder, quick = start("classifier-head", __doc__)
    histories = defaultdict(list)
    for seed in range(1 if quick else 5):
        torch.manual_seed(seed)
        training, held_out = small_digits.split(seed)
        for name, head in _heads(*training).items():
            module = Classifier(head, held_out)
            small_digits.train(module, training, _EPOCHS[-1], folder, f"{name}-{seed}")
            histories[name].append(module.history)
    rows = [
        [name, *(small_digits.summary([run[epoch] for run in runs]) for epoch in _EPOCHS)]
        for name, runs in histories.items()
    ]
    report(folder / "results.md", ["Head", *(f"Epoch {epoch}" for epoch in _EPOCHS)], rows)


if __name__ == "__main__":
    main()
