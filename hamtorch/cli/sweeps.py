"""Options and output of the commands that can sweep."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hamtorch.cli.common import Report, numbers
from hamtorch.support.files import check_writable, new_run_folder, write_json
from hamtorch.support.processes import on_main


def axis(text: str) -> list[float]:
    """One axis of a sweep: `60`, `60,80,100`, or `60:200:20` with both ends included."""
    if ":" not in text:
        return numbers(text)
    try:
        with_step = text if text.count(":") > 1 else f"{text}:1"
        first, last, step = map(int, with_step.split(":"))
        values = range(first, last + 1, step)
    except ValueError:
        raise ArgumentTypeError(f"expected a range such as 60:200:20, got {text!r}") from None
    if not 0 < len(values) <= 1000:
        raise ArgumentTypeError(f"a range must have 1 to 1,000 values, got {len(values):,}")
    return list(values)


def add_axis(parser: Any, name: str, default: float | None, meaning: str) -> None:
    """An option that takes several values to make a sweep. Read it with `joined`."""
    shown = "" if default is None else f" (default: {default})"
    parser.add_argument(name, type=axis, nargs="+", default=[[default]], help=meaning + shown)


def joined(axes: list[list[Any]]) -> list[Any]:
    """All the values given for an `add_axis` option."""
    return [value for values in axes for value in values]


SWEEP_HELP = "Give several values (60 80 100, or 60:200:20) to sweep; a sweep also writes a plot."


def sweep_report(
    args: Namespace, results: list[dict[str, Any]], table: str, plot: Callable[[Path], Path]
) -> Report:
    """The report of one measurement, or of a sweep with its plot and numbers in a new folder."""
    if len(results) == 1:
        return Report(results[0], table)

    def write() -> Path:
        folder = new_run_folder(args.logdir, args.command)
        write_json(folder / "results.json", results)
        return plot(folder / "sweep.png")

    path = on_main(write)
    return Report({"results": results, "plot": str(path)}, f"{table}\n\nPlot: {path}")


def check_logdir(logdir: str) -> None:
    """Fail before the work, not after it, if a sweep could not be written."""
    Path(logdir).mkdir(parents=True, exist_ok=True)
    check_writable(Path(logdir, "sweep.png"), overwrite=True)
