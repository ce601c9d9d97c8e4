"""Times every public call and command beside a peer, in the same run."""

import importlib
import tempfile
from contextlib import chdir

from experiments.common import best_times, command_line, report, timed
from experiments.speed.race import Race
from hamtorch.support.files import new_run_folder

PARTS = ("recall", "storage", "analyses", "commands")


def row(race: Race, seconds: float) -> list[str]:
    """Both sides get about `seconds` of turns, and at least one after a warm-up."""
    sides = {"ours": race.ours, "theirs": race.theirs}
    race.ours()
    once = sum(timed(call)[1] for call in sides.values())
    repeats = max(1, min(200, round(seconds / 3 / once)))
    rounds = max(1, min(3, round(seconds / once / repeats)))
    ours, theirs = best_times(sides, rounds, repeats, pause=0.15).values()
    reason = (race.reason or "UNEXPLAINED") if ours > theirs else ""
    return [
        race.call,
        f"{1000 * ours:,.{0 if ours > 0.1 else 2}f}",
        race.beside,
        f"{theirs / ours:.3g}",
        reason,
    ]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    args = parser.parse_args()
    folder = new_run_folder(args.logdir, "speed").resolve()
    header = ["Call", "ms", "Beside", "Times as fast", "Why it is slower"]
    for part in args.only:
        races = importlib.import_module(f"experiments.speed.{part}").races()
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            rows = [row(race, 0.1 if args.quick else 0.6) for race in races]
        report(folder / f"{part}.md", header, rows)


if __name__ == "__main__":
    main()
