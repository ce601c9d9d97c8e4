"""The ways of training that `compare` sets side by side."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Regime:
    """One way to train.

    Attributes:
        start: "prior", or "random" for small random weights on the prior's mask.
        rule: "none", "delta", "derivative" (delta times the output's slope), or the stages of
            `store`: "margin" for the first, and "network" for that and then the whole network.
        noisy: Whether it trains for damaged probes.
    """

    start: str
    rule: str
    noisy: bool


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
