"""Runs the manual's examples, page by page, and the docstrings' too."""

import doctest
import importlib.util
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

from hamtorch.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
API = runpy.run_path(str(ROOT / "docs" / "write_api.py"))


def text_of(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(text_of(page))], ids=lambda page: page.stem
)
def test_the_examples_run(page, command):
    names = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for language, code in EXAMPLE.findall(text_of(page)):
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
                continue
            for line in code.splitlines():
                status, output, errors = command(line.removeprefix("hamtorch "))
                assert status == 0 and output, errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_experiments_exist(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", text_of(page)):
        assert (page.parent / path).exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", text_of(page.parent / path), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for name in re.findall(r"-m (experiments\.\w+)", text_of(page)):
        assert importlib.util.find_spec(name)


def test_the_api_reference_is_current():
    assert text_of(ROOT / "docs" / "api.md") == API["reference"](), "run python docs/write_api.py"


def test_every_command_has_its_row():
    assert all(f"| `{name}` |" in text_of(ROOT / "docs" / "commands.md") for name in COMMANDS)


def undocumented(name, call, needs_example=False):
    """What torch's docstrings have, and that of `call` lacks."""
    text = inspect.getdoc(call) or ""
    signature = inspect.signature(call)
    arguments = [argument for argument in signature.parameters if argument not in ("self", "_")]
    # A module's `forward` is described by its class, and a protocol is never built.
    if name.endswith(".forward") or getattr(call, "_is_protocol", False):
        arguments = []
    lacks = [
        argument
        for argument in arguments
        if not re.search(rf"^    (\w+, )*\**{argument}(, \w+)*:", text, re.MULTILINE)
    ]
    gives_something = signature.return_annotation not in (None, "None")
    if inspect.isroutine(call) and arguments and gives_something and "Returns:" not in text:
        lacks.append("Returns")
    if needs_example and ">>>" not in text:
        lacks.append("Example")
    return [f"{name}: {part}" for part in lacks + ([] if text else ["a docstring"])]


def test_public_names_are_documented_as_torchs_are():
    missing, objects = [], dict(API["public_objects"]())
    for name, public in objects.items():
        missing += undocumented(name, public, needs_example=True)
        members = API["public_members"](public, objects) if inspect.isclass(public) else ()
        for member in members:
            value = getattr(public, member)
            if callable(value):
                missing += undocumented(f"{name}.{member}", value)
            elif not inspect.getdoc(value):
                missing.append(f"{name}.{member}: a docstring")
    assert missing == []


def test_the_docstring_examples_hold():
    sources = [path for path in (ROOT / "hamtorch").rglob("*.py") if ">>>" in text_of(path)]
    assert sources
    for path in sources:
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert doctest.testmod(module).failed == 0
