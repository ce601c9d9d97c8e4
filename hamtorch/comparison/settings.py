"""The settings of a comparison: their defaults, their limits and their checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from hamtorch.comparison.regimes import DEFAULT_REGIMES, REGIMES
from hamtorch.maths.priors import PRIORS
from hamtorch.patterns.coercion import Values, as_ascending
from hamtorch.patterns.levels import BINARY, Levels, signed_levels
from hamtorch.support.checks import check_choice, check_integer, check_number
from hamtorch.support.tables import describe

# On networks × size × max(size, 8 × count). A run at the limit takes about 6 GB.
MAX_VALUES = 2**27
# On networks × size × max(size, 64). The network run holds 64 probes and a list of connections.
MAX_NETWORK_VALUES = 2**24
_DEFAULT_WEIGHTS = 2_500_000


@dataclass(frozen=True)
class Settings:
    """Everything that decides a comparison's result, but for patterns of the user's own."""

    size: int
    count: int
    levels: Sequence[float]
    prior: str
    min_weight: float | None
    fan_in: int | None
    flips: int
    epochs: int
    networks: int
    seed: int
    regimes: Sequence[str]

    def __post_init__(self) -> None:
        check_choice("prior", self.prior, PRIORS)
        if self.min_weight is not None and self.fan_in is not None:
            raise ValueError("give only one of min_weight and fan_in")
        if self.min_weight is not None:
            check_number("min_weight", self.min_weight)
        if self.fan_in is not None:
            check_integer("fan_in", self.fan_in, 1, self.size - 1)
        check_integer("flips", self.flips, 0, self.size)
        check_integer("epochs", self.epochs, 1, 100_000)
        check_integer("networks", self.networks, 1)
        check_integer("seed", self.seed)
        for regime in self.regimes:
            check_choice("a regime", regime, REGIMES)
        values = self.networks * self.size * max(self.size, 8 * self.count)
        if values > MAX_VALUES:
            raise ValueError(
                f"networks × size × max(size, 8 × count) is {values:,}, past the limit of "
                f"{MAX_VALUES:,}; use fewer networks, or store(..., bits=8) for one large memory"
            )
        if "network" in self.regimes and not _fits_network_run(self.networks, self.size):
            raise ValueError(
                f"the network run needs networks × size × max(size, 64) of at most "
                f"{MAX_NETWORK_VALUES:,}; use fewer networks, or leave it out of regimes="
            )


def _fits_network_run(networks: int, size: int) -> bool:
    return networks * size * max(size, 64) <= MAX_NETWORK_VALUES


def settings_for(
    patterns: Tensor | None,
    *,
    size: int | None,
    count: int | None,
    levels: int | Values | None,
    prior: str | None,
    min_weight: float | None,
    fan_in: int | None,
    flips: int | None,
    epochs: int,
    networks: int | None,
    seed: int,
    regimes: Sequence[str] | None,
) -> Settings:
    """Fill in the defaults, which depend on whether the patterns are random or the user's."""
    levels = levels.item() if isinstance(levels, np.generic) else levels
    if patterns is None:
        size, count = 60 if size is None else size, 6 if count is None else count
        levels = signed_levels(levels) if isinstance(levels, int) else levels
        values = as_ascending(BINARY if levels is None else levels, "levels", 2)
    else:
        found = {"count": len(patterns), "size": math.prod(patterns.shape[1:])}
        for name, given in {"count": count, "size": size}.items():
            if given not in (None, found[name]):
                raise ValueError(f"{name} is {given}, but the patterns have {name} {found[name]}")
        size, count, values = found["size"], found["count"], _levels_in(patterns, levels)
    size, count = check_integer("size", size, 2), check_integer("count", count, 1)

    thesis_case = patterns is None and len(values) == 2
    if min_weight is None and fan_in is None:
        # The thesis's cutoff keeps only background-to-background weights on images.
        if thesis_case:
            min_weight = 4
        else:
            fan_in = min(size - 1, max(size // 10, count * min(len(values) + 1, 6)))
    if prior is None:
        prior = "hebb" if thesis_case else "covariance" if len(values) == 2 else "projection"
    if flips is None:
        flips = min(3, size) if patterns is None else max(1, round(size / 20))
    if networks is None:
        networks = 500 if patterns is None else max(1, min(100, _DEFAULT_WEIGHTS // size**2))
    names = list(dict.fromkeys(regimes or DEFAULT_REGIMES))
    if not regimes and not _fits_network_run(check_integer("networks", networks, 1), size):
        names.remove("network")
    # NumPy's scalars become Python's, which JSON can hold.
    numbers: list[Any] = [
        each.item() if isinstance(each, np.generic) else each
        for each in (min_weight, fan_in, flips, epochs, networks, seed)
    ]
    return Settings(size, count, values.tolist(), prior, *numbers, names)  # type: ignore[call-arg]


def _levels_in(patterns: Tensor, levels: int | Values | None) -> Tensor:
    if levels is not None and not isinstance(levels, int):
        return as_ascending(levels, "levels", 2)
    found = Levels.of(patterns).values
    if len(found) != 2:
        raise ValueError(
            f"the patterns must have 2 values, got {len(found)} grey values ({describe(found)}); "
            f"levels=2 rounds them to two, and levels={len(found)} keeps them"
        )
    return found
