"""Device placement, on a stand-in: each job must give there what it gives on the CPU."""

import copy
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

import hamtorch as ham
from hamtorch import multilevel, training
from hamtorch.storing.stages.margin import MarginTraining
from hamtorch.storing.stages.network import NetworkTraining
from tests.stand_in import StandIn

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|many workers|`val_dataloader`)")


def seeded():
    return torch.Generator().manual_seed(0)


BINARY = ham.random_patterns(3, 24, generator=seeded())
GREY = ham.random_patterns(2, 24, (0, 1, 2), generator=seeded())
JOBS, NEED_FLOAT64 = {}, {"hidden"}


def job(function):
    """A job takes a function that puts its input on the device, and returns what to compare."""
    JOBS[function.__name__] = function
    return function


def plot(memory):
    for draw in (ham.plots.weights, ham.plots.wiring, ham.plots.patterns):
        draw(memory)
    for draw in (ham.plots.before_and_after, ham.plots.trajectory):
        draw(memory, memory.patterns)


@job
def patterns(there):
    grey = there(GREY)
    drawn = ham.random_patterns(2, 5, generator=seeded())
    return drawn, ham.corrupt(grey, 9, generator=seeded()), ham.quantize(grey / 3, 2)


@job
def layers(there):
    found = []
    for prior in ("hebb", "covariance", "storkey", "projection"):
        layer = ham.HebbianLayer.from_patterns(there(BINARY), prior=prior, density=0.8)
        found.append(layer.prune(fan_in=9).reset_to_random(generator=seeded()).connections)
    found.append(ham.QuadraticLayer.from_patterns(there(BINARY), fan_in=9)(there(BINARY)))
    found.append(ham.CompactLayer.from_patterns(there(BINARY), fan_in=9)(there(BINARY)))
    return found


@job
def recall(there):
    found = []
    for stored in map(there, (BINARY, GREY)):
        dense = ham.AssociativeMemory.from_patterns(stored, prior="projection")
        probes = ham.corrupt(stored, 1, generator=seeded())
        known = there(torch.arange(24, device="cpu") > 3)
        for memory in (dense, dense.compact(8)):
            found += [memory(probes), memory.energy(stored), memory.recall(probes).state]
            found.append(memory.recall(probes, asynchronous=True, generator=seeded()).state)
            found.append(memory.recall(stored, known=known).state)
            found.append(ham.measure_recall(memory, flips=1, probes=6).mean)
    return found


@job
def a_threshold_left_on_the_cpu(there):
    layer = ham.HebbianLayer.from_patterns(there(BINARY))
    memory = ham.AssociativeMemory(layer, ham.MultilevelThreshold(device="cpu"))
    return (
        memory(there(BINARY)),
        memory.recall(there(BINARY)).state,
        memory.compact()(there(BINARY)),
    )


@job
def moved_from_the_cpu(there):
    memories = ham.store(100 * GREY, hidden=False), multilevel.store(GREY[:, :6]).memory.float()
    return [there(each).recall(there(each.patterns)).state for each in memories]


@job
def spreading(there):
    memory = ham.AssociativeMemory.from_patterns(there(BINARY))
    known = there(torch.arange(24, device="cpu") > 9)
    orders = ("confident", "nearest", list(range(24)))
    found = [multilevel.spread(memory, there(BINARY), known, order) for order in orders]
    return found, multilevel.find_seeds(memory)


@job
def multilevel_storage(there):
    found = [multilevel.store(there(GREY[:, :6]), method=each) for each in ("solver", "normalised")]
    sets = multilevel.distinct_patterns(4, 3, there(GREY[0].unique()), generator=seeded())
    return [each.stored for each in found], sets, multilevel.sweep(4, 3, 4, trials=5)[0].ceiling


@job
def lightning_loader(there):
    found, images = [], there(BINARY > 0).view(3, 4, 6)
    for rule in (training.DeltaRule(), training.MarginRule(steps=3)):
        module = training.MemoryModule(
            there(ham.HebbianLayer(24, bias=True, generator=seeded())), rule=rule
        )
        callbacks = [
            training.RecallCurves([1]),
            training.GradualPruning(9, 2),
            training.MemoryPictures(),
        ]
        trainer = stand_in_trainer(
            images.device, max_epochs=2, callbacks=callbacks, enable_progress_bar=False
        )
        # A real DataLoader draws its seed on the default device, whatever it is.
        trainer.fit(module, DataLoader(images, 3), DataLoader(images, 3))
        found.append(module.layer.weight)
    return found


@job
def learned_memories(there):
    found, rows = [], there(torch.randn(90, 6, generator=seeded(), device="cpu"))
    for options in ({"heads": 2}, {"top": 1, "fan_in": 3}, {"top": 1}):
        layer = ham.MemoryLayer.from_patterns(rows, rows.sign(), slots=70, **options)
        layer(rows + 0.1).square().sum().backward()
        layer.write(rows[:9].flip(1), rows[:9])
        found += [layer(rows + 0.1), layer.usage]
    pooling = ham.MemoryPooling(6, device=rows.device, generator=seeded())
    is_real = rows[:, 0] > 0
    return found, pooling(rows, is_real), ham.associate(rows, rows, top=1, mask=is_real)


@job
def store(there):
    memory = ham.store(there(BINARY), fan_in=12, bits=4, hidden=False, logdir="logs")
    ham.save(memory, "memory")
    return there(ham.load("memory")).recall(there(BINARY)).state, memory.recall(there(BINARY)).state


@job
def store_pairs_and_levels(there):
    pairs = ham.store(there(BINARY), targets=there(BINARY[:, :5] > 0), hidden=False)
    grey = ham.store(there(GREY / 3), levels=3, hidden=False)
    return pairs.recall(there(BINARY)).state, grey.recall(there(GREY / 3)).state


@job
def store_on_a_budget(there):
    wiring = ham.Wiring(
        symmetric=True, allowed=there(BINARY[0, :, None] * BINARY[0] > -2), weight_noise=0.01
    )
    memory = ham.store(
        there(BINARY), connections=200, wiring=wiring, bits=4, damage=ham.damage.changed(0.1)
    )
    return memory.recall(there(BINARY)).state


@job
def hidden(there):
    found = []
    for stored in (there(BINARY), there(GREY).view(2, 4, 6), there(GREY / 7 + BINARY[:2] / 3)):
        memory = ham.store(stored, hidden=True, fan_in=12)
        known = there(torch.arange(24, device="cpu") > 3)
        found += [*memory.recall(stored), memory.recall(stored, known=known).state, memory(stored)]
        found += [memory.trajectory(stored[0]), ham.measure_recall(memory, flips=1, probes=6).mean]
        ham.save(ham.store(start=memory, forget=[0]), "memory")
        found.append(there(ham.load("memory")).patterns)
    plot(memory)
    return found


@job
def dynamics(there):
    memory = ham.AssociativeMemory.from_patterns(stored := there(BINARY))
    heated = memory.recall(stored, 2, asynchronous=True, temperature=0.1, generator=seeded())
    damages = ham.damage.changed(0.1), ham.damage.square(2), ham.damage.gaussian(0.2)
    probes = [
        ham.corrupt(stored.view(3, 4, 6), damage=each, generator=seeded()) for each in damages
    ]
    return *heated, memory.trajectory(stored[0]), probes, hash(str(ham.attractors(memory)))


@job
def trainable_compact(there):
    linear = torch.nn.Linear(24, 3, bias=False, device="cpu")
    linear.weight.data = BINARY * torch.arange(24, device="cpu")
    layer = ham.HebbianLayer.from_linear(there(linear), fan_in=5).compact(trainable=True)
    layer(there(BINARY)).square().sum().backward()
    return layer.weights.grad, layer.dense()(there(BINARY)), layer.compact(4)(there(BINARY))


@job
def exports_and_plots(there):
    memory = ham.AssociativeMemory.from_patterns(there(BINARY).view(3, 4, 6)).compact()
    ham.export_csv(memory, "csv")
    ham.export_verilog(memory, "verilog")
    ham.export_nir(memory, "memory.nir")
    plot(memory)
    return [hash(Path("verilog/memory.v").read_text())]


@job
def network_for_a_chip(there):
    linear = torch.nn.Linear(24, 3, bias=False, device="cpu")
    linear.weight.data = BINARY * torch.arange(24, device="cpu")
    sign, norm = ham.MultilevelThreshold(device="cpu"), torch.nn.BatchNorm1d(3, device="cpu")
    model = ham.sparsify(there(torch.nn.Sequential(sign, linear, norm, sign)), fan_in=9, bits=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rewirer = ham.Rewirer(model, optimizer, 1, wiring=ham.Wiring(signs=BINARY[0]))
    model.eval()(there(BINARY)).sum().backward()
    optimizer.step()
    rewirer.step()
    ham.export_csv(model, "csv")
    ham.export_nir(model, "network.nir", target="sinabs")
    ham.export_onnx(model, "network.onnx")
    return [hash(path.read_text()) for path in ham.export_verilog(model, "verilog")]


@job
def compare(there):
    regimes, device = ["random-noisy"], there(BINARY).device
    found = ham.compare(12, 2, fan_in=6, epochs=1, networks=2, regimes=regimes, device=device)
    return found.share("random-noisy", "recall/one_step").mean


@job
def simulate(there):
    return ham.simulate(20, 3, 2, trials=50, device=there(BINARY).device).recall


def stand_in_trainer(device, **options):
    """Lightning moves everything to `device`, without asking for its hardware."""
    options |= {"accelerator": "cpu", "devices": 1, "strategy": SingleDeviceStrategy(device)}
    return lightning.Trainer(**options)


@cache
def on_the_cpu(name):
    return JOBS[name](copy.deepcopy)


@pytest.mark.parametrize(
    ("name", "data", "default"),
    [
        *((name, "mps", None) for name in JOBS),
        *((name, "cpu", "cuda") for name in JOBS),
        *((name, "cuda", "cuda") for name in ("hidden", "recall", "a_threshold_left_on_the_cpu")),
    ],
)
def test_a_job_gives_the_same_elsewhere(name, data, default, tmp_path, monkeypatch):
    if data == "mps" and name in NEED_FLOAT64:
        with (
            StandIn("mps"),
            pytest.raises(ValueError, match="need float64, which Apple's GPUs lack"),
        ):
            JOBS[name](lambda each: each.to("mps"))
        return
    monkeypatch.chdir(tmp_path)
    # Placement shows in a few steps, and each costs ten times as much on the stand-in.
    monkeypatch.setattr(MarginTraining, "steps", 10)
    monkeypatch.setattr(
        "hamtorch.storing.plans.NetworkTraining", lambda *_, **__: NetworkTraining(20)
    )
    expected = on_the_cpu(name)
    (tmp_path / "there").mkdir()
    monkeypatch.chdir(tmp_path / "there")

    def trainer(accelerator, **options):
        return stand_in_trainer(
            torch.device("cpu" if accelerator == "cpu" else f"{accelerator}:0"), **options
        )

    monkeypatch.setattr("hamtorch.training.fitting.Trainer", trainer)
    monkeypatch.setattr(
        "lightning.pytorch.accelerators.CPUAccelerator.setup_device", lambda *_: None
    )
    with (
        StandIn(default or data, deterministic=True),
        torch.device(default) if default else nullcontext(),
    ):
        found = JOBS[name](lambda each: copy.deepcopy(each).to(data))
        found = tree_map_only(torch.Tensor, lambda each: each.cpu(), found)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda there: there + BINARY, "both mps:0 and the CPU"),
        (lambda there: BINARY[there[0, :1].long()], "both mps:0 and the CPU"),
        (lambda there: there.T.numpy(), "to numpy"),
        (lambda there: there.double(), "no float64"),
        (lambda there: torch.rand(2, generator=seeded()), "a CPU generator"),
    ],
)
def test_the_stand_in_refuses_what_a_gpu_would(mistake, cause):
    with StandIn("mps"), torch.device("mps"), pytest.raises((RuntimeError, TypeError), match=cause):
        mistake(BINARY.to("mps"))
