"""scikit-learn's 8 × 8 digits, and the Lightning set-up that the two drop-in studies share."""

import logging
import warnings
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

Split = tuple[Tensor, Tensor]


def split(seed: int) -> tuple[Split, Split]:
    """Training and held-out (pixels, labels), three to one. Pixels run from 0 to 1."""
    pixels, labels = (torch.from_numpy(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    held_out, training = order.tensor_split([len(order) // 4])
    return (pixels[training].float() / 16, labels[training]), (
        pixels[held_out].float() / 16,
        labels[held_out],
    )


def train(module: LightningModule, training: Split, epochs: int, folder: Path, run: str) -> None:
    """Fit `module` under an ordinary Trainer, logging to the TensorBoard run `folder/run`."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=TensorBoardLogger(folder, name=run, version="", default_hp_metric=False),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, DataLoader(TensorDataset(*training), batch_size=64, shuffle=True))


def summary(shares: list[float]) -> str:
    """The mean of the seeds' `shares`, and their range."""
    return f"{sum(shares) / len(shares):.1%} ({100 * min(shares):.1f}-{100 * max(shares):.1f})"
