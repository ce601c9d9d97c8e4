import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import hamtorch as ham
from hamtorch.sparse.connections import Connections

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def dense(generator):
    patterns = ham.random_patterns(3, 24, (0, 2, 7), generator=generator).view(3, 4, 6)
    return ham.AssociativeMemory.from_patterns(patterns, prior="projection", fan_in=20)


def variants(dense):
    signs = ham.random_patterns(3, 24, generator=torch.Generator().manual_seed(1))
    learnt = ham.MultilevelThreshold((-1, 0, 1), (-3, 5), scale=2, learnable=True)
    yield from (dense, dense.compact(None), dense.compact(8), dense.double())
    yield ham.AssociativeMemory(ham.QuadraticLayer.from_patterns(signs, fan_in=9), learnt)
    yield ham.AssociativeMemory(
        ham.HebbianLayer.from_patterns(signs, targets=signs[:, :5]).bfloat16()
    )
    yield ham.AssociativeMemory(ham.HebbianLayer.from_patterns(signs, targets=signs))
    for bits in (1, 2, 4):
        yield ham.AssociativeMemory.from_patterns(signs, min_weight=3).compact(bits)
    yield ham.AssociativeMemory.from_patterns(signs, min_weight=9)


def test_every_kind_of_memory_comes_back_the_same(dense, generator, tmp_path):
    probes = torch.randn(50, 24, generator=generator) * 4
    for memory in variants(dense):
        ham.save(memory, tmp_path / "m.safetensors")
        loaded = ham.load(tmp_path / "m.safetensors")
        assert repr(loaded) == repr(memory)
        assert torch.equal(loaded.layer(probes), memory.layer(probes))
        assert torch.equal(loaded(probes), memory(probes))
        assert torch.equal(loaded.layer.centre, memory.layer.centre)
        compact = isinstance(memory.layer, ham.CompactLayer)
        assert torch.equal(loaded.patterns, memory.patterns[:0] if compact else memory.patterns)


@pytest.mark.parametrize("name", ["v1-dense", "v1-compact"])
def test_files_of_each_format_version_still_open(name):
    memory = ham.load(FIXTURES / f"{name}.safetensors")
    expected = json.loads((FIXTURES / "v1-expected.json").read_text())
    assert memory.recall(expected["probes"]).state.tolist() == expected["patterns"]
    assert memory.patterns.tolist() == (expected["patterns"] if name == "v1-dense" else [])


def test_the_largest_16_bit_layer_takes_three_bytes_a_connection(generator, tmp_path):
    size, sources = 2**16, torch.randint(2**16, (8 * 2**16,), generator=generator)
    weights = torch.randint(-128, 128, sources.shape, generator=generator).to(torch.int8)
    listed = Connections(
        torch.full((size,), 8), sources, weights, torch.ones(size), torch.zeros(size)
    )
    memory = ham.AssociativeMemory(ham.CompactLayer.from_connections(listed, torch.zeros(size), 8))
    ham.save(memory, tmp_path / "m")
    assert (tmp_path / "m").stat().st_size <= 3 * len(sources) + 32 * size
    probes = ham.random_patterns(5, size, generator=generator)
    expected = torch.where((probes[:, sources] * weights).view(5, size, 8).sum(-1) > 0, 1, -1)
    assert torch.equal(ham.load(tmp_path / "m")(probes), expected)
    assert torch.equal(memory(probes.requires_grad_()), expected)


def test_bad_files_get_clear_errors(dense, tmp_path):
    path = tmp_path / "m.safetensors"
    ham.save(dense, path)
    whole = path.read_bytes()
    files = {
        whole[:-5]: "truncated",
        whole[:20]: "truncated",
        b"": "truncated",
        whole[:-1] + bytes([whole[-1] ^ 1]): "checksum",
        whole.replace(b'version\\": 1', b'version\\": 2'): "newer format 2",
        whole.replace(b"[4, 6]", b"[4, 7]"): "damaged",
        safetensors.torch.save({"weight": torch.ones(2)}): "not a hamtorch memory",
    }
    for content, cause in files.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            ham.load(path)


def test_an_interrupted_save_leaves_the_earlier_file(dense, tmp_path, monkeypatch):
    ham.save(dense, tmp_path / "m")
    before = (tmp_path / "m").read_bytes()

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ham.save(dense.compact(), tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("bits", [8, None])
def test_the_csv_tables_alone_reproduce_the_memory(bits, dense, generator, tmp_path):
    memory = dense.compact(bits)
    kind = int if bits else float
    links, neurons, levels = (
        np.loadtxt(path, kind, delimiter=",", skiprows=1)
        for path in ham.export_csv(memory, tmp_path)
    )
    weight = np.zeros((24, 24))
    weight[links[:, 1].astype(int), links[:, 0].astype(int)] = links[:, 2]
    probes = ham.random_patterns(300, 24, levels, generator=generator)
    output = levels[((probes.numpy() @ weight.T)[..., None] > neurons[:, 1:]).sum(-1)]
    assert output.tolist() == memory(probes).tolist()
    with pytest.raises(FileExistsError):
        ham.export_csv(memory, tmp_path)
