"""Runs a comparison in a folder of its own, from which it can resume."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hamtorch.comparison.ensemble import Ensemble
from hamtorch.comparison.recording import Recorder, finished_result
from hamtorch.comparison.regimes import REGIMES
from hamtorch.comparison.result import Comparison, Run
from hamtorch.comparison.settings import Settings, settings_for
from hamtorch.io.patterns import read_patterns
from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.patterns.levels import Levels
from hamtorch.storing.job import Stage
from hamtorch.storing.request import as_stages
from hamtorch.support.files import (
    StrPath,
    bytes_of,
    check_writable,
    new_run_folder,
    write_files,
    write_json,
)
from hamtorch.support.processes import local_device, on_main
from hamtorch.support.progress import progress_bar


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
    stages: Mapping[str, Sequence[Stage]] | None = None,
    logdir: StrPath = "logs",
    device: str | torch.device = "cpu",
    progress: bool | None = None,
) -> Comparison:
    """Train the same pruned memories in several ways, and measure how well each recalls.

    The regimes share patterns, masks and held-out probes. `margin` and `network` run stages of
    `store`, which pick their own masks, and are measured on no more connections at any epoch. A new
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
        stages: Further runs, each a name with a list of stages, as `store` takes. Their budget of
            connections is the pruned prior's. They are measured once they have finished.
        logdir: Gets a new folder for this comparison.
        device: Where to train.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        A result with the new `folder`, the `settings`, and each of the `runs`' connections and
        curves. Its `share(regime, tag)` is one point with its interval, `best` is a regime's
        name, and `table()` is what the command prints.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> with tempfile.TemporaryDirectory() as logs:
        ...     result = ham.compare(networks=2, epochs=1, regimes=["clean"], logdir=logs)
        >>> result.share("clean", "recall/one_step").mean > 0.5
        True
    """
    own_stages = _checked_stages(stages)
    if isinstance(patterns, str | os.PathLike):
        patterns = read_patterns(patterns).values
    own_patterns = None if patterns is None else as_patterns(patterns).cpu()
    if own_patterns is not None and levels is not None:
        grid = Levels.of(own_patterns, levels)
        own_patterns, levels = grid.nearest(own_patterns), grid.values
    settings = settings_for(
        own_patterns,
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
        own_regimes=list(own_stages),
    )
    device = local_device(device)
    ensemble = Ensemble(settings, own_patterns)
    folder = on_main(_new_folder, logdir, settings, own_patterns)
    return _finish(folder, ensemble, own_patterns, own_stages, device, progress)


def resume_comparison(
    folder: StrPath,
    *,
    stages: Mapping[str, Sequence[Stage]] | None = None,
    device: str | torch.device = "cpu",
    progress: bool | None = None,
) -> Comparison:
    """Finish an interrupted comparison, with the result that it would have had.

    Args:
        folder: The one that `compare` made.
        stages: Those that `compare` was given, if any of their runs is unfinished. A folder
            holds no code.
        device: Where to train.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        What `compare` would have returned.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> with tempfile.TemporaryDirectory() as logs:
        ...     first = ham.compare(networks=2, epochs=1, regimes=["clean"], logdir=logs)
        ...     ham.resume_comparison(first.folder).runs == first.runs
        True
    """
    folder = Path(folder)
    try:
        settings = Settings(**json.loads((folder / "settings.json").read_text(encoding="utf-8")))
    except (FileNotFoundError, TypeError, UnicodeError, json.JSONDecodeError):
        raise ValueError(f"{folder} is not a comparison: it has no valid settings.json") from None
    check_writable(folder / "results.json", overwrite=True)
    path = folder / "patterns.npy"
    patterns = torch.from_numpy(np.load(path)) if path.exists() else None
    ensemble = Ensemble(settings, patterns)
    return _finish(
        folder, ensemble, patterns, _checked_stages(stages), local_device(device), progress
    )


def _checked_stages(stages: Mapping[str, Sequence[Stage]] | None) -> dict[str, Sequence[Stage]]:
    if not isinstance(stages, Mapping | None):
        raise ValueError(
            "stages must map a name for each run to its stages, as in "
            f"{{'mine': [MarginTraining()]}}, got {type(stages).__name__}"
        )
    return {name: as_stages(run) for name, run in (stages or {}).items()}


def _new_folder(logdir: StrPath, settings: Settings, patterns: Tensor | None) -> Path:
    folder = new_run_folder(logdir, "compare")
    if patterns is not None:
        contents = bytes_of(lambda file: np.save(file, patterns.double().numpy()))
        write_files({folder / "patterns.npy": contents})
    write_json(folder / "settings.json", asdict(settings))
    return folder


def _finish(
    folder: Path,
    ensemble: Ensemble,
    patterns: Tensor | None,
    stages: Mapping[str, Sequence[Stage]],
    device: torch.device,
    progress: bool | None,
) -> Comparison:
    """Train the runs that `folder` does not yet hold, and write the plot and the numbers."""
    settings = ensemble.settings
    names = [*settings.regimes, *settings.own_regimes]
    shape = None if patterns is None else patterns.shape[1:]
    runs = {}
    try:
        with progress_bar(len(names) * settings.epochs, "", "epoch", progress) as bar:
            for name in names:
                bar.set_description(name)
                result = on_main(finished_result, folder / name)
                if result is None:
                    recorder = Recorder(folder / name, settings, shape, device, bar)
                    result = _train(ensemble, name, stages, recorder)
                runs[name] = result
                bar.update(len(runs) * settings.epochs - bar.n)
    except BaseException as stop:
        if settings.own_regimes:
            stop.add_note(f"continue with: resume_comparison({str(folder)!r}, stages=...)")
        else:
            stop.add_note(f"continue with: hamtorch compare --resume {folder}")
        raise
    comparison = Comparison(folder, settings, runs)
    on_main(comparison.plot, folder / "curves.png")
    on_main(write_json, folder / "results.json", comparison.to_dict())
    return comparison


def _train(
    ensemble: Ensemble, name: str, stages: Mapping[str, Sequence[Stage]], recorder: Recorder
) -> Run:
    if name in REGIMES:
        ensemble.train(REGIMES[name], recorder)
    elif name in stages:
        ensemble.train_with_stages(stages[name], recorder)
    else:
        raise ValueError(f"the run {name!r} is unfinished, so it needs its stages= again")
    assert recorder.result is not None
    return recorder.result
