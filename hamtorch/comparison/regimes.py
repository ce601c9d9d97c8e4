"""The ways of training that `compare` sets side by side."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Regime:
    """One way to train.

    Attributes:
        start: "prior", or "random" for small random weights on the prior's mask.
        rule: "none", "delta", "derivative" (delta times the output's slope), or stages: "margin"
            for the first of `store`'s, "network" for that and then the whole network, and
            "stages" for the user's own.
        noisy: Whether it trains for damaged probes.
    """

    start: str
    rule: str
    noisy: bool

    @property
    def description(self) -> str:
        """One line on what it is, for the table."""
        if self.rule in _FIXED_DESCRIPTIONS:
            return _FIXED_DESCRIPTIONS[self.rule]
        rule = "the delta rule" if self.rule == "delta" else "the delta rule with the derivative"
        start = "the pruned prior" if self.start == "prior" else "random weights"
        return f"{rule}, from {start}, on {'damaged' if self.noisy else 'clean'} probes"


_FIXED_DESCRIPTIONS = {
    "none": "the pruned prior, as it is",
    "margin": "the first stage of store: it widens each neuron's margin, and prunes as it trains",
    "network": "that, and then store's training of the whole network through its recall",
    "stages": "your own stages, measured once they have finished",
}

REGIMES = {
    "untrained": Regime("prior", "none", noisy=False),
    "clean": Regime("prior", "delta", noisy=False),
    "noisy": Regime("prior", "delta", noisy=True),
    "random-clean": Regime("random", "derivative", noisy=False),
    "random-noisy": Regime("random", "derivative", noisy=True),
    "margin": Regime("prior", "margin", noisy=True),
    "network": Regime("prior", "network", noisy=True),
    # The thesis changes the start and the rule together. These four change one at a time.
    "clean-derivative": Regime("prior", "derivative", noisy=False),
    "noisy-derivative": Regime("prior", "derivative", noisy=True),
    "random-clean-delta": Regime("random", "delta", noisy=False),
    "random-noisy-delta": Regime("random", "delta", noisy=True),
}
DEFAULT_REGIMES = tuple(REGIMES)[:7]
# The regime of every run that `compare(stages=)` names.
OWN_STAGES = Regime("prior", "stages", noisy=True)
