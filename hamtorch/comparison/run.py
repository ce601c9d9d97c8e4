"""Runs a comparison in a folder of its own, from which it can resume."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hamtorch.comparison.networks import Networks
from hamtorch.comparison.regimes import REGIMES
from hamtorch.comparison.result import Comparison, Run
from hamtorch.comparison.resuming import finished_run
from hamtorch.comparison.settings import Settings, settings_for
from hamtorch.io.patterns import read_patterns
from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.patterns.levels import Levels
from hamtorch.support.files import (
    StrPath,
    bytes_of,
    check_writable,
    new_run_folder,
    write_files,
    write_json,
)
from hamtorch.support.processes import gather, is_main, local_device, on_main, process_count
from hamtorch.support.progress import progress_bar
from hamtorch.training import MemoryPictures
from hamtorch.training.checkpoints import TimedCheckpoint
from hamtorch.training.fitting import Advance, LogSettings, fit


def compare(
    size: int | None = None,
    count: int | None = None,
    *,
    patterns: Values | StrPath | None = None,
    levels: int | Values | None = None,
    prior: str | None = None,
    min_weight: float | None = None,
    fan_in: int | None = None,
    flips: int | None = None,
    epochs: int = 50,
    networks: int | None = None,
    seed: int = 0,
    regimes: Sequence[str] | None = None,
    logdir: StrPath = "logs",
    device: str | torch.device = "cpu",
    progress: bool | None = None,
) -> Comparison:
    """Train the same pruned memories in several ways, and measure how well each recalls.

    The regimes share patterns, masks and held-out probes. `margin` and `network`, the stages of
    `store`, pick their own masks, and are measured on no more connections at any epoch. A new
    folder under `logdir` gets their TensorBoard runs, a plot and the numbers.

    Args:
        size: The neurons in a network; 60 by default.
        count: The random patterns in each; 6 by default.
        patterns: Your own patterns instead, (count, ...), or the path of a file of them.
        levels: The number of levels, or the levels themselves; two by default. Your own
            patterns are rounded to them, if given.
        prior: By default "hebb"; "covariance" for your own patterns; "projection" for more levels.
        min_weight: Keep weights of at least this magnitude; 4 for random two-level patterns.
        fan_in: Keep this many inputs a neuron; the default way to prune all other patterns.
        flips: The damage to noisy training probes; 3, or 5% of your own patterns.
        epochs: The passes over the patterns.
        networks: The networks to average over; 500, or fewer for your own patterns.
        seed: Fixes all randomness.
        regimes: The names of those to run; by default the thesis's five, "margin" and "network".
        logdir: Gets a new folder for this comparison.
        device: Where to train.
        progress: Whether to draw a bar; by default only on a terminal, for long work.
    """
    if isinstance(patterns, str | os.PathLike):
        patterns = read_patterns(patterns).values
    own = None if patterns is None else as_patterns(patterns).cpu()
    if own is not None and levels is not None:
        grid = Levels.of(own, levels)
        own, levels = grid.nearest(own), grid.values
    settings = settings_for(
        own,
        size=size,
        count=count,
        levels=levels,
        prior=prior,
        min_weight=min_weight,
        fan_in=fan_in,
        flips=flips,
        epochs=epochs,
        networks=networks,
        seed=seed,
        regimes=regimes,
    )
    where = local_device(device)
    shared = Networks(settings, own)

    def begin() -> Path:
        folder = new_run_folder(logdir, "compare")
        if own is not None:
            saved = bytes_of(lambda file: np.save(file, own.double().numpy()))
            write_files({folder / "patterns.npy": saved})
        write_json(folder / "settings.json", asdict(settings))
        return folder

    return _finish(on_main(begin), shared, own, where, progress)


def resume_comparison(
    folder: StrPath, *, device: str | torch.device = "cpu", progress: bool | None = None
) -> Comparison:
    """Finish the interrupted comparison in `folder`, with the result it would have had."""
    folder = Path(folder)
    try:
        settings = Settings(**json.loads((folder / "settings.json").read_text(encoding="utf-8")))
    except (FileNotFoundError, TypeError, UnicodeError, json.JSONDecodeError):
        raise ValueError(f"{folder} is not a comparison: it has no valid settings.json") from None
    check_writable(folder / "results.json", overwrite=True)
    saved = folder / "patterns.npy"
    own = read_patterns(saved).values if saved.exists() else None
    return _finish(folder, Networks(settings, own), own, local_device(device), progress)


def _finish(
    folder: Path, shared: Networks, own: Tensor | None, device: torch.device, progress: bool | None
) -> Comparison:
    settings = shared.settings
    shape = None if own is None else own.shape[1:]
    runs = {}
    try:
        with progress_bar(len(settings.regimes) * settings.epochs, "", "epoch", progress) as bar:
            for name in settings.regimes:
                bar.set_description(name)
                done = on_main(finished_run, folder / name)
                runs[name] = done or _train(folder / name, shared, shape, device, bar)
                bar.update(len(runs) * settings.epochs - bar.n)
    except BaseException as stop:
        stop.add_note(f"continue with: hamtorch compare --resume {folder}")
        raise
    comparison = Comparison(folder, settings, runs)
    on_main(comparison.plot, folder / "curves.png")
    on_main(write_json, folder / "results.json", comparison.to_dict())
    return comparison


def _train(
    folder: Path, shared: Networks, shape: Sequence[int] | None, device: torch.device, bar: tqdm
) -> Run:
    settings, regime = shared.settings, REGIMES[folder.name]
    module, data, callbacks, curves = shared.prepare(regime, device)
    described = {**asdict(settings), **asdict(regime), "levels": len(settings.levels)}
    del described["regimes"]
    callbacks += [
        curves,
        MemoryPictures(settings.flips, shape),
        LogSettings(described),
        Advance(bar),
    ]
    # Several processes could be stopped between their saves, so they resume by whole regimes.
    checkpoint = folder / "last.ckpt" if process_count() == 1 else None
    if checkpoint is not None:
        callbacks.append(TimedCheckpoint(checkpoint))
    run_folder = folder if is_main() else None
    fit(
        module,
        data,
        settings.epochs,
        callbacks,
        device=device,
        run_folder=run_folder,
        checkpoint=checkpoint,
    )
    run = Run(sum(gather(module.layer.connections)) / settings.networks, curves.curves)
    if is_main():
        write_json(folder / "run.json", run)
        (folder / "last.ckpt").unlink(missing_ok=True)
    return run
