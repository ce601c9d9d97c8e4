import itertools
import json
from pathlib import Path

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
    for bits in (1, 2, 3, 4, 7):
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


@pytest.mark.parametrize("name", ["quadratic", "hetero"])
def test_other_layers_of_format_1_still_open(name):
    memory = ham.load(FIXTURES / f"v1-{name}.safetensors")
    saved = safetensors.torch.load_file(FIXTURES / "v1-state-dicts.safetensors")
    assert torch.equal(memory(saved["probes"]), saved[f"expected/{name}"])
    assert memory.autoassociative == (name == "quadratic")


def test_names_and_settings_survive_a_file_and_compaction(dense, tmp_path):
    dense.names, dense.rounds_probes = ("a", "<b>", "ç\n"), True
    dense.settings = {"fan_in": 20, "allowed": torch.eye(24) == 0}
    ham.save(dense.compact(), tmp_path / "m")
    loaded = ham.load(tmp_path / "m")
    assert (loaded.names, loaded.rounds_probes) == (dense.names, True)
    torch.testing.assert_close(loaded.settings, dense.settings)


def test_a_file_is_refused_whichever_bit_is_wrong(tmp_path):
    ham.save(ham.AssociativeMemory.from_patterns([[0, 1, 1], [1, 0, 1]]), path := tmp_path / "m")
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for place, bit in itertools.product(range(len(whole)), range(8)):
            file.seek(0)
            file.write(whole[:place] + bytes([whole[place] ^ 1 << bit]))
            with pytest.raises(ValueError, match=r"damaged|not a hamtorch|newer"):
                ham.load(path)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b'"bias"', b'"bhas"'),
        (b"learnable", b"learnablg"),
        (b'"shape\\": [', b'"shape\\":[9'),
    ],
)
def test_a_damaged_header_of_format_1_is_refused(before, after, tmp_path):
    whole = (FIXTURES / "v1-dense.safetensors").read_bytes()
    assert before in whole
    (tmp_path / "m").write_bytes(whole.replace(before, after))
    with pytest.raises(ValueError, match="damaged"):
        ham.load(tmp_path / "m")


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
    blank = ham.CompactLayer(size)
    blank.load_state_dict(memory.layer.state_dict())
    assert torch.equal(blank.sources, sources)


def test_bad_files_get_clear_errors(dense, tmp_path):
    path = tmp_path / "m.safetensors"
    ham.save(dense, path)
    whole = path.read_bytes()
    files = {
        whole[:-5]: "truncated",
        whole[:20]: "truncated",
        b"": "truncated",
        whole[:-1] + bytes([whole[-1] ^ 1]): "checksum",
        whole.replace(b'version\\": 3', b'version\\": 4'): "newer format 4",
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


@pytest.mark.parametrize(("metric", "widen"), [(None, False), ("correlation", True)])
def test_a_hidden_memory_keeps_its_rule(metric, widen, tmp_path):
    memory = ham.store(torch.eye(3), hidden=True)
    memory.metric, memory.widen = metric, widen
    ham.save(memory, tmp_path / "m")
    loaded = ham.load(tmp_path / "m")
    assert (loaded.metric, loaded.widen) == (metric, widen)
