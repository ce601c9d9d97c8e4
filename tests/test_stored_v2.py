"""What the release of format version 2 (commit 958ebf6) wrote still opens, with its own answers."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import lightning
import pytest
import torch

import hamtorch as ham
from hamtorch import training

FIXTURES = Path(__file__).parent / "fixtures" / "v2"
EXPECTED = torch.load(FIXTURES / "expected.pt")
MEMORIES = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))
SIZE = 16

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|many workers|`val_dataloader`)")


@pytest.fixture
def pickled():
    return torch.load(FIXTURES / "modules.pt", weights_only=False)


def assert_recalls_as_it_did(memory, name):
    expected = EXPECTED[name]
    if name.startswith("hidden"):
        assert memory.widen and memory.metric is None and memory.stored.all()
        assert_recalls_as_a_new_memory(memory, expected["probes"])
        # That release had only the pruned search.
        memory = copy.deepcopy(memory)
        memory.widen = False
    result = memory.recall(expected["probes"])
    assert torch.equal(result.state, expected["state"])
    assert torch.equal(result.pattern, expected["pattern"])
    torch.testing.assert_close(result.distance, expected["distance"])
    assert torch.equal(memory(expected["probes"]), expected["output"])
    assert memory.connections == expected["connections"]


def assert_recalls_as_a_new_memory(memory, probes):
    new = ham.store(memory.patterns, targets=memory.targets, hidden=True)
    assert all(map(torch.equal, memory.nearest(probes, 2), new.nearest(probes, 2)))
    assert torch.equal(memory.recall(probes).pattern, new.recall(probes).pattern)


def assert_keeps_names_and_settings(memory, name):
    assert memory.names == EXPECTED[name]["names"]
    assert memory.settings.keys() == EXPECTED[name]["settings"].keys()
    for key, value in EXPECTED[name]["settings"].items():
        same = torch.equal if torch.is_tensor(value) else lambda new, old: new == old
        assert same(memory.settings[key], value)


@pytest.mark.parametrize("name", MEMORIES)
def test_files(name):
    memory = ham.load(FIXTURES / f"{name}.safetensors")
    assert_recalls_as_it_did(memory, name)
    assert_keeps_names_and_settings(memory, name)
    if name not in ("compact", "trainable"):
        assert torch.equal(memory.patterns, EXPECTED[name]["patterns"])


@pytest.mark.parametrize("name", MEMORIES)
def test_state_dicts(name):
    layers = {
        "compact": lambda: ham.CompactLayer(SIZE),
        "trainable": lambda: ham.CompactLayer(SIZE, trainable=True),
        "quadratic": lambda: ham.QuadraticLayer(SIZE),
        "keyed": lambda: ham.HebbianLayer(SIZE, 1, bias=True),
    }
    if name.startswith("hidden"):
        memory = ham.HiddenMemory(SIZE)
    else:
        layer = layers.get(name, lambda: ham.HebbianLayer(SIZE, bias=True))()
        memory = ham.AssociativeMemory(layer)
    memory.load_state_dict(torch.load(FIXTURES / "state-dicts.pt")[name])
    assert_recalls_as_it_did(memory, name)
    assert torch.equal(memory.patterns.flatten(1), EXPECTED[name]["patterns"].flatten(1))


@pytest.mark.parametrize("name", MEMORIES)
def test_pickled_memories(name, pickled, tmp_path):
    memory = pickled["memories"][name]
    ham.save(memory, tmp_path / "m")
    for opened in (memory, ham.load(tmp_path / "m")):
        assert_recalls_as_it_did(opened, name)
        assert_keeps_names_and_settings(opened, name)


def test_pickled_models_results_and_wirings(pickled):
    rows, models = EXPECTED["models"]["input"], pickled["models"]
    models["averaged"].update_parameters(models["model"])
    for name, model in models.items():
        output = model(rows, rows, rows)[0] if "attention" in name else model(rows)
        torch.testing.assert_close(output, EXPECTED["models"][name])
    assert torch.equal(pickled["result"].pattern, EXPECTED["dense"]["pattern"])
    assert pickled["wiring"] == ham.Wiring(fan_out=3)


def test_a_pickled_storage_error():
    error = pickle.loads(
        b"\x80\x04\x95H\x00\x00\x00\x00\x00\x00\x00\x8c\x18hamtorch.storing.request\x94\x8c\x0c"
        b"StorageError\x94\x93\x94\x8c\x01x\x94\x85\x94R\x94}\x94\x8c\x08patterns\x94K\x01\x85\x94sb."
    )
    assert (type(error), str(error), error.patterns) == (ham.StorageError, "x", (1,))


def test_pickled_searches_and_comparisons():
    results = torch.load(FIXTURES / "results.pt", weights_only=False)
    assert (results["sized"].fan_in, results["budgeted"].connections) == (2, 19)
    assert results["sized"].memory.stored.all() and results["budgeted"].memory.stored.all()
    comparison = results["comparison"]
    assert comparison.runs["clean"].connections == 96 and "100.0%" in comparison.table()


@pytest.mark.parametrize("name", ["delta", "margin", "recall", "recall-compact"])
def test_checkpoints_resume_to_their_result(name):
    path, expected = FIXTURES / f"{name}.ckpt", EXPECTED["checkpoints"]
    callbacks = {"delta": [], "margin": [training.GradualPruning(4, 16, 2)]}
    module = training.MemoryModule.load_from_checkpoint(path)
    trainer = lightning.Trainer(
        max_epochs=6,
        callbacks=callbacks.get(name, [training.Rewiring(70, every=4)]),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = training.PatternData(expected["patterns"], flips=int(name == "delta"), batches=4)
    trainer.fit(module, data, ckpt_path=path)
    torch.testing.assert_close(module.layer(torch.eye(SIZE)), expected[name], atol=0.01, rtol=0.01)


@pytest.mark.filterwarnings("error:.* is damaged")
def test_an_unfinished_comparison_resumes_to_its_result(tmp_path):
    runs = ham.resume_comparison(shutil.copytree(FIXTURES / "comparison", tmp_path / "old")).runs
    for name, curves in json.loads((FIXTURES / "comparison-curves.json").read_text()).items():
        for tag in ("recall/one_step", "connections", "generalization/settled"):
            means = [point[0] for point in runs[name].curves[tag].values()]
            assert means == pytest.approx(curves[tag], abs=0.13), (name, tag)
