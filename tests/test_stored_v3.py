"""Hidden memories of format version 3 still open, with their own rule and answers."""

from pathlib import Path

import pytest
import torch

import hamtorch as ham

FIXTURES = Path(__file__).parent / "fixtures" / "v3"
EXPECTED = torch.load(FIXTURES / "expected.pt")


@pytest.mark.parametrize("name", EXPECTED)
def test_files_pickles_and_state_dicts(name):
    expected = EXPECTED[name]
    loaded = ham.load(FIXTURES / f"{name}.safetensors")
    pickled = torch.load(FIXTURES / "modules.pt", weights_only=False)[name]
    restored = ham.HiddenMemory(loaded.size)
    restored.load_state_dict(torch.load(FIXTURES / "state-dicts.pt")[name])

    for memory in (loaded, pickled):
        assert (memory.names, memory.settings) == (expected["names"], expected["settings"])
    for memory in (loaded, pickled, restored):
        assert (memory.metric, memory.widen) == (expected["metric"], expected["widen"])
        assert torch.equal(memory.patterns, expected["patterns"])
        assert torch.equal(memory.recall(expected["probes"]).state, expected["state"])
        pruned = memory.recall(expected["probes"], widen=False)
        assert torch.equal(pruned.pattern, expected["pruned"])

        new = expected["probes"][-1]
        memory.add(new, None if memory.targets is None else 0)
        assert memory.recall(new).pattern == len(expected["patterns"])
