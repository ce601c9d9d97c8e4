"""Runs the manual's examples, page by page, and the docstrings' too."""

import doctest
import importlib.util
import inspect
import re
import runpy
from pathlib import Path
from types import FunctionType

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


def test_public_names_and_their_methods_have_docstrings():
    missing = []
    for _, public in API["public_objects"]():
        members = vars(public).items() if inspect.isclass(public) else ()
        methods = [
            getattr(public, name)
            for name, member in members
            if not name.startswith("_")
            and isinstance(member, classmethod | property | FunctionType)
        ]
        missing += [each for each in (public, *methods) if not inspect.getdoc(each)]
    assert missing == []


def test_the_docstring_examples_hold():
    sources = [path for path in (ROOT / "hamtorch").rglob("*.py") if ">>>" in text_of(path)]
    assert sources
    for path in sources:
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert doctest.testmod(module).failed == 0
