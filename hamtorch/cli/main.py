"""Parses the command line, runs one command, and turns its outcome into output and an exit code."""

import argparse
import importlib
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from hamtorch.cli.launch import follow_launcher, keep_to_own_cores, launch
from hamtorch.cli.signals import Stopped, stopping_on_signals
from hamtorch.cli.wording import with_options
from hamtorch.support import processes

COMMANDS = {
    "compare": "train a pruned memory in several ways and show which recalls best",
    "design": "find the smallest Hebbian memory for a number of patterns and a recall",
    "simulate": "measure the recall of Hebbian memories over many random networks",
    "capacity": "measure how often sets of multilevel patterns can be stored",
    "store": "store your patterns or images in a memory file",
    "recall": "restore damaged probes with a memory file",
    "inspect": "describe a memory file",
    "export": "write a memory file as Verilog, NIR, ONNX or CSV",
}

# torch reports a failed allocation as a RuntimeError, in the words of whichever allocator failed.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|DefaultCPUAllocator|std::bad_alloc|bad allocation|_STATUS_ALLOC_FAILED"
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Without this, argparse takes a value such as -2,-1,1,2 for an option.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit code."""
    argv = list(sys.argv[1:] if argv is None else argv)
    args = _parser(argv).parse_args(argv)
    try:
        with stopping_on_signals():
            return _run(args, argv)
    except Stopped as stopped:
        notes = getattr(stopped, "__notes__", [])
        _print_error(args.command, "; ".join(["interrupted", *notes]))
        return 128 + stopped.args[0]
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else error
        _print_error(args.command, f"error: {with_options(str(message), args.options, argv)}")
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        _print_error(args.command, "error: there is not enough memory for this job")
    except ValueError as error:
        _print_error(args.command, f"error: {with_options(str(error), args.options, argv)}")
    return 1


def _is_out_of_memory(error: Exception) -> bool:
    # A command that has not imported torch cannot have met its error.
    torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, (MemoryError, torch_error)) or bool(_OUT_OF_MEMORY.search(str(error)))


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="hamtorch", description="Trainable, pruned associative memories.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"hamtorch.cli.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.set_defaults(run=module.run, options=set(command._option_string_actions))
    return parser


def _run(args: argparse.Namespace, argv: list[str]) -> int:
    if getattr(args, "devices", 1) != 1 and "WORLD_SIZE" not in os.environ:
        return launch(argv, args.devices)
    keep_to_own_cores()
    follow_launcher()
    with processes.distributed():
        report = args.run(args)
        if processes.is_main():
            _print_result(_as_json(report.data) if args.json else report.text)
    return 0


def _as_json(data: dict[str, Any]) -> str:
    """`data` with a line for each key. `indent=` would turn off json's fast encoder."""
    lines = [
        f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in data.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}"


def _print_result(text: str) -> None:
    # A console that cannot show a pattern's name must not fail the command.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Python would flush again as it exits, and report the same fault with a traceback.
        sys.stdout = None
        # A reader such as `head` may stop once it has enough.
        if not isinstance(error, BrokenPipeError):
            raise OSError(error.errno, error.strerror, "standard output") from None


def _print_error(command: str, message: str) -> None:
    # Processes that share a job meet the same faults, and one report is enough.
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"hamtorch {command}: {' '.join(message.splitlines())}", file=sys.stderr)
