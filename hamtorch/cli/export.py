"""`hamtorch export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import hamtorch as ham
from hamtorch.cli.common import Report, add_overwrite
from hamtorch.cli.wording import with_options
from hamtorch.support.files import check_writable

# Each format, and the arguments of its `export_` function that the command offers.
_FORMATS = {
    "csv": (),
    "onnx": ("max_steps",),
    "nir": ("target", "dt"),
    "verilog": ("name", "max_steps"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("memory", help="a memory file")
    parser.add_argument("--format", required=True, choices=_FORMATS, help="what to write")
    parser.add_argument(
        "--out", required=True, help="a file for onnx and nir; a folder for csv and verilog"
    )
    parser.add_argument(
        "--max-steps",
        type=int,
        help="the most steps in the ONNX graph, where 1 leaves out the loop, or in the Verilog "
        "test bench (default: 50)",
    )
    parser.add_argument("--name", help="of the Verilog module and its files (default: memory)")
    parser.add_argument(
        "--target", help="the NIR simulator: snntorch (the default), norse, sinabs or delayed"
    )
    parser.add_argument("--dt", type=float, help="its time step in seconds, if not its default")
    add_overwrite(parser)


def run(args: Namespace) -> Report:
    options = {}
    for name in ("name", "max_steps", "target", "dt"):
        if getattr(args, name) is None:
            continue
        if name not in _FORMATS[args.format]:
            raise ValueError(f"{name}= does not apply to --format {args.format}")
        options[name] = getattr(args, name)
    if Path(args.out).is_file():
        check_writable(args.out, overwrite=True, sources=[args.memory])

    # This loads torch, which `--help` should not wait for.
    from hamtorch.export.folding import circuit_of

    memory = ham.load(args.memory)
    export = getattr(ham, f"export_{args.format}")
    try:
        written = export(memory, args.out, overwrite=args.overwrite, **options)
    except (ModuleNotFoundError, ValueError) as error:
        # What a format needs of a memory is set by options of `store`.
        raise ValueError(with_options(str(error), ("--bits", "--levels"))) from None
    paths = [str(written)] if isinstance(written, Path) else [str(path) for path in written]
    lines = [f"wrote {path}" for path in paths]
    data = {"format": args.format, "exported": paths}
    if args.format != "onnx" and (note := circuit_of(memory).chip_note):
        lines.append(note)
        data["note"] = note
    return Report(data, "\n".join(lines))
