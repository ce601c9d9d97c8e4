"""What an interrupted comparison left of a run. Whatever is damaged is trained again."""

import json
import pickle
import warnings
import zipfile
from pathlib import Path

import torch

from hamtorch.comparison.result import GENERALIZATION_TAGS, RECALL_TAGS, Run


def finished_run(folder: Path) -> Run | None:
    """The result in a run's `folder`; or None, with the folder made ready for training on."""
    if (run := _read_run(folder / "run.json")) is not None:
        return run
    # A run that starts again logs its whole history, so old events would draw it twice.
    for events in folder.glob("events.out.tfevents.*"):
        events.unlink()
    if (checkpoint := folder / "last.ckpt").exists() and not _is_whole(checkpoint):
        _warn(checkpoint)
        checkpoint.unlink()
    return None


def _read_run(path: Path) -> Run | None:
    if not path.exists():
        return None
    try:
        connections, saved = json.loads(path.read_text(encoding="utf-8"))
        curves = {tag: {int(s): p for s, p in curve.items()} for tag, curve in saved.items()}
        if all(curves.get(tag) for tag in RECALL_TAGS + GENERALIZATION_TAGS):
            return Run(float(connections), curves)
    except (AttributeError, TypeError, ValueError):
        pass
    _warn(path)
    return None


def _is_whole(checkpoint: Path) -> bool:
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


def _warn(path: Path) -> None:
    warnings.warn(f"{path} is damaged, so that run is trained again", stacklevel=1)
