"""Every module behaves like torch's own. A new module joins by adding itself to `MODULES`."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.utils.tensorboard import SummaryWriter

import hamtorch as ham

LEVELS, SIZE = (-3, -1, 1, 3), 20
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
BLANK_GAINS_A_BIAS = pytest.mark.filterwarnings("ignore:loading .*bias")


def pruned(generator, size=SIZE):
    return ham.HebbianLayer(size, size, bias=True, generator=generator).prune(fan_in=6)


def rounding_layer(generator):
    dense = nn.Sequential(ham.densify(pruned(generator)))
    return ham.sparsify(dense, fan_in=6, fresh=True, bits=4, generator=generator)[0]


def patterns_of(generator):
    return ham.random_patterns(3, SIZE, LEVELS, generator=generator)


def dense_memory(generator):
    return ham.AssociativeMemory.from_patterns(patterns_of(generator), prior="covariance", fan_in=9)


def quadratic(generator):
    return ham.QuadraticLayer.from_patterns(patterns_of(generator), fan_in=40)


def keyed_memory(generator):
    keys, values = patterns_of(generator), patterns_of(generator).sign()
    layer = ham.HebbianLayer.from_patterns(keys, targets=values)
    return ham.AssociativeMemory(layer, patterns=keys, targets=values)


def hidden_memory(generator):
    return ham.store(ham.random_patterns(20, SIZE, LEVELS, generator=generator), 6, hidden=True)


def over(layer):
    return lambda **where: ham.AssociativeMemory(layer(SIZE, **where))


def sized(kind, *sizes, **options):
    return lambda **where: kind(*sizes, **options, **where)


class Convolution(nn.Module):
    """A convolution that takes rows as small images."""

    def __init__(self, **options):
        super().__init__()
        self.layer = ham.CompactConv2d(2, 2, 3, padding=1, **options)

    def forward(self, input):
        return self.layer(input.reshape(-1, 2, 2, 5)).reshape(input.shape)


class Pooling(nn.Module):
    """A pooling that takes rows as sets of five items, of which the first is padding."""

    def __init__(self, **options):
        super().__init__()
        self.pooling = ham.MemoryPooling(4, queries=5, beta=9, **options)

    def forward(self, input):
        items = input.unflatten(-1, (5, 4))
        is_real = torch.arange(5, device=input.device).expand(items.shape[:-1]) > 0
        return self.pooling(items, mask=is_real)


def learned(slots, **options):
    """A memory layer that has been written to, and a blank one."""
    blank = sized(ham.MemoryLayer, SIZE, SIZE, slots, **options)

    def build(generator):
        layer = blank(generator=generator)
        layer.write(*torch.randn(2, slots // 2, SIZE, generator=generator))
        return layer

    return build, blank


# For each name: how to build one from a generator, and one from its size alone.
MODULES = {
    "hebbian layer": (pruned, sized(ham.HebbianLayer, SIZE, SIZE)),
    "quadratic layer": (quadratic, sized(ham.QuadraticLayer, SIZE)),
    "8-bit layer": (lambda g: pruned(g).compact(8), sized(ham.CompactLayer, SIZE, SIZE)),
    "trainable layer": (
        lambda g: pruned(g).compact(trainable=True),
        sized(ham.CompactLayer, SIZE, SIZE, trainable=True),
    ),
    "rounding layer": (rounding_layer, sized(ham.CompactLayer, SIZE, SIZE, trainable=True)),
    "random layer": (
        lambda g: ham.CompactLayer(SIZE, SIZE, fan_in=4, trainable=True, generator=g),
        sized(ham.CompactLayer, SIZE, SIZE, trainable=True),
    ),
    "convolution": (lambda g: Convolution(fan_in=9, generator=g), Convolution),
    "threshold": (lambda g: ham.MultilevelThreshold(LEVELS), ham.MultilevelThreshold),
    "learnable threshold": (
        lambda g: ham.MultilevelThreshold(LEVELS, (-2.5, 0.5, 1.5), learnable=True),
        sized(ham.MultilevelThreshold, learnable=True),
    ),
    "dense memory": (dense_memory, over(ham.HebbianLayer)),
    "quadratic memory": (lambda g: ham.AssociativeMemory(quadratic(g)), over(ham.QuadraticLayer)),
    "compact memory": (lambda g: dense_memory(g).compact(), over(ham.CompactLayer)),
    "keyed memory": (keyed_memory, over(ham.HebbianLayer)),
    "hidden memory": (hidden_memory, sized(ham.HiddenMemory, SIZE)),
    "few slots": learned(30, heads=3),
    "many slots": learned(150, top=2),
    "compact slots": learned(150, top=2, heads=2, fan_in=10),
    "pooling": (lambda g: Pooling(generator=g), Pooling),
}
MEMORIES = [name for name in MODULES if name.endswith("memory")]
only_memories = pytest.mark.parametrize("name", MEMORIES)


@pytest.fixture(params=MODULES)
def name(request):
    return request.param


@pytest.fixture
def module(name, generator):
    return MODULES[name][0](generator)


@pytest.fixture
def probes(module, generator):
    levels = getattr(module, "levels", None) if isinstance(module, ham.Memory) else None
    return ham.random_patterns(
        12, SIZE, LEVELS if levels is None else levels.values, generator=generator
    )


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, check_dtype=False)


def train(model, optimizer, probes, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(probes) - probes.flip(-1)).abs().mean().backward()
        optimizer.step()


@BLANK_GAINS_A_BIAS
def test_copies_and_state_dicts_give_the_same(name, module, probes):
    expected, file, blank = module(probes), io.BytesIO(), MODULES[name][1]()
    torch.save(module.state_dict(), file)
    file.seek(0)
    blank.load_state_dict(torch.load(file, weights_only=True), strict=True)
    for other in (blank, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(probes), expected)
        torch.testing.assert_close(other.state_dict(), module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("way", ["argument", "context"])
@BLANK_GAINS_A_BIAS
def test_a_module_built_on_the_meta_device_comes_to_life(way, name, module, probes):
    def on_meta():
        with torch.device("meta" if way == "context" else "cpu"):
            return MODULES[name][1](**({"device": "meta"} if way == "argument" else {}))

    blank, assigned = on_meta(), on_meta()
    assert repr(blank) and all(each.is_meta for each in blank.state_dict().values())
    blank.to_empty(device="cpu")
    assigned.load_state_dict(module.state_dict(), assign=True)
    usual = MODULES[name][1]()
    for key, buffer in blank.named_buffers():
        is_drawn = name == "compact slots" and key.endswith("sources")
        assert is_drawn or "prior" in key or torch.equal(buffer, usual.get_buffer(key))
    blank.load_state_dict(module.state_dict())
    for other in (blank, assigned):
        assert torch.equal(other(probes), module(probes))
    assert module.to("meta")(probes.to("meta")).shape == probes.shape


def test_leading_dimensions_containers_and_vmap(module, probes):
    expected, nested = module(probes).view(3, 4, SIZE), probes.view(3, 4, SIZE)
    same(nn.Sequential(nn.ModuleDict({"own": module})["own"])(nested), expected)
    same(torch.vmap(torch.vmap(module))(nested), expected)
    with torch.inference_mode():
        same(module(nested), expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", ["hebbian layer", "8-bit layer", "trainable layer", "few slots"])
@pytest.mark.parametrize("bias", [True, False])
def test_a_transformer_evaluates_as_it_trains(name, bias, module, generator):
    block = nn.TransformerEncoderLayer(SIZE, 2, SIZE, dropout=0, batch_first=True)
    block.linear1, block.linear2 = module, ham.HebbianLayer(SIZE, SIZE, bias).prune(fan_in=3)
    nn.init.xavier_uniform_(block.linear2.weight, generator=generator)
    words, padding = (
        torch.randn(2, 5, SIZE, generator=generator),
        torch.arange(5) >= torch.tensor([[5], [3]]),
    )
    for model in (block.eval(), nn.TransformerEncoder(block, 2).eval()):
        for mask in (None, padding):
            expected = model(words, src_key_padding_mask=mask)[~padding]
            with torch.no_grad():
                same(model(words, src_key_padding_mask=mask)[~padding], expected)


@pytest.mark.parametrize("options", [{}, {"avg_fn": get_ema_avg_fn(0.9)}], ids=["swa", "ema"])
def test_weight_averaging_averages_the_parameters_alone(options, module, probes):
    model = nn.Sequential(nn.Linear(SIZE, SIZE), module)
    averaged = AveragedModel(model, use_buffers=True, **options)
    optimizer, seen = torch.optim.SGD(model.parameters(), 1e-3), []
    for _ in range(5):
        train(model, optimizer, probes, 1)
        averaged.update_parameters(model)
        seen.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    for key, buffer in model.named_buffers():
        assert torch.equal(averaged.module.get_buffer(key), buffer)
    shares = torch.tensor([0.9**4, 0.0729, 0.081, 0.09, 0.1]) if options else torch.ones(5) / 5
    same(nn.utils.parameters_to_vector(averaged.parameters()), shares @ torch.stack(seen))


@pytest.mark.parametrize("edit", ["fused", "data", "inference"])
def test_no_edit_leaves_anything_stale(edit, name, module, probes):
    with torch.no_grad():
        module(probes)
    if edit == "fused":
        model = nn.Sequential(nn.Linear(SIZE, SIZE), module)
        train(model, torch.optim.Adam(model.parameters(), 2, fused=True), probes)
    for key, tensor in module.state_dict(keep_vars=True).items():
        if edit != "fused" and key.endswith(("weight", "weights", "thresholds")):
            with torch.inference_mode(edit == "inference"):
                tensor.data.copy_(tensor.data.flip(-1) // 2)
    with torch.no_grad():
        same(module(probes), copy.deepcopy(module)(probes))


def test_mixed_precision_training_reaches_an_encoder(module, probes):
    encoder = nn.Linear(SIZE, SIZE)
    with torch.autocast("cpu", torch.bfloat16):
        (module(encoder(probes)) - probes).float().square().mean().backward()
    assert encoder.weight.grad.isfinite().all()
    assert encoder.weight.grad.abs().sum() > 0


@only_memories
def test_autocast_and_casts_do_not_change_recall(name, module, probes):
    expected, end = module(probes), module.recall(probes).state
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(module(probes.bfloat16()), expected)
        assert torch.equal(module.recall(probes).state, end)
    assert torch.equal(module.double()(probes.double()), expected)
    assert module.half()(probes.half()).dtype == torch.float16


def test_compile_and_export_trace_one_graph(module, probes):
    expected = module(probes)
    torch.compiler.reset()
    same(torch.compile(module, fullgraph=True, backend="aot_eager")(probes), expected)
    shapes = ({0: torch.export.Dim("batch")},)
    same(
        torch.export.export(module, (probes,), dynamic_shapes=shapes).module()(probes[:5]),
        expected[:5],
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracing_and_add_graph(module, probes, tmp_path, events):
    same(torch.jit.trace(module, probes[:4])(probes), module(probes))
    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(module, probes)
    assert events(tmp_path).Graph().node


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "dense memory",
        "quadratic memory",
        "compact memory",
        "trainable layer",
        "rounding layer",
        "convolution",
        "hidden memory",
        "few slots",
        "many slots",
        "compact slots",
        "pooling",
    ],
)
def test_onnxruntime_gives_the_same(name, module, probes, tmp_path):
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        module.eval(), (probes,), tmp_path / "m.onnx", dynamic_shapes=shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    (states,) = session.run(None, {session.get_inputs()[0].name: probes[:7].numpy()})
    same(torch.from_numpy(states), module(probes[:7]))


def test_ddp_on_two_processes_trains_one_network(tmp_path):
    program = [sys.executable, __file__, (tmp_path / "meeting").as_uri()]
    ranks = [
        subprocess.Popen([*program, rank], env=os.environ | {"OMP_NUM_THREADS": "1"})
        for rank in "01"
    ]
    assert [rank.wait(120) for rank in ranks] == [0, 0]


def ddp_rank(meeting, rank):
    """Each rank starts from its own seed and takes half the batch, and must match one process."""
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    for build, _ in MODULES.values():
        models = []
        for seed in (0, rank):
            torch.manual_seed(seed)
            # Ranks must agree on shapes, and those of a compact layer depend on its weights.
            own = build(torch.Generator().manual_seed(seed if build is pruned else 0))
            # Like a batch norm's statistics, the usage of slots is the first rank's.
            own.train(not isinstance(own, ham.MemoryLayer))
            models.append(nn.Sequential(nn.Linear(SIZE, SIZE), own))
        alone, shared = models[0], nn.parallel.DistributedDataParallel(models[1])
        probes = torch.randn(8, SIZE, generator=torch.Generator().manual_seed(0))
        for model, rows in ((alone, probes), (shared, probes.chunk(2)[rank])):
            train(model, torch.optim.SGD(model.parameters(), 1e-3), rows)
        torch.testing.assert_close(
            shared.module.state_dict(), alone.state_dict(), atol=1e-5, rtol=1e-5
        )
    ddp_writes(rank)
    # The wrapper keeps gloo's threads alive, which can abort the process as it exits.
    del shared
    gc.collect()
    torch.distributed.destroy_process_group()


def ddp_writes(rank):
    """Ranks that train on their own rows, and write the same examples, keep one memory."""
    layer, examples = ham.MemoryLayer(SIZE, SIZE, 30, top=2), torch.Generator().manual_seed(0)
    shared, optimizer = nn.parallel.DistributedDataParallel(layer), ham.LazyAdam(layer.parameters())
    torch.manual_seed(rank)
    for _ in range(4):
        train(shared, optimizer, torch.randn(20, SIZE), 2)
        layer.write(*torch.randn(2, 5, SIZE, generator=examples), optimizer=optimizer)
    first = layer.values.detach().clone()
    torch.distributed.broadcast(first, 0)
    assert torch.equal(first, layer.values)
    with pytest.raises(ValueError, match="sparse=True"):
        nn.parallel.DistributedDataParallel(ham.MemoryLayer(2, 2, 2, sparse=True))(torch.ones(2))


def test_a_gpu_gives_the_same(module, probes, cuda):
    expected = module(probes)
    same(module.to(cuda)(probes.to(cuda)).cpu(), expected)


@only_memories
def test_a_gpu_recalls_the_same(name, module, probes, cuda):
    expected = module.recall(probes).state
    assert torch.equal(module.to(cuda).recall(probes.to(cuda)).state.cpu(), expected)


if __name__ == "__main__":
    ddp_rank(sys.argv[1], int(sys.argv[2]))
