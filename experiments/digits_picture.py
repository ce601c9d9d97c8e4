"""Draws the README's picture: damaged digits, and what a memory of 50 recalls from them."""

import torch

import hamtorch as ham
from experiments import data
from experiments.common import start
from hamtorch.io.images import write_image
from hamtorch.plots.sheets import contact_sheet, enlarge
from hamtorch.support.seeds import seeded


def main() -> None:
    folder, _ = start("digits-picture", __doc__)
    digits = data.digits(50, 0).flatten(1).float()
    memory = ham.store(digits, fan_in=39, noise=0.15)
    noisy = ham.corrupt(digits[:8], flips=118, generator=seeded(0, "probes"))
    known = torch.arange(784) < 392
    halves = digits[8:14].masked_fill(~known, torch.nan)
    recalled = [memory.recall(noisy).state, memory.recall(halves, known=known).state]
    rows = [torch.cat([noisy, halves]), torch.cat(recalled)]
    sheet = contact_sheet(rows, memory.threshold.levels, (28, 28))
    write_image(folder / "digits.png", 255 * enlarge(sheet, 900).numpy())
    print(f"{int((rows[1] == digits[:14]).all(1).sum())} of 14 recalled exactly")


if __name__ == "__main__":
    main()
