"""Checks both predictions against simulation, over a grid of sizes, loads, cutoffs and flips."""

import itertools

import hamtorch as ham
from experiments.common import report, start, timed
from hamtorch.plots.figures import new_figure, save_figure
from hamtorch.support.files import write_json
from hamtorch.support.tables import format_share

_METHODS = ("refined", "thesis")


def _grid(quick: bool) -> list[tuple[int, ...]]:
    cases = set()
    sizes = (60, 150) if quick else (30, 60, 100, 150, 250)
    for size, load, cutoff, noise in itertools.product(
        sizes, (0.03, 0.05, 0.07, 0.09, 0.11), (0, 3, 4, 6), (0, 0.02, 0.05, 0.1, 0.2)
    ):
        count = max(2, round(load * size))
        if cutoff <= count and (cutoff == 0 or (cutoff - count) % 2 == 0):
            cases.add((size, count, cutoff, int(noise * size), 1))
    for size, load, noise in itertools.product((20, 40, 60), (0.03, 0.04, 0.05), (0, 0.05, 0.1)):
        cases.add((size, round(load * size**2 * (1 - 2 * noise) ** 4), 0, int(noise * size), 2))
    return sorted(cases)


def main() -> None:
    folder, quick = start("theory-accuracy", __doc__)
    groups: dict[str, list[dict]] = {}
    for case in _grid(quick):
        size, _, _, flips, order = case
        found = ham.simulate(*case, trials=500 if quick else 4000)
        row = {"case": case, "recall": found.recall, "top": found.interval[1]}
        row |= {method: ham.theory.recall_probability(*case, method) for method in _METHODS}
        usual = found.recall > 0.9 and size >= 60 and flips <= 0.05 * size
        name = "recall over 90%, N ≥ 60, up to 5% flips" if usual else "all others"
        groups.setdefault(f"order {order}, {name}", []).append(row)
    write_json(folder / "cases.json", groups)

    rows = []
    figure, panels = new_figure(1, 2, "Prediction minus simulation")
    for (name, cases), (method, panel) in itertools.product(
        sorted(groups.items()), zip(_METHODS, panels, strict=True)
    ):
        gaps = [100 * (case[method] - case["recall"]) for case in cases]
        too_high = sum(case[method] > case["top"] for case in cases)
        rows.append([name, method, len(cases), f"{min(gaps):+.1f} to {max(gaps):+.1f}", too_high])
        panel.plot([case["recall"] for case in cases], gaps, ".", label=name)
        panel.set(title=method, xlabel="simulated recall", ylabel="points")
    panels[1].sharey(panels[0])
    panels[0].legend(fontsize="x-small")
    panels[0].autoscale()
    save_figure(figure, folder / "accuracy.png")
    header = ["Cases", "Method", "Number", "Prediction − simulation, points", "Above the interval"]
    report(folder / "results.md", header, rows)

    rows = []
    for count, method in itertools.product((10, 30, 100), _METHODS):
        plan, seconds = timed(lambda c=count, m=method: ham.theory.design(c, 0.95, method=m))
        trials = (200 if quick else 4000) * 10 // count
        found = ham.simulate(plan.size, count, plan.min_weight, trials=trials)
        recall = format_share(found.recall, found.interval)
        cost = f"{plan.connections:,}"
        rows.append([count, method, plan.size, plan.min_weight, cost, recall, f"{seconds:.2f}"])
    header = ["Count", "Method", "Size", "Cutoff", "Connections", "Simulated recall", "Seconds"]
    report(folder / "designs.md", header, rows)


if __name__ == "__main__":
    main()
