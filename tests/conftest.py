import gc

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spares the garbage collector its many walks through the imported libraries."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def default_seed():
    """Layers and loaders that take no generator draw the same numbers in every run."""
    torch.manual_seed(0)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(scope="session")
def digits():
    """scikit-learn's 8 x 8 digits, with grey values from 0 to 16."""
    from sklearn.datasets import load_digits

    return torch.from_numpy(load_digits().images).to(torch.uint8)


@pytest.fixture(scope="session")
def events():
    """Reads a TensorBoard run."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def read(folder):
        return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()

    return read


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `hamtorch ...` in an empty folder and gives (exit code, stdout, stderr)."""
    from hamtorch.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run
