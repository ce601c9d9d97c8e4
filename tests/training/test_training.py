import copy
import gc
import logging
import signal

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision

import hamtorch as ham
from hamtorch.training import (
    AtomicCheckpointIO,
    DeltaRule,
    GradualPruning,
    MarginRule,
    MemoryModule,
    MemoryPictures,
    PatternData,
    RecallCurves,
)
from hamtorch.training.fitting import fit

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|`val_dataloader`)")


@pytest.mark.parametrize("derivative", [False, True])
@pytest.mark.parametrize(("count", "bias"), [(4, False), (7, True), (14, True)])
def test_the_delta_rule_is_the_thesis_update_after_each_pattern(
    count, bias, derivative, generator, own_trainer
):
    patterns = ham.random_patterns(count, 12, generator=generator).double()
    layer = ham.HebbianLayer.from_patterns(patterns, min_weight=2, bias=bias)
    layer.reset_to_random(generator=generator)
    data, weight = PatternData(patterns, flips=2), layer.weight.detach().clone()
    offset = torch.zeros(12, dtype=torch.float64)
    for epoch in range(3):
        for probe, target in zip(*data.batch(epoch), strict=True):
            decay = torch.exp(-weight @ probe - offset)
            output = (1 - decay) / (1 + decay)
            error = (target - output) * ((1 - output**2) / 2 if derivative else 1)
            weight += 0.5 * torch.outer(error, probe) * layer.mask
            offset += 0.5 * error * bias
    own_trainer(3).fit(MemoryModule(layer, rule=DeltaRule(derivative)), data)
    assert torch.allclose(layer.weight, weight)


@pytest.mark.parametrize("rule", [DeltaRule(), DeltaRule(derivative=True), MarginRule(steps=5)])
def test_an_ensemble_trains_as_its_networks_would_one_by_one(rule, generator):
    patterns = ham.random_patterns(5, 16, networks=3, generator=generator).double()
    ensemble = ham.HebbianLayer.from_patterns(patterns, fan_in=6, bias=True, ensemble=True)
    singles = [ensemble.select(index) for index in range(3)]
    fit(MemoryModule(ensemble, rule=rule), PatternData(patterns, flips=2), 5)
    for index, layer in enumerate(singles):
        fit(MemoryModule(layer, rule=rule), PatternData(patterns, flips=2, networks=index), 5)
        assert not torch.equal(layer.weight, layer.prior_weight)
        assert torch.allclose(layer.weight, ensemble.weight[index])
        assert torch.allclose(layer.bias, ensemble.bias[index])


@pytest.mark.parametrize("rule", [DeltaRule(), MarginRule(steps=12)])
def test_a_run_resumes_from_its_checkpoint_to_the_same_result(
    rule, generator, tmp_path, own_trainer
):
    patterns = ham.random_patterns(5, 20, networks=4, generator=generator)

    def train(epochs, checkpoint=None, **options):
        layer, curves = ham.HebbianLayer.from_patterns(patterns, ensemble=True), RecallCurves()
        callbacks = [curves, GradualPruning(6, steps=8, every=2), *options.pop("callbacks", [])]
        trainer = own_trainer(
            epochs, callbacks=callbacks, plugins=[AtomicCheckpointIO()], **options
        )
        data = PatternData(patterns, flips=2, batches=2)
        trainer.fit(MemoryModule(layer, rule=rule), data, ckpt_path=checkpoint, weights_only=True)
        return layer.weight, curves.curves

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    weight, curves = train(6, callbacks=[saver], enable_checkpointing=True)
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        resumed_weight, resumed_curves = train(6, tmp_path / "epoch=1.ckpt")
    assert torch.equal(resumed_weight, weight)
    assert resumed_curves == curves


@pytest.mark.parametrize("rule", [DeltaRule(), MarginRule(steps=4)])
def test_mixed_precision_changes_nothing(rule, generator, own_trainer):
    patterns = ham.random_patterns(5, 20, generator=generator)
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    weights = []
    for options in ({}, {"precision": "bf16-mixed"}, {"plugins": [scaled]}):
        layer = ham.HebbianLayer.from_patterns(patterns, fan_in=5)
        trainer = own_trainer(4, **options)
        trainer.fit(MemoryModule(layer, rule=rule), PatternData(patterns))
        weights.append(layer.weight)
        assert trainer.global_step == 4
    assert scaled.scaler is not None
    assert torch.equal(weights[0], weights[1])
    assert torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("rule", [DeltaRule(), MarginRule(steps=40)])
def test_training_repairs_a_pruned_second_order_memory(rule, generator):
    patterns = ham.random_patterns(25, 16, generator=generator)
    layer, curves = ham.QuadraticLayer.from_patterns(patterns, fan_in=12), RecallCurves()
    fit(MemoryModule(layer, rule=rule), PatternData(patterns), 40, [curves])
    recall = curves.curves["recall/one_step"]
    assert recall[0][0] < 0.9 < recall[40][0]


def test_the_margin_loss_and_pruning_serve_a_plain_loop_and_a_short_run(generator):
    patterns = ham.random_patterns(12, 30, generator=generator)
    layer, threshold = (
        ham.HebbianLayer(30, bias=True, generator=generator),
        ham.MultilevelThreshold(),
    )
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        MarginRule().loss(layer, threshold, patterns, patterns).sum().backward()
        optimizer.step()
    assert torch.equal(threshold(layer(patterns)), patterns)
    fit(MemoryModule(layer), PatternData(patterns), 2, [GradualPruning(7)])
    assert layer.mask.sum(1).tolist() == [7] * 30


def test_fifty_rounds_of_pruning_and_training_keep_no_tensors(generator):
    patterns = ham.random_patterns(4, 64, generator=generator)
    layer, held = ham.HebbianLayer.from_patterns(patterns), []
    for fan_in in range(55, 5, -1):
        fit(MemoryModule(layer.prune(fan_in=fan_in), rule=MarginRule()), PatternData(patterns), 1)
        if fan_in in (50, 6):
            gc.collect()
            held.append(sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))
    assert held[1] <= held[0]


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored, so turn it on."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_is_not_a_success_and_settings_come_back(number, raised):
    before = signal.getsignal(signal.SIGINT), logging.getLogger("lightning.pytorch").level
    stop = LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(number))
    with pytest.raises(raised) as caught:
        fit(MemoryModule(ham.HebbianLayer(4)), PatternData(torch.ones(2, 4)), 3, [stop])
    assert raised is KeyboardInterrupt or caught.value.code == 143
    assert (signal.getsignal(signal.SIGINT), logging.getLogger("lightning.pytorch").level) == before


def test_a_failed_save_leaves_the_earlier_checkpoint_whole(tmp_path):
    saver = AtomicCheckpointIO()
    saver.save_checkpoint({"step": 1}, tmp_path / "last.ckpt")
    with pytest.raises(AttributeError):
        saver.save_checkpoint({"step": lambda: 2}, tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt") == {"step": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]


def test_a_gpu_trains_alike(cuda, generator):
    patterns = ham.random_patterns(5, 20, generator=generator)
    here = ham.HebbianLayer.from_patterns(patterns, fan_in=6)
    there = copy.deepcopy(here)
    fit(MemoryModule(here), PatternData(patterns, flips=2), 3)
    fit(MemoryModule(there), PatternData(patterns, flips=2), 3, [RecallCurves()], device=cuda)
    assert torch.allclose(here.weight, there.weight.cpu(), atol=1e-3)


@pytest.mark.filterwarnings("ignore:The number of training batches")
def test_true_bfloat16_trains_and_logs(generator, tmp_path, events, own_trainer):
    patterns = ham.random_patterns(3, 16, generator=generator)
    logger = TensorBoardLogger(tmp_path, name="", version="")
    trainer = own_trainer(2, precision="bf16-true", logger=logger, callbacks=[MemoryPictures()])
    trainer.fit(MemoryModule(ham.HebbianLayer.from_patterns(patterns)), PatternData(patterns))
    assert len(events(tmp_path).Histograms("weights")) == 3


def test_an_ensembles_curves_are_those_of_its_memories(generator):
    patterns = ham.random_patterns(6, 20, networks=12, generator=generator)
    layer = ham.HebbianLayer.from_patterns(patterns, fan_in=10, ensemble=True)
    curves, data = RecallCurves([3], repeats=2), PatternData(patterns)
    fit(MemoryModule(layer, rule=DeltaRule(learning_rate=0)), data, 1, [curves])
    hits = []
    for index, (probes, targets) in enumerate(zip(*data.held_out(3, 2), strict=True)):
        end = ham.AssociativeMemory(layer.select(index)).recall(probes)
        hits.append((end.state == targets).all(1) & end.converged)
    expected = torch.cat(hits).double().mean().item()
    assert 0 < curves.curves["generalization/settled"][3][0] == pytest.approx(expected)
