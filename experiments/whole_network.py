"""Measures `store` under tight budgets, wirings and kinds of damage, with no hidden neurons."""

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import command_line, report, timed
from hamtorch.support.files import new_run_folder
from hamtorch.support.intervals import share_across
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import format_share

_PROBES, _NOISY_COPIES = 4000, 100


class _Case(NamedTuple):
    name: str
    limits: str
    draw: Callable[[int], Tensor]
    options: Callable[[int], dict[str, Any]]
    noise: float = 0.1


def _fixed(**options: Any) -> Callable[[int], dict[str, Any]]:
    return lambda seed: options


def _half_forbidden(seed: int) -> dict[str, Any]:
    allowed = torch.rand(784, 784, generator=seeded(seed, "allowed")) < 0.5
    return {"fan_in": 39, "wiring": ham.Wiring(allowed=allowed)}


def _binary_fashion(seed: int) -> Tensor:
    return data.fashion(200, seed) > 60


_FIFTY = partial(data.digits, 50)
_CASES = (
    _Case("50 digits", "5,000 connections", _FIFTY, _fixed(connections=5000)),
    _Case(
        "200 digits", "26,000 connections", partial(data.digits, 200), _fixed(connections=26_000)
    ),
    _Case(
        "200 Fashion, above 60", "40,000 connections", _binary_fashion, _fixed(connections=40_000)
    ),
    _Case(
        "10 random, N=100, 5 flips",
        "600 connections",
        partial(data.random, 10, size=100),
        _fixed(connections=600),
        0.05,
    ),
    _Case("50 digits", "8,000 connections of ±1", _FIFTY, _fixed(connections=8000, bits=1)),
    _Case(
        "100 digits",
        "symmetric, 64 in and out, 4 bits",
        partial(data.digits, 100),
        _fixed(fan_in=64, bits=4, wiring=ham.Wiring(fan_out=64, symmetric=True)),
    ),
    _Case("50 digits", "half forbidden, fan-in 39", _FIFTY, _half_forbidden),
    _Case(
        "50 digits, a 12×12 square blanked",
        "fan-in 39",
        _FIFTY,
        _fixed(fan_in=39, damage=ham.damage.square(12)),
    ),
    _Case(
        "50 digits, weight noise of 15%",
        "fan-in 39",
        _FIFTY,
        _fixed(fan_in=39, wiring=ham.Wiring(weight_noise=0.15)),
    ),
)


def _recall(memory: Any, case: _Case, damage: Any, seed: int) -> float:
    flips = 0 if damage else round(case.noise * memory.size)
    measure = partial(ham.measure_recall, flips=flips, damage=damage)
    if not (share := memory.settings.get("weight_noise")):
        return measure(memory, probes=_PROBES, seed=1000 + seed).mean
    weight, noisy, shares = memory.layer.masked_weight.detach(), copy.deepcopy(memory), []
    for number in range(_NOISY_COPIES):
        errors = torch.randn(weight.shape, generator=seeded(seed, "weight errors", number))
        noisy.layer.weight.data = weight + share * weight.abs().amax(1, keepdim=True) * errors
        shares.append(measure(noisy, probes=_PROBES // _NOISY_COPIES, seed=1000 + number).mean)
    return statistics.mean(shares)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows, counted from 1")
    args = parser.parse_args()
    folder = new_run_folder(args.logdir, "whole-network")
    ham.store(data.random(3, 0, size=30), wiring=ham.Wiring(symmetric=True))
    rows = []
    for case in _CASES if args.rows is None else [_CASES[row - 1] for row in args.rows]:
        clean, shares, times, used = [], [], [], []
        for seed in range(1 if args.quick else 5):
            options = case.options(seed)
            call = partial(ham.store, case.draw(seed), noise=case.noise, hidden=False, **options)
            memory, seconds = timed(partial(call, best_effort=True))
            clean.append(ham.measure_recall(memory).mean)
            shares.append(_recall(memory, case, options.get("damage"), seed))
            times.append(seconds)
            used.append(memory.connections)
        recall = format_share(*share_across(shares, _PROBES))
        measured = [f"{min(clean):.1%}", recall, f"{min(shares):.1%}", f"{max(times):.1f}"]
        rows.append([case.name, case.limits, f"{max(used):,}", *measured])
        print(*rows[-1], sep="; ", flush=True)
    header = ["Patterns", "Limits", "Connections", "Clean", "Recall", "Worst draw", "Most seconds"]
    report(folder / "results.md", header, rows)


if __name__ == "__main__":
    main()
