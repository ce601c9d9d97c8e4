"""What a comparison found, as numbers, a table and a plot."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from hamtorch.comparison.settings import Settings
from hamtorch.plots.figures import new_figure, save_figure
from hamtorch.support.intervals import Share
from hamtorch.support.tables import format_share, format_table
from hamtorch.training.curves import Curves

RECALL_TAGS = ("recall/one_step", "recall/tolerance")
GENERALIZATION_TAGS = (
    "generalization/one_step",
    "generalization/settled",
    "generalization/tolerance",
)
_MEASURES = {
    "one_step": "every neuron is right after one synchronous step",
    "settled": "repeated steps come to rest on the stored pattern",
    "tolerance": "after one step every soft output, tanh(h/2), is within 0.1 of its target",
}


class Run(NamedTuple):
    """One regime's mean connections in a network, and its `RecallCurves.curves`."""

    connections: float
    curves: Curves


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        folder: Holds the TensorBoard runs, `curves.png` and `results.json`.
        settings: The settings, with defaults filled in.
        runs: Each regime's connections and curves.
    """

    folder: Path
    settings: Settings
    runs: dict[str, Run]

    def share(self, regime: str, tag: str, step: int | None = None) -> Share:
        """One point of a curve: by default at the last epoch, or at the training flips."""
        if step is None:
            step = self.settings.epochs if tag in RECALL_TAGS else self.settings.flips
        mean, low, high = self.runs[regime].curves[tag][step]
        return Share(mean, (low, high))

    @property
    def best(self) -> str:
        """The regime that settles on the right pattern most often from the training flips."""
        settled, one_step = GENERALIZATION_TAGS[1], GENERALIZATION_TAGS[0]
        return max(
            self.runs, key=lambda name: (self.share(name, settled), self.share(name, one_step))
        )

    def table(self) -> str:
        """Each regime's final recall with 95% intervals, and a line on each measure and regime."""
        clean_rows = [
            [name, *self._shares(name, RECALL_TAGS), f"{run.connections:,.0f}"]
            for name, run in self.runs.items()
        ]
        damaged_rows = [[name, *self._shares(name, GENERALIZATION_TAGS)] for name in self.runs]
        regimes = {name: self.settings.regime(name).description for name in self.runs}
        parts = [
            format_table(["Clean probes", *_measure_names(RECALL_TAGS), "connections"], clean_rows),
            format_table(
                [f"{self.settings.flips} flips", *_measure_names(GENERALIZATION_TAGS)], damaged_rows
            ),
            _definitions("A probe counts when", _MEASURES),
            _definitions("Each run trains the same networks", regimes),
        ]
        return "\n\n".join(parts)

    def to_dict(self) -> dict[str, Any]:
        """Everything, in a form that JSON can hold."""
        runs = {
            name: {
                "connections": run.connections,
                **{
                    tag: self.share(name, tag)._asdict()
                    for tag in RECALL_TAGS + GENERALIZATION_TAGS
                },
                "curves": run.curves,
            }
            for name, run in self.runs.items()
        }
        return {
            "folder": str(self.folder),
            "settings": asdict(self.settings),
            "best": self.best,
            "runs": runs,
        }

    def draw(self, panel: Axes, tag: str) -> None:
        """Draw every regime's curve of `tag`, with its interval, on `panel`."""
        for name, run in self.runs.items():
            mean, low, high = zip(*run.curves[tag].values(), strict=True)
            (line,) = panel.plot(list(run.curves[tag]), mean, label=name)
            panel.fill_between(
                list(run.curves[tag]), low, high, color=line.get_color(), alpha=0.15, lw=0
            )
        panel.set(title=tag, xlabel="epoch" if tag in RECALL_TAGS else "flipped bits")
        panel.set(ylabel="share recalled", ylim=(-0.02, 1.02))
        if tag in RECALL_TAGS:
            # The regimes differ most in their first few epochs.
            epochs = self.settings.epochs
            ticks = [0, *(digit * 10**power for power in range(6) for digit in (1, 2, 5))]
            ticks = [tick for tick in ticks[:: 1 if epochs <= 1000 else 3] if tick <= epochs]
            panel.set_xscale("symlog", linthresh=2, linscale=0.6)
            panel.set_xticks(ticks, map(str, ticks))
            panel.set_xlim(0, epochs)
            panel.minorticks_off()
        else:
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))

    def plot(self, path: Path) -> Path:
        """Write all five charts to `path`."""
        size, count, networks = self.settings.size, self.settings.count, self.settings.networks
        figure, panels = new_figure(2, 3, f"{count} patterns of size {size}, {networks} networks")
        legend = panels.pop(2)
        for panel, tag in zip(panels, RECALL_TAGS + GENERALIZATION_TAGS, strict=True):
            self.draw(panel, tag)
        legend.axis("off")
        legend.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
        return save_figure(figure, path)

    def _shares(self, regime: str, tags: Sequence[str]) -> list[str]:
        return [format_share(*self.share(regime, tag)) for tag in tags]


def _measure_names(tags: Sequence[str]) -> list[str]:
    return [tag.partition("/")[2] for tag in tags]


def _definitions(title: str, meanings: dict[str, str]) -> str:
    width = max(map(len, meanings))
    lines = [f"  {term:{width}}  {meaning}" for term, meaning in meanings.items()]
    return "\n".join([f"{title}:", *lines])
