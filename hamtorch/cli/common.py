"""What the commands share. A command module has `add_arguments(parser)` and `run(args)`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import hamtorch as ham
from hamtorch.cli.wording import with_options

if TYPE_CHECKING:
    from hamtorch.io.source import PatternFile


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


def add_reading(parser: ArgumentParser, pictures: bool = True) -> None:
    """The arguments of `read_patterns`; without `pictures`, all but `--size`."""
    group = parser.add_argument_group("reading the input, where it could mean two things")
    add = group.add_argument
    add("--shape", type=_shape, help="the shape of one pattern, such as 25 or 7x5 (rows x columns)")
    add(
        "--label-column",
        metavar="COLUMN",
        help="first, last, a heading, a number from 1, a range such as 257:267, or none",
    )
    add("--rows", metavar="FIRST:LAST", help="the lines of a table that hold the patterns")
    add("--array", metavar="NAME", help="the array or sheet to read from a file of several")
    add("--decimal", choices=["point", "comma"], help="the mark that starts a number's decimals")
    add("--encoding", help="that of text, such as cp1252 (default: detected)")
    add("--by-position", action="store_true", help="do not match columns to a memory's headings")
    add("--grey", action="store_true", help="make colour pictures grey")
    add("--depth", type=int, choices=[8], help="scale pictures of 16 bits to 8")
    add("--white", type=int, help="the value of white in 16-bit pictures (default: 65535)")
    add("--background", type=int, help="the grey behind transparent pixels (default: 255)")
    if pictures:
        add(
            "--size",
            dest="picture_size",
            metavar="SIZE",
            help="resize pictures, to such as 32 or 48x32 (width x height)",
        )


def read_input(paths: list[str], args: Namespace, **extra: Any) -> "PatternFile":
    """Read `paths` with the options of `add_reading`. Two levels make pictures black and white."""
    from hamtorch.io.folders import list_files
    from hamtorch.io.options import GapError

    path = Path(paths[0]) if len(paths) == 1 else [Path(part) for part in paths]
    names = ("shape", "label_column", "rows", "array", "decimal", "encoding", "by_position")
    options = {name: getattr(args, name) for name in (*names, "depth", "white", "background")}
    levels = getattr(args, "levels", None)
    two_levels = levels == 2 or (isinstance(levels, list) and len(levels) == 2)
    grey = args.grey or (two_levels and list_files(path).pictures)
    size = getattr(args, "picture_size", None)
    try:
        source = ham.read_patterns(path, grey=grey, size=size, **options, **extra)
    except GapError as error:
        if "--gaps" in args.options:
            raise
        raise ValueError(f"{error.reason}; fill it in, or remove that pattern") from None
    return replace(source, hints=tuple(with_options(hint, args.options) for hint in source.hints))


def _shape(text: str) -> tuple[int, ...]:
    sides = re.split("[x×,]", text.lower())
    if not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise ArgumentTypeError(f"expected a shape such as 25 or 7x5, got {text!r}")
    return tuple(map(int, sides))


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
