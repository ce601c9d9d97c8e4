"""What the formats share on the way out: optional packages, and all files or none."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from hamtorch.support.files import StrPath, check_all_writable, write_files


def optional_package(name: str) -> ModuleType:
    """Import the package that writes the format of the same name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name.upper()} export needs the package {error.name}: pip install {name}",
            name=error.name,
        ) from None


def write_folder(folder: StrPath, texts: Mapping[str, str], overwrite: bool) -> list[Path]:
    """Write every one of `texts` under its name in `folder`, or none; return the paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    contents = {Path(folder, name): text.encode() for name, text in texts.items()}
    check_all_writable(contents, overwrite=overwrite)
    write_files(contents)
    return list(contents)
