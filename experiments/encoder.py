"""Trains an encoder end to end through a memory that cleans up class codes, and without one."""

from collections import defaultdict

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

import hamtorch as ham
from experiments import small_digits
from experiments.common import report, start

_BITS, _FLIPS = 64, (0, 4, 8, 12, 16, 20)


class CodeClassifier(LightningModule):
    """Pixels become a ±1 code, which `memory` may clean up, and which should be the class's."""

    def __init__(self, codes: Tensor, memory: nn.Module, held_out: small_digits.Split) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, _BITS), ham.MultilevelThreshold()
        )
        self.memory, self.codes, self.held_out = memory.requires_grad_(False), codes, held_out

    def training_step(self, batch: small_digits.Split) -> Tensor:
        pixels, labels = batch
        return nn.functional.mse_loss(self.memory(self.encoder(pixels)), self.codes[labels])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.encoder.parameters(), lr=3e-3)

    def on_train_epoch_end(self) -> None:
        self.logger.log_metrics(self.accuracies(flips=0), self.current_epoch + 1)

    @torch.no_grad()
    def accuracies(self, flips: int) -> dict[str, float]:
        """Held-out accuracy after `flips` code bits are corrupted, read out in two ways."""
        pixels, labels = self.held_out
        code = ham.corrupt(self.encoder(pixels), flips)
        if isinstance(self.memory, ham.AssociativeMemory):
            code = self.memory.recall(code).state
        return {
            "exact code": float((code == self.codes[labels]).all(1).double().mean()),
            "nearest code": float(((code @ self.codes.T).argmax(1) == labels).double().mean()),
        }


def main() -> None:
    folder, quick = start("encoder", __doc__)
    found = defaultdict(lambda: defaultdict(list))
    for seed in range(1 if quick else 5):
        training, held_out = small_digits.split(seed)
        codes = ham.random_patterns(10, _BITS, generator=torch.Generator().manual_seed(seed))
        memories = {"with": ham.store(codes, fan_in=24, noise=0.2), "without": nn.Identity()}
        for name, memory in memories.items():
            torch.manual_seed(seed)
            module = CodeClassifier(codes, memory, held_out)
            small_digits.train(module, training, 10 if quick else 40, folder, f"{name}-{seed}")
            for flips in _FLIPS:
                for readout, share in module.accuracies(flips).items():
                    found[f"{readout}, {name} the memory"][flips].append(share)
                    module.logger.log_metrics({f"corrupted/{readout}": share}, flips)
            module.logger.finalize("success")
    columns = sorted(found)
    rows = [
        [flips, *(small_digits.summary(found[name][flips]) for name in columns)] for flips in _FLIPS
    ]
    report(folder / "results.md", [f"Bits corrupted, of {_BITS}", *columns], rows)


if __name__ == "__main__":
    main()
