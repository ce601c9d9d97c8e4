import io
import json
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hamtorch as ham
from hamtorch.training import (
    AtomicCheckpointIO,
    DeltaRule,
    GradualPruning,
    MarginRule,
    MemoryModule,
    PatternData,
    RecallCurves,
    RecallRule,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|many workers|`val_dataloader`)")
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("name", "rule"), [("delta", DeltaRule()), ("margin", MarginRule(steps=12))]
)
def test_a_checkpoint_of_the_first_release_resumes_to_its_result(name, rule, own_trainer):
    expected = json.loads((FIXTURES / "v1-checkpoints.json").read_text())
    patterns, path = torch.tensor(expected["patterns"]).float(), FIXTURES / f"v1-{name}.ckpt"
    layer = ham.HebbianLayer.from_patterns(patterns, bias=True, ensemble=True)
    curves = RecallCurves(flips=[1])
    own_trainer(6, callbacks=[curves, GradualPruning(4, steps=8, every=2)]).fit(
        MemoryModule(layer, rule=rule), PatternData(patterns, flips=1, batches=2), ckpt_path=path
    )
    assert layer.weight.flatten().tolist() == pytest.approx(expected[name]["weight"], abs=1e-3)
    recall = [point[0] for point in curves.curves["recall/one_step"].values()]
    assert recall == pytest.approx(expected[name]["one_step"])
    assert list(curves.curves[rule.loss_tag]) == [1, 2, 3, 4, 5, 6]

    loaded = MemoryModule.load_from_checkpoint(path, layer=layer)
    assert torch.equal(loaded.layer.weight, torch.load(path)["state_dict"]["layer.weight"])
    with pytest.raises(ValueError, match="pass one as layer="):
        MemoryModule.load_from_checkpoint(path)


@pytest.mark.parametrize("kind", ["images", "ensemble", "compact", "quadratic"])
def test_a_checkpoint_alone_rebuilds_its_module(kind, generator, own_trainer, tmp_path):
    patterns = ham.random_patterns(3, 6, networks=2, generator=generator)
    if kind == "images":
        probes = ham.random_patterns(3, 6, (0, 7, 9), generator=generator).view(3, 2, 3)
        rule = MarginRule(np.float32(0.25), np.int8(9), np.float64(0.2))
        module, data = (
            MemoryModule(ham.HebbianLayer(6, bias=True), rule=rule),
            DataLoader(probes, 2),
        )
    elif kind == "ensemble":
        layer = ham.HebbianLayer.from_patterns(probes := patterns.double(), fan_in=2, ensemble=True)
        module, data = MemoryModule(layer, rule=DeltaRule(np.True_)), PatternData(probes)
    elif kind == "compact":
        layer = ham.HebbianLayer.from_patterns(probes := patterns[0]).compact(trainable=True)
        module, data = MemoryModule(layer, rule=RecallRule(steps=5, bits=4)), DataLoader(probes, 3)
    else:
        threshold = ham.MultilevelThreshold(thresholds=[0.5], scale=2, learnable=True)
        module, probes = MemoryModule(ham.QuadraticLayer(6, 2), threshold), patterns[0]
        data = PatternData(probes, probes[:, :2])
    (trainer := own_trainer(1)).fit(module, data)
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    for source in (path, io.BytesIO(path.read_bytes())):
        loaded = MemoryModule.load_from_checkpoint(source)
        assert (repr(loaded), loaded.rule) == (repr(module), module.rule)
        torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
        assert torch.equal(loaded(probes), module(probes))


def test_a_class_of_ones_own_is_asked_for(own_trainer, tmp_path):
    class Own(ham.HebbianLayer):
        pass

    (trainer := own_trainer(1)).fit(MemoryModule(layer := Own(4)), PatternData(torch.ones(1, 4)))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="is a Own, so pass one as layer="):
        MemoryModule.load_from_checkpoint(path)
    assert torch.equal(
        MemoryModule.load_from_checkpoint(path, layer=Own(4)).layer.weight, layer.weight
    )


def test_a_url_is_not_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saver = AtomicCheckpointIO()
    saver.save_checkpoint({"step": 1}, "memory://bucket/a.ckpt")
    saver.save_checkpoint({"step": 2}, (tmp_path / "b.ckpt").as_uri())
    assert saver.load_checkpoint("memory://bucket/a.ckpt") == {"step": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["b.ckpt"]
    fsspec.filesystem("memory").rm("bucket", recursive=True)
