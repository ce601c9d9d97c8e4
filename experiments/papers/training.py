"""The thesis's chapter III: Tables 3.1 and 3.2, and Figs. 3.2 to 3.15."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from experiments.common import markdown_table
from experiments.papers.claims import Claim, above, keep, near, sampled
from hamtorch.comparison.ensemble import Ensemble
from hamtorch.comparison.regimes import REGIMES
from hamtorch.comparison.settings import Settings
from hamtorch.nn.masked import MaskedLayer
from hamtorch.plots.figures import new_figure
from hamtorch.support.intervals import Share
from hamtorch.training import RecallCurves
from hamtorch.training.curves import Curves
from hamtorch.training.fitting import fit

# The steps of Table 3.1's percentages show that the thesis averaged 50 networks of 6 patterns.
_THESIS_PROBES = 300
_SMALL, _LARGE = (60, 6, 3), (100, 10, 5)
# The first of each pair of figures, with its (size, count, flips), regime and epochs.
_FIGURES = {
    2: (_SMALL, "clean", 3),
    4: (_LARGE, "clean", 3),
    6: (_SMALL, "noisy", 5),
    8: (_LARGE, "noisy", 5),
    10: (_SMALL, "random-clean", 50),
    12: (_SMALL, "random-noisy", 50),
    14: (_LARGE, "random-noisy", 50),
}


class _Trained(NamedTuple):
    layer: MaskedLayer
    curves: Curves

    def share(self, tag: str, step: int) -> Share:
        mean, low, high = self.curves[tag][step]
        return Share(mean, (low, high))


def run(folder: Path, quick: bool) -> Iterator[Claim]:
    shared = {
        (size, count, flips): Ensemble(
            Settings(
                size, count, (-1, 1), "hebb", 4, None, flips, 1, 200 if quick else 1000, 0, ()
            ),
            None,
        )
        for size, count, flips in (_SMALL, _LARGE)
    }
    before = {case: _train(networks, "untrained", 1) for case, networks in shared.items()}
    after = {}
    for number, (case, regime, epochs) in _FIGURES.items():
        after[number] = _train(shared[case], regime, epochs)
        _draw(folder, number, before[case], after[number])

    for case, source, kept in ((_SMALL, "Table 3.1", 21.49), (_LARGE, "Section 3.3", 34)):
        ours = 100 * float(before[case].layer.mask.double().mean())
        yield near(source, f"Percent of N² kept at ({case[0]}, {case[1]}, 4)", kept, ours, 0.02)
    for number, epoch, paper in (
        *((2, 0, 0.91), (2, 3, 0.993), (6, 0, 0.885)),
        *((6, 5, 0.99), (10, 50, 0.94), (12, 50, 0.995)),
    ):
        state = f"after {epoch} epochs of {_FIGURES[number][1]}" if epoch else "untrained"
        for measure in ("one_step", "tolerance"):
            ours = after[number].share(f"recall/{measure}", epoch)
            statement = f"(60, 6, 4) {state}: `{measure}`"
            yield sampled(f"Fig. 3.{number}", statement, paper, _THESIS_PROBES, ours)
    for number, (_, regime, epochs) in ((4, _FIGURES[4]), (8, _FIGURES[8])):
        shares = (after[number].share("recall/one_step", epoch) for epoch in (epochs, 0))
        statement = f"(100, 10, 4): {epochs} epochs of {regime} raise `one_step`"
        yield above(f"Fig. 3.{number}", statement, *shares)

    one_step, both = ("one_step",), ("one_step", "tolerance")
    for number, statement, higher, lower, measures in (
        (2, "Clean training improves generalization", after[2], before[_SMALL], one_step),
        (4, "Clean training improves generalization", after[4], before[_LARGE], one_step),
        (6, "Noisy training generalizes better than clean", after[6], after[2], one_step),
        (8, "Noisy training generalizes better than clean", after[8], after[4], one_step),
        (10, "Clean training generalizes better from the prior", after[2], after[10], both),
        (12, "From random weights, noise improves generalization", after[12], after[10], both),
        (12, "Noisy training generalizes better from the prior", after[6], after[12], both),
        (14, "Noisy training generalizes better from the prior", after[8], after[14], both),
    ):
        size, _, flips = _FIGURES[number][0]
        for measure in measures:
            shares = (each.share(f"generalization/{measure}", flips) for each in (higher, lower))
            text = f"{statement}: N={size}, `{measure}` at {flips} flips"
            yield above(f"Fig. 3.{number + 1}", text, *shares)
    for table, number, paper in (("3.1", 2, 18.35), ("3.2", 6, 14.75)):
        ours = _histogram(folder, table, before[_SMALL].layer, after[number].layer)
        statement = f"Percent of N² within 0.25 of ±4 after {_FIGURES[number][1]} training"
        yield near(f"Table {table}", statement, paper, ours)


def _train(networks: Ensemble, regime: str, epochs: int) -> _Trained:
    module, data = networks.delta_training(REGIMES[regime])
    curves = RecallCurves(flips=range(networks.settings.size // 10 + 1))
    fit(module, data, epochs, [curves])
    return _Trained(module.layer, curves.curves)


def _draw(folder: Path, number: int, before: _Trained, after: _Trained) -> None:
    (size, count, _), regime, epochs = _FIGURES[number]
    figure, (left, right) = new_figure(1, 2, f"({size}, {count}, 4), {epochs} epochs of {regime}")
    for measure, colour in (("one_step", "C0"), ("tolerance", "C1")):
        for panel, trained, group, style, label in (
            (left, after, "recall", "-", measure),
            (right, after, "generalization", "-", f"{measure}, trained"),
            (right, before, "generalization", "--", f"{measure}, untrained prior"),
        ):
            curve = trained.curves[f"{group}/{measure}"]
            mean, low, high = zip(*curve.values(), strict=True)
            panel.plot(list(curve), mean, style, color=colour, label=label)
            panel.fill_between(list(curve), low, high, color=colour, alpha=0.15, lw=0)
            panel.legend(fontsize="small")
    left.set(title=f"Fig. 3.{number}: clean probes", xlabel="epoch", ylabel="share recalled")
    left.locator_params("x", integer=True)
    right.set(title=f"Fig. 3.{number + 1}: generalization", xlabel="flipped bits")
    numbers = {"untrained": before.curves, regime: after.curves}
    keep(folder, f"thesis-3.{number}-3.{number + 1}", figure, numbers)


def _histogram(folder: Path, table: str, before: MaskedLayer, after: MaskedLayer) -> float:
    """Write the table of weights, in bins of a half. Return the percentage at ±4 after training."""
    values = torch.arange(-24, 25) / 2
    shares = [
        100 * layer.masked_weight.detach().histc(49, -12.25, 12.25) / layer.weight.numel()
        for layer in (before, after)
    ]
    rows = [[f"{cell:.4g}" for cell in row] for row in zip(values, *shares, strict=True)]
    text = markdown_table(["weight", "% of N² before", "% of N² after"], rows)
    (folder / f"thesis-table-{table}.md").write_text(text, encoding="utf-8")
    return float(shares[1][values.abs() == 4].sum())
