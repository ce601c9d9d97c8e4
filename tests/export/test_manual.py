"""Runs the pages whose examples need outside tools, and which `test_docs` therefore leaves."""

import re
import shlex
import subprocess
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def follow(page, command):
    """Run the page's examples in order, and give all that its commands print."""
    names, printed = {}, ""
    text = (DOCS / page).read_text(encoding="utf-8")
    for language, code in re.findall(r"^```(py|console)\n(.*?)^```", text, re.M | re.S):
        if language == "py":
            exec(compile(code, page, "exec"), names)
            continue
        for line in code.splitlines():
            if line.startswith("hamtorch "):
                status, output, errors = command(line.removeprefix("hamtorch "))
                assert status == 0, errors
            else:
                output = subprocess.check_output(shlex.split(line), text=True)
            printed += output
    return printed


def test_the_export_page(command, package):
    for name in ("onnx", "onnxruntime", "nir", "nirtorch", "snntorch"):
        package(name)
    follow("export.md", command)
    assert {path.name for path in Path().iterdir()} == {
        "chip",
        "memory.nir",
        "memory.onnx",
        "tables",
    }


def test_the_walk_from_training_to_a_chip(command, icarus, verilator, yosys):
    assert re.findall(r"PASS: all (\d+)", follow("chip.md", command)) == ["1000", "200"]
    assert "$lut" in Path("chip/cells.txt").read_text()
