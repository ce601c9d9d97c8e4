"""Checkpoints that survive an interrupt."""

import time
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from hamtorch.support.files import bytes_of, write_files

# A small network's epoch takes less time than a save, and an interrupt loses only this much.
_SECONDS_BETWEEN_SAVES = 10


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that replaces a checkpoint only with a complete one.

    Lightning stages checkpoints in the temporary folder, and an interrupt during the copy from
    there can corrupt the previous one. Use it as `Trainer(plugins=[AtomicCheckpointIO()])`.
    URLs such as `s3://bucket/last.ckpt` work as they do without it.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> plugin = ham.training.AtomicCheckpointIO()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     plugin.save_checkpoint({"epoch": 3}, f"{folder}/last.ckpt")
        ...     plugin.load_checkpoint(f"{folder}/last.ckpt", weights_only=True)
        {'epoch': 3}
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        filesystem, name = url_to_fs(str(path))
        if not isinstance(filesystem, LocalFileSystem):
            # Lightning writes to a URL in one transaction.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_files({Path(name): bytes_of(lambda file: torch.save(checkpoint, file))})


class TimedCheckpoint(Checkpoint):
    """Saves to `path` at the end of an epoch, but not more often than every ten seconds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved_at = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_at = time.monotonic()
