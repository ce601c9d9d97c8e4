"""The data module."""

from collections.abc import Iterator
from functools import cached_property

from lightning.pytorch import LightningDataModule
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_patterns, as_targets
from hamtorch.patterns.damage import change_positions, checked_levels
from hamtorch.patterns.levels import Levels
from hamtorch.support.checks import check_integer
from hamtorch.support.seeds import seeded


class PatternData(LightningDataModule):
    """Serves all the patterns in each batch, with fresh noise.

    The noise depends only on the seed and the step, so a resumed run sees the same batches.

    Args:
        patterns: (count, size), or (networks, count, size) for an ensemble.
        targets: What each should recall, (*, count, out); by default the patterns themselves.
        flips: The positions changed in each training probe. 0 is clean training.
        levels: The values that a position can take; by default, those found in `patterns`.
        batches: The batches in an epoch.
        networks: Serve only this part of an ensemble, with the noise it has among all.
        seed: Fixes the training noise and the held-out probes.

    Example:
        >>> import hamtorch as ham
        >>> data = ham.training.PatternData(ham.random_patterns(3, 20), flips=2)
        >>> probes, targets = data.batch(step=0)
        >>> (probes != targets).sum(1).tolist()
        [2, 2, 2]
    """

    def __init__(
        self,
        patterns: Values,
        targets: Values | None = None,
        *,
        flips: int = 0,
        levels: Values | None = None,
        batches: int = 1,
        networks: int | slice = slice(None),
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._patterns = as_patterns(patterns)
        outputs = self._patterns if targets is None else as_targets(targets, self._patterns)
        self.patterns = self._patterns[networks]
        self.targets = outputs[networks]
        self.autoassociative = targets is None
        self.flips = check_integer("flips", flips, 0, self._patterns.shape[-1])
        self.batches = check_integer("batches", batches, 1)
        self.seed = check_integer("seed", seed)
        self._given_levels = levels
        self._networks = networks

    @cached_property
    def fixed(self) -> bool:
        """Whether there is just one set of patterns, however many networks learn it."""
        return self._patterns.ndim == 2 or bool((self._patterns == self._patterns[0]).all())

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Draw the batch of one training step.

        Args:
            step: The step, which with the seed fixes the noise.

        Returns:
            (probes, targets).

        Shape:
            (count, size) and (count, out), after any `networks` dimension.
        """
        if self.flips == 0:
            return self.patterns, self.targets
        return self._damage(self._patterns, self.flips, "training", step), self.targets

    def held_out(self, flips: int, repeats: int) -> tuple[Tensor, Tensor]:
        """Draw probes for testing, with noise that is independent of the training noise.

        Args:
            flips: The positions changed in each probe.
            repeats: The probes of each pattern.

        Returns:
            (probes, targets).

        Shape:
            (repeats × count, size) and (repeats × count, out), after any `networks` dimension.
        """
        probes = self._damage(self._patterns.tile(repeats, 1), flips, "held out", flips)
        return probes, self.targets.tile(repeats, 1)

    def train_dataloader(self) -> "_Epoch":
        return _Epoch(self)

    @cached_property
    def _levels(self) -> Levels:
        return checked_levels(self._patterns, self._given_levels)

    def _damage(self, patterns: Tensor, flips: int, *stream: int | str) -> Tensor:
        if flips != 0:
            check_integer("flips", flips, 0, patterns.shape[-1])
            patterns = change_positions(patterns, flips, self._levels, seeded(self.seed, *stream))
        return patterns[self._networks]


class _Epoch:
    """Stands in for a DataLoader, which would copy batches and use the global generator."""

    def __init__(self, data: PatternData) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.batches

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        trainer = self.data.trainer
        for batch in range(len(self)):
            yield self.data.batch(batch if trainer is None else trainer.global_step)
