"""What the commands share. A command module has `add_arguments(parser)` and `run(args)`."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from typing import Any, NamedTuple


class Report(NamedTuple):
    """A command's result: `data` is printed with `--json`, and `text` otherwise."""

    data: dict[str, Any]
    text: str


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="fixes all randomness (default: 0)")


def add_logdir(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--logdir", default="logs", help="gets a new folder for this run (default: logs)"
    )


def add_overwrite(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace files that already exist")


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="cpu", help="a torch device, such as cuda (default: cpu)"
    )


def add_devices(parser: ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument(
        "--devices", type=int, default=1, help="processes to share the work among (default: 1)"
    )


def numbers(text: str) -> list[float]:
    """An argument such as `-2,-1,1,2`."""
    try:
        values = [float(word) for word in re.split(r"[,\s]+", text.strip())]
    except ValueError:
        raise ArgumentTypeError(f"expected numbers such as -2,-1,1,2, got {text!r}") from None
    return [int(value) if value.is_integer() else value for value in values]


def count_or_numbers(text: str) -> int | list[float]:
    """An argument that is either how many levels there are, or the levels themselves."""
    values = numbers(text)
    return values[0] if len(values) == 1 and isinstance(values[0], int) else values
