"""The settings of a comparison: their defaults, their limits and their checks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from hamtorch.comparison.regimes import DEFAULT_REGIMES, OWN_STAGES, REGIMES, Regime
from hamtorch.maths.priors import PRIORS
from hamtorch.patterns.coercion import Values, as_ascending
from hamtorch.patterns.levels import BINARY, Levels, signed_levels
from hamtorch.support.checks import check_choice, check_integer, check_number
from hamtorch.support.tables import describe

# On networks × size × max(size, 8 × count). A run at the limit takes about 6 GB.
MAX_VALUES = 2**27
# On networks × size × max(size, 64). The network run holds 64 probes and a list of connections.
MAX_NETWORK_VALUES = 2**24
# The user's own patterns get as many networks as hold this many weights, which train in seconds.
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
    # The names of the runs of the user's own stages, which follow the `regimes`.
    own_regimes: Sequence[str] = ()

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
        _check_names(self.own_regimes)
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

    def regime(self, name: str) -> Regime:
        """The regime of the run with this `name`."""
        return OWN_STAGES if name in self.own_regimes else REGIMES[name]


def _check_names(names: Sequence[str]) -> None:
    """Each names a folder, on file systems that may ignore case."""
    taken = set(REGIMES)
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w -]{0,63}", name)):
            raise ValueError(
                f"a name in stages= has up to 64 letters, digits, spaces or dashes, got {name!r}"
            )
        if name.casefold() in taken:
            raise ValueError(f"the name {name!r} in stages= is that of another run")
        taken.add(name.casefold())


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
    own_regimes: Sequence[str],
) -> Settings:
    """Fill in the defaults, which depend on whether the patterns are random or the user's."""
    levels = _as_python(levels)
    if patterns is None:
        # Those of the thesis's chapter III.
        size = 60 if size is None else size
        count = 6 if count is None else count
        levels = signed_levels(levels) if isinstance(levels, int) else levels
        values = as_ascending(BINARY if levels is None else levels, "levels", 2)
    else:
        count = _agreed("count", count, len(patterns))
        size = _agreed("size", size, math.prod(patterns.shape[1:]))
        values = _levels_in(patterns, levels)
    size, count = check_integer("size", size, 2), check_integer("count", count, 1)

    thesis_case = patterns is None and len(values) == 2
    if min_weight is None and fan_in is None:
        # The thesis's cutoff keeps only background-to-background weights on images.
        if thesis_case:
            min_weight = 4
        else:
            fan_in = min(size - 1, max(size // 10, count * min(len(values) + 1, 6)))
    if prior is None and thesis_case:
        prior = "hebb"
    elif prior is None:
        prior = "covariance" if len(values) == 2 else "projection"
    if flips is None:
        flips = min(3, size) if patterns is None else max(1, round(size / 20))
    if networks is None:
        networks = 500 if patterns is None else max(1, min(100, _DEFAULT_WEIGHTS // size**2))
    names = list(dict.fromkeys(regimes or ()))
    if regimes is None or not (names or own_regimes):
        names = list(DEFAULT_REGIMES)
        if not _fits_network_run(check_integer("networks", networks, 1), size):
            names.remove("network")
    return Settings(
        size=size,
        count=count,
        levels=values.tolist(),
        prior=prior,
        min_weight=_as_python(min_weight),
        fan_in=_as_python(fan_in),
        flips=_as_python(flips),
        epochs=_as_python(epochs),
        networks=_as_python(networks),
        seed=_as_python(seed),
        regimes=names,
        own_regimes=list(own_regimes),
    )


def _as_python(number: Any) -> Any:
    """NumPy's scalars become Python's, which JSON can hold."""
    return number.item() if isinstance(number, np.generic) else number


def _agreed(name: str, argument: int | None, actual: int) -> int:
    if argument not in (None, actual):
        raise ValueError(f"{name} is {argument}, but the patterns have {name} {actual}")
    return actual


def _levels_in(patterns: Tensor, levels: int | Values | None) -> Tensor:
    if levels is not None and not isinstance(levels, int):
        return as_ascending(levels, "levels", 2)
    values = Levels.of(patterns).values
    if len(values) != 2:
        raise ValueError(
            f"the patterns must have 2 values, got {len(values)} grey values ({describe(values)}); "
            f"levels=2 rounds them to two, and levels={len(values)} keeps them"
        )
    return values
