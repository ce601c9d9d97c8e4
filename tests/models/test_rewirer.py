import copy
import gc
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hamtorch as ham
from hamtorch import training

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def network(density=0.4):
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(24, 5)
    return ham.sparsify(nn.Sequential(*layers).double(), density, fresh=True)


def batch(step):
    inputs = torch.randn(8, 4, 4, 4, generator=torch.Generator().manual_seed(step)).double()
    return inputs, inputs.flatten(1)[:, 20:25]


def train(model, optimizer, rewirer, steps, pieces=1, share=slice(None)):
    for step in steps:
        optimizer.zero_grad()
        chunks = (tensor[share].chunk(pieces) for tensor in batch(step))
        for inputs, targets in zip(*chunks, strict=True):
            ((model(inputs) - targets).square().mean() / pieces).backward()
        optimizer.step()
        if rewirer is not None:
            rewirer.step()


def started(model, **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    return model, optimizer, ham.Rewirer(model, optimizer, 24, every=3, **options)


def same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=0)


def test_one_round_worked_by_hand():
    weight = torch.tensor([[4.0, 0.1, 3, 2, 0, 0, 0]])
    layer = ham.HebbianLayer.from_weight(weight).compact(trainable=True)
    optimizer = torch.optim.Adam(layer.parameters(), 0)
    rewirer = ham.Rewirer(layer, optimizer, 100, every=2)
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.tensor([1.0, 1, 2, 5, 3, -6, 0])).backward()
        optimizer.step()
        rewirer.step()
    # One of four goes: the weakest, for the absent input that is largest.
    assert layer.sources.tolist() == [0, 2, 3, 5] and layer.weights.tolist() == [4, 3, 2, 0]
    state = optimizer.state[layer.weights]
    torch.testing.assert_close(state["exp_avg"], 0.19 * torch.tensor([1.0, 2, 5, 0]))
    torch.testing.assert_close(state["exp_avg_sq"], 0.001999 * torch.tensor([1.0, 4, 25, 10]))


@pytest.mark.parametrize(("make", "kept"), [(torch.optim.Adam, [1]), (torch.optim.SGD, [0])])
def test_second_moments_expose_a_large_weight_that_does_nothing(make, kept):
    layer = ham.HebbianLayer.from_weight([[9.0, 1]]).compact(trainable=True)
    optimizer = make(layer.parameters())
    rewirer = ham.Rewirer(layer, optimizer, 1, connections=1)
    layer(torch.tensor([0.0, 1])).backward()
    optimizer.step()
    rewirer.step()
    assert layer.sources.tolist() == kept


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_it_finds_the_inputs_that_matter(make, masked):
    layer = ham.CompactLayer(60, 4, fan_in=6, trainable=True)
    layer = layer.dense() if masked else layer
    optimizer = make(layer.parameters(), 0.05)
    rewirer = ham.Rewirer(layer, optimizer, 200, every=5)
    for inputs in torch.randn(200, 64, 60):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            (layer(inputs) - inputs[:, 10:14]).square().mean().backward()
        optimizer.step()
        rewirer.step()
        assert layer.connections == 24
    assert layer.linear_weight().argmax(1).tolist() == [10, 11, 12, 13]
    assert not layer._forward_hooks


@settings(max_examples=12)
@given(st.integers(2, 99), st.integers(1, 9), st.integers(1, 4), st.integers(1, 20))
def test_limits_hold_however_early_the_run_ends(connections, fan_in, fan_out, steps):
    allowed = torch.rand(5, 24, generator=torch.Generator().manual_seed(steps)) < 0.6
    wiring = {"0": ham.Wiring(fan_out), "3": ham.Wiring(fan_out, allowed=allowed)}
    limits = {"connections": connections, "fan_in": fan_in, "wiring": wiring}
    model, optimizer, rewirer = started(network(), **limits)
    train(model, optimizer, rewirer, range(steps))
    rewirer.finish()
    assert model[0].connections + model[3].connections <= connections
    assert not model[3].linear_weight()[~allowed].any()
    for layer in model[::3]:
        assert layer.fan_ins().max() <= fan_in and (layer.sources.bincount() <= fan_out).all()


@pytest.mark.parametrize("kind", ["compact", "masked", "rounding"])
def test_signs_hold_after_every_step_and_the_rest_is_learnt(kind):
    bits = 5 if kind == "rounding" else None
    layer = ham.sparsify(nn.Sequential(nn.Linear(30, 2)), fan_in=5, fresh=True, bits=bits)[0]
    layer = layer.dense() if kind == "masked" else layer
    signs, wanted = torch.tensor([1, -1, 0]).repeat(10), torch.zeros(2, 30)
    wanted[0, :3], wanted[1, :3] = 1, -1
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    rewirer = ham.Rewirer(layer, optimizer, 200, wiring=ham.Wiring(signs=signs), every=5)
    for inputs in torch.randn(200, 256, 30):
        optimizer.zero_grad()
        (layer(inputs) - inputs @ wanted.T).square().mean().backward()
        optimizer.step()
        schedule.step()
        rewirer.step()
        assert (layer.linear_weight() * signs >= 0).all()
    best = wanted * (wanted * signs >= 0)
    torch.testing.assert_close(layer.linear_weight(), best, atol=0.2, rtol=0)


@pytest.mark.parametrize("fan_in", [None, 5])
def test_forbidden_connections_move_to_allowed_places(fan_in):
    layer = ham.CompactLayer(200, 20, fan_in=5, trainable=True)
    allowed = (torch.arange(200) - 10 * torch.arange(20)[:, None]) % 200 < 12
    before = layer.linear_weight().detach()
    optimizer = torch.optim.Adam(layer.parameters())
    ham.Rewirer(layer, optimizer, 100, fan_in=fan_in, wiring=ham.Wiring(allowed=allowed)).step()
    connections = layer.connection_list()
    assert layer.connections == 100 and allowed[connections.targets(), connections.sources].all()
    assert torch.equal(layer.linear_weight(), before * allowed) and connections.counts.min() > 0


def test_a_frozen_layer_loses_its_wrong_signs_and_no_gain_turns_them_round():
    frozen = ham.HebbianLayer.from_weight([[1.0, -1, 1], [1, 1, -1]]).compact(1)
    signed, free = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    model = nn.Sequential(nn.Sequential(frozen), nn.Dropout(), signed, ham.HebbianLayer(2), free)
    signed.weight.data[0] = free.weight.data[0] = -1
    optimizer = torch.optim.Adam(model.parameters())
    ham.Rewirer(model, optimizer, 9, wiring={"0.0": ham.Wiring(signs=[1, 1, 1])}).step()
    assert frozen.linear_weight().sign().tolist() == [[1, 0, 1], [1, 1, 0]]
    assert signed.weight.tolist() == [0, 1] and free.weight.tolist() == [-1, 1]


def test_a_round_passes_over_a_candidate_that_would_take_the_wrong_sign():
    weight = torch.tensor([[4.0, 0.1, 3, -2, 0, 0, 0]])
    layer = ham.HebbianLayer.from_weight(weight, bias=torch.ones(1), centre=torch.ones(7))
    layer = layer.compact(trainable=True)
    optimizer = torch.optim.Adam(layer.parameters(), 0)
    wiring = ham.Wiring(signs=[1, 0, 1, 1, -1, -1, 0])
    rewirer = ham.Rewirer(layer, optimizer, 100, every=2, wiring=wiring)
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.tensor([1.0, 1, 2, 5, 3, -6, 0])).backward()
        optimizer.step()
        rewirer.step()
    # The negative weight goes into the bias. Input 5 has the largest gradient, but would rise.
    assert layer.sources.tolist() == [0, 1, 2, 4] and layer.bias.tolist() == [-1]


def test_the_budget_falls_to_what_sparsify_would_give_and_skipped_layers_stay():
    model, optimizer, rewirer = started(network(), density=0.1)
    counts = []
    for step in range(24):
        train(model, optimizer, rewirer, [step])
        counts.append([layer.connections for layer in model[::3]])
    assert counts == sorted(counts, reverse=True) and counts[3] != counts[-1]
    assert counts[-1] == [layer.connections for layer in network(0.1)[::3]]
    model, optimizer, rewirer = started(network(), skip="0")
    train(model, optimizer, rewirer, range(9))
    assert torch.equal(model[0].sources, network()[0].sources)
    assert not torch.equal(model[3].sources, network()[3].sources)


@pytest.mark.parametrize("stop", [0, 1, 5, 6, 20])
def test_it_resumes_exactly(stop):
    whole, first, second = (started(network(), density=0.2) for _ in range(3))
    train(*whole, range(24))
    train(*first, range(stop))
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(*second, range(stop, 24))
    same(second[0], whole[0])


def test_accumulated_and_compiled_steps_choose_as_plain_ones_do():
    whole, accumulated, compiled = (started(network()) for _ in range(3))
    train(*whole, range(7))
    train(*accumulated, range(7), pieces=4)
    torch.compiler.reset()
    train(torch.compile(compiled[0], backend="eager", fullgraph=True), *compiled[1:], range(7))
    assert not torch.equal(whole[0][0].sources, network()[0].sources)
    same(accumulated[0], whole[0], 1e-9)
    same(compiled[0], whole[0], 1e-9)


def test_a_round_without_usable_gradients_swaps_nothing():
    model, optimizer, rewirer = started(network())
    train(model, optimizer, rewirer, range(2))
    (model(batch(0)[0]).sum() * torch.inf).backward()
    rewirer.step()
    with pytest.warns(UserWarning, match="nothing is regrown"):
        for _ in range(3):
            rewirer.step()
    assert all(torch.equal(model[index].sources, network()[index].sources) for index in (0, 3))


def test_a_copy_holds_no_optimiser_and_an_abandoned_model_no_hook():
    model, optimizer, rewirer = started(network())
    train(model, optimizer, rewirer, range(2))
    assert b"Adam" not in pickle.dumps(model)
    assert torch.equal(copy.deepcopy(model)(batch(0)[0]), model(batch(0)[0]))
    del rewirer
    assert not model[0]._forward_hooks


def test_a_layer_far_too_large_to_be_dense_is_rewired():
    layer = ham.CompactLayer(200_000, 200_000, fan_in=1, trainable=True)
    optimizer, before = torch.optim.SGD(layer.parameters()), layer.sources.clone()
    rewirer = ham.Rewirer(layer, optimizer, 100, every=2)
    for inputs in torch.randn(2, 2, 200_000):
        layer(inputs).square().sum().backward()
        rewirer.step()
    assert layer.connections == 200_000 and not torch.equal(layer.sources, before)


def test_a_frozen_layer_is_pruned_but_not_rewired():
    model = network()
    model[0].requires_grad_(False)
    before = model[0].weight.clone()
    optimizer = torch.optim.Adam(model[3].parameters())
    train(model, optimizer, ham.Rewirer(model, optimizer, 24, density=0.1, every=3), range(24))
    after = model[0].weight.clone()
    assert after.count_nonzero() == network(0.1)[0].connections
    assert torch.equal(after[after != 0], before[after != 0])


def test_mistakes_are_named(mlp):
    optimizer = torch.optim.Adam(mlp.parameters())
    ham.sparsify(mlp, 0.1)
    with pytest.raises(ValueError, match="make the optimiser after"):
        ham.Rewirer(mlp, optimizer, 10)
    with pytest.raises(ValueError, match="LBFGS cannot follow"):
        ham.Rewirer(mlp, torch.optim.LBFGS(mlp.parameters()), 10)
    for wiring, cause in [
        (ham.Wiring(allowed=torch.ones(48, 64)), "'2', allowed=.*map the layers' names"),
        ({"0": ham.Wiring(signs=[1, -1])}, "each of the 64 inputs"),
        ({"1": ham.Wiring()}, "not a layer of ours that this optimiser trains"),
        (ham.Wiring(symmetric=True), "symmetric"),
        (ham.Wiring(weight_noise=0.1), "weight_noise"),
        (8, "must be a hamtorch.Wiring"),
    ]:
        with pytest.raises(ValueError, match=cause):
            started(mlp, wiring=wiring)
    with pytest.raises(ValueError, match="other layers"):
        started(mlp)[2].load_state_dict({"step": 1, "initial": {"head": {}}})


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def training_step(self, pair):
        return (self.model(pair[0]) - pair[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def fit(callbacks, epochs, checkpoint=None, **options):
    """Train on the same twelve steps' batches in each epoch, as halves that are accumulated."""
    data = TensorDataset(*map(torch.cat, zip(*map(batch, range(12)), strict=True)))
    has_checkpoints = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = QUIET | {"logger": False, "enable_checkpointing": has_checkpoints} | options
    trainer = lightning.Trainer(
        max_epochs=epochs, callbacks=callbacks, accumulate_grad_batches=2, **options
    )
    trainer.fit(module := Regression(), DataLoader(data, 4), ckpt_path=checkpoint)
    return module.model


@pytest.mark.filterwarnings("ignore")
def test_the_callback_does_what_a_loop_does_and_resumes(tmp_path):
    loop = started(network(), density=0.2)
    train(*loop, [*range(12)] * 2)
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit([training.Rewiring(density=0.2, every=3), saving], 2)
    same(whole, loop[0], 1e-9)
    same(fit([training.Rewiring(density=0.2, every=3)], 2, tmp_path / "epoch=0.ckpt"), whole)


@pytest.mark.filterwarnings("ignore")
def test_the_callback_takes_a_wiring():
    wiring = {"model.3": ham.Wiring(2, signs=[1, -1] * 12)}
    model = fit([training.Rewiring(wiring=wiring)], 1)
    assert wiring["model.3"].breaches(network()[3].connection_list(), 24) == ["fan_out", "signs"]
    assert wiring["model.3"].breaches(model[3].connection_list(), 24) == []
    with pytest.raises(ValueError, match="in the Wiring"):
        training.Rewiring(wiring=wiring, fan_out=3)


def test_a_run_that_stops_short_of_its_budget_says_so():
    with pytest.warns(UserWarning, match="pruned at once"):
        model = fit([training.Rewiring(40, steps=500)], 1)
    assert ham.summary(model).connections == 40


@pytest.mark.filterwarnings("ignore")
def test_the_other_callbacks_find_an_ordinary_modules_layers(tmp_path, events):
    logger = TensorBoardLogger(tmp_path)
    model = fit([training.GradualPruning(3, 8, 2), training.MemoryPictures()], 1, logger=logger)
    assert [layer.fan_ins().max() for layer in model[::3]] == [3, 3]
    tags = events(logger.log_dir).Tags()
    assert set(tags["images"]) == {"mask/model.0", "mask/model.3"}
    assert set(tags["histograms"]) == {"weights/model.0", "weights/model.3"}


@pytest.mark.filterwarnings("ignore")
def test_tensorboard_shows_connections_turnover_dead_neurons_and_fields(tmp_path, events):
    class Silence(lightning.Callback):
        """At the fourth step, cut the first channel off from the head, and add one connection."""

        def on_train_batch_end(self, trainer, module, outputs, pair, index):
            head = module.model[3]
            if index == 7:
                old = head.feature_connections()
                absent = int((head.linear_weight()[0, 4:] == 0).nonzero()[0]) + 4
                head.rewire(old.select(old.sources >= 4).added([0], [absent]), trainer.optimizers)

    logger = TensorBoardLogger(tmp_path)
    model = fit([Silence(), training.WiringPictures(every=4)], 1, logger=logger)
    run, count = events(logger.log_dir), model[3].connections

    def curve(tag):
        return {event.step: event.value for event in run.Scalars(tag)}

    assert curve("connections/model.3") == {
        0: network()[3].connections,
        4: count,
        8: count,
        12: count,
    }
    assert curve("turnover/model.3") == pytest.approx({0: 0, 4: 1 / count, 8: 0, 12: 0})
    assert curve("dead_neurons/model.0") == {0: 0, 4: 0, 8: 1, 12: 1}
    assert [event.step for event in run.Images("receptive_fields")] == [0, 12]


def test_two_processes_keep_one_wiring_and_sharding_works_or_is_refused(tmp_path):
    # This goes first, so that the two processes find the kernels compiled.
    train(*(alone := started(network(), density=0.2)), range(24))
    root = str(Path(ham.__file__).parents[1])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": root}
    program = [sys.executable, __file__, (tmp_path / "meeting").as_uri()]
    ranks = [subprocess.Popen([*program, rank], env=environment, cwd=tmp_path) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    first, second = (ham.load(tmp_path / rank, into=network()) for rank in "01")
    same(first, second)
    same(first, alone[0], 1e-9)


def in_each_process(meeting, rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    half = slice(4 * rank, 4 * rank + 4)
    # The rewirer is not told of the wrapper.
    model, optimizer, rewirer = started(network(), density=0.2)
    train(nn.parallel.DistributedDataParallel(model), optimizer, rewirer, range(24), share=half)
    ham.save(model, str(rank))

    # The same again, resumed into a model that is already wrapped, with sharded optimiser state.
    def wrapped():
        wrapper = nn.parallel.DistributedDataParallel(network())
        optimizer = ZeroRedundancyOptimizer(wrapper.parameters(), torch.optim.Adam, lr=0.02)
        return wrapper, optimizer, ham.Rewirer(wrapper, optimizer, 24, density=0.2, every=3)

    train(*(first := wrapped()), range(7), share=half)
    second = wrapped()
    second[0].load_state_dict(first[0].state_dict())
    second[1].optim.load_state_dict(first[1].optim.state_dict())
    second[2].load_state_dict(first[2].state_dict())
    train(*second, range(7, 24), share=half)
    same(second[0].module, model, 1e-9)

    plain, sharded = network(), network()
    for module in (sharded[0], sharded[3], sharded):
        fully_shard(module)
    for model, rows in ((plain, slice(None)), (sharded, half)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, None, range(3), share=rows)
    torch.testing.assert_close(sharded[3].weights.full_tensor(), plain[3].weights)
    masked = fully_shard(ham.HebbianLayer(64, 64))
    masked(torch.ones(9, 64)).sum().backward()
    for call in (
        lambda: masked.prune(fan_in=2),
        masked.compact,
        lambda: started(sharded),
        lambda: ham.densify(sharded),
        lambda: ham.save(sharded, "sharded"),
        lambda: ham.sparsify(fully_shard(nn.Sequential(nn.Linear(8, 8))), 0.5),
    ):
        with pytest.raises(ValueError, match="sharded"):
            call()


if __name__ == "__main__":
    in_each_process(sys.argv[1], int(sys.argv[2]))
    # A wrapper keeps gloo's threads alive, which can abort the process as it exits.
    gc.collect()
    torch.distributed.destroy_process_group()
