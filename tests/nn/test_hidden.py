import copy
import pickle

import numpy as np
import pytest
import torch

import hamtorch as ham
from hamtorch.memories.hidden import HIDDEN
from hamtorch.nn.record import Record
from hamtorch.ops import decompositions
from hamtorch.patterns.levels import Levels

BARS = torch.tensor([[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1]])


@pytest.fixture
def greys(generator):
    return torch.randint(256, (40, 6, 10), generator=generator, dtype=torch.uint8)


def test_a_result_says_what_it_found():
    memory = ham.store(BARS, hidden=True)
    result = memory.recall([[0, 0, 1, 1, 0, 0], [1, 0, 0, 1, 1, 1]])
    assert result.state.tolist() == BARS[1:].tolist()
    assert (result.pattern.tolist(), result.steps.tolist()) == ([1, 2], [0, 1])
    assert result.distance.tolist() == pytest.approx([0, 1 / 6])
    assert result.converged.all() and memory.stored.all()
    assert memory.recall(torch.zeros(0, 6)).state.shape == (0, 6)


def test_connections_and_reads_are_counted():
    memory = ham.store(BARS, fan_in=2, hidden=True)
    # Each column has one entry that is not its commonest value.
    assert (memory.input_connections, memory.readout_connections, memory.connections) == (6, 6, 12)
    assert (memory.sources.shape, memory.reads, memory.facts()["bits"]) == ((3, 2), 6 + 6, 1)


def test_a_neuron_reads_only_its_sources(generator):
    patterns = ham.random_patterns(8, 200, generator=generator)
    memory = ham.store(patterns, fan_in=12, hidden=True)
    probe = -patterns[0]
    probe[memory.sources[0].long()] *= -1
    assert memory.recall(probe, widen=False).pattern == 0


def test_distance_tells_damaged_from_never_stored(digits, generator):
    memory = ham.store(digits[:300], hidden=True)
    stored, new = memory.recall(ham.corrupt(digits[:600], 3, generator=generator)).distance.chunk(2)
    assert stored.max() < new.min()


@pytest.mark.parametrize("share", [0.1, 0.7])
def test_only_known_positions_count_and_they_stay(share, greys, generator):
    memory = ham.store(greys, fan_in=30, hidden=True)
    known = torch.rand(6, 10, generator=generator) < share
    result = memory.recall(torch.where(known, greys, torch.nan), known=known)
    assert result.state.dtype == torch.uint8 and torch.equal(result.state, greys)
    assert not result.distance.any()
    shifted = memory.recall(greys + 0.5, known=known).state
    assert torch.equal(shifted, greys + 0.5 * known)
    nothing = memory.recall(greys[0], known=known & False)
    assert (nothing.pattern, nothing.distance) == (-1, 1)


def test_a_flat_cover_does_not_elect_the_blankest_pattern(generator):
    patterns = torch.randint(100, 256, (4, 100), generator=generator)
    patterns[0] = 0
    covered = patterns * (torch.arange(100) < 30)
    assert ham.store(patterns, hidden=True).recall(covered).pattern.tolist() == [0, 1, 2, 3]


def test_bad_probes_and_options_are_refused():
    memory = ham.store(BARS, hidden=True)
    with pytest.raises(ValueError, match=r"finite.*\[0, 2\].*known="):
        memory.recall([0, 0, torch.nan, 0, 0, 0])
    with pytest.raises(ValueError, match="temperature="):
        memory.recall(BARS, temperature=0.5)
    with pytest.raises(ValueError, match="shape"):
        memory.recall([0, 1])
    output = memory(torch.tensor([[1, 1, 0, 0, 0, torch.inf], [1.0, 1, 0, 0, 0, 0]]))
    assert output[0].isnan().all() and output[1].tolist() == BARS[0].tolist()


def test_a_trajectory_moves_at_once_or_position_by_position():
    memory, probe = ham.store(BARS, hidden=True), [1, 0, 0, 0, 1, 1]
    assert memory.trajectory(probe).tolist() == [probe, BARS[2].tolist()]
    assert memory.trajectory(BARS[0]).tolist() == BARS[:1].tolist()
    slowly = memory.trajectory(probe, asynchronous=True)
    assert slowly.tolist() == [probe, [0, 0, 0, 0, 1, 1], BARS[2].tolist()]
    assert torch.equal(memory.recall(probe, asynchronous=True).state, BARS[2])


def test_forward_is_exact_and_its_gradient_leads_to_another_pattern(generator):
    patterns = torch.randn(30, 12, generator=generator, dtype=torch.float64)
    memory = ham.store(patterns, hidden=True).requires_grad_(False)
    probe = patterns[0].lerp(patterns[1], 0.3).requires_grad_()
    assert torch.equal(memory(probe), patterns[0])
    optimizer = torch.optim.Adam([probe], 0.05)
    for _ in range(40):
        optimizer.zero_grad()
        (memory(probe) - patterns[1]).square().sum().backward()
        optimizer.step()
    assert torch.equal(memory(probe), patterns[1])


def test_weights_train_to_new_probes_and_are_saved(generator, tmp_path):
    patterns, probes = ham.random_patterns(10, 40, networks=2, generator=generator)
    memory = ham.store(patterns, fan_in=16, hidden=True)
    memory.widen = False
    assert (memory(probes) == patterns).all(1).sum() < 5
    optimizer = torch.optim.Adam(memory.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        (memory(probes) - patterns).square().mean().backward()
        optimizer.step()
    ham.save(memory, tmp_path / "m")
    assert (ham.load(tmp_path / "m").recall(probes).state == patterns).all(1).sum() >= 8
    grown = ham.store(start=memory, forget=[0], best_effort=True)
    assert torch.equal(grown.codes, memory.codes[1:])
    memory.reset_parameters()
    assert memory.stored.all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x > 127,
        lambda x: (x > 127) * -1.0,
        lambda x: (x.short() - 128).to(torch.int8),
        lambda x: x.long() * 2**40 + 1,
        lambda x: x / 255,
        lambda x: (x.double() / 40).exp(),
        lambda x: (x.double() - 127) * 1.3e306,
        lambda x: (x / 7).bfloat16(),
        lambda x: x.numpy().astype(np.uint16) * 257,
    ],
)
def test_any_data_comes_back_bit_for_bit_also_from_a_file(convert, greys, tmp_path):
    data = convert(greys)
    ham.save(ham.store(data, hidden=True), tmp_path / "m")
    memory, wanted = ham.load(tmp_path / "m"), torch.as_tensor(data)
    probes = wanted.clone()
    probes[:, 0, :3] = wanted[:, 1, :3]
    state = memory.recall(probes).state
    assert (state.dtype, state.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(state.view(torch.uint8), wanted.view(torch.uint8))
    assert torch.equal(memory.half()(probes).double(), wanted.double())


def test_two_levels_take_one_bit_each_in_a_file(generator, tmp_path):
    ham.save(
        ham.store(ham.random_patterns(100, 800, generator=generator), 8, hidden=True),
        tmp_path / "m",
    )
    assert (tmp_path / "m").stat().st_size < 100 * (800 / 8 + 2 * 8) + 1500


@pytest.mark.parametrize(
    ("header", "tensors", "cause"),
    [
        ({"shape": [10**6, 10**6]}, {}, "do not hold"),
        ({}, {"sources": torch.full((3, 2), 6)}, "positions below 6"),
        ({"shortlist": 4}, {}, "from 1 to 3"),
        ({}, {"targets": torch.zeros(2)}, "targets"),
        ({}, {"weight": torch.zeros(2)}, "weights"),
        ({}, {"gain": torch.zeros(1)}, "gain"),
    ],
)
def test_a_record_that_does_not_fit_together_is_refused(header, tensors, cause):
    record = HIDDEN.to_record(ham.store(BARS, hidden=True))
    with pytest.raises(ValueError, match=cause):
        HIDDEN.from_record(Record(record.header | header, record.tensors | tensors))


def test_a_blank_of_the_same_size_loads_keys_and_labels(greys):
    memory, blank = (
        ham.store(greys, 8, targets=torch.arange(40) % 3, hidden=True),
        ham.HiddenMemory(60),
    )
    blank.load_state_dict(memory.state_dict())
    assert (blank.shortlist, blank.shape) == (memory.shortlist, (6, 10))
    assert torch.equal(blank.recall(greys).state, torch.arange(40) % 3)
    with pytest.raises(RuntimeError, match="size mismatch"):
        ham.HiddenMemory(61).load_state_dict(memory.state_dict())


MISFITS = {
    "too few patterns": ("stored_patterns", lambda patterns: patterns[:10], "as many patterns"),
    "short patterns": ("stored_patterns", lambda patterns: patterns[:, :5], "size mismatch"),
    "complex patterns": ("stored_patterns", lambda patterns: patterns * 1j, "dtype"),
    "NaN patterns": ("stored_patterns", lambda patterns: patterns * torch.nan, "finite"),
    "too few targets": ("stored_targets", lambda targets: targets[:10], "as many targets"),
    "too few weights": ("weight", lambda weight: weight[:10], "shaped as sources"),
    "integer weights": ("weight", lambda weight: weight.long(), "dtype"),
    "high sources": ("sources", lambda sources: sources + 30, "positions below 60"),
    "negative sources": ("sources", lambda sources: sources - 30, "positions below 60"),
    "wrapping sources": ("sources", lambda sources: sources.long() + 2**32, "positions below 60"),
    "float sources": ("sources", lambda sources: sources.float(), "dtype"),
    "flat sources": ("sources", lambda sources: sources.flatten(), "count, fan_in"),
    "listed sources": ("sources", lambda sources: sources.tolist(), "tensor"),
    "odd ranges": ("low", lambda low: low.repeat(7), "ranges"),
    "infinite ranges": ("low", lambda low: low + torch.inf, "finite"),
    "zero gain": ("gain", lambda gain: 0 * gain, "positive"),
    "one level": ("level_values", lambda levels: levels[:1], "at least 2"),
    "falling levels": ("level_values", lambda levels: levels.flip(0), "ascending"),
    "long shortlist": ("shortlist_length", lambda length: length + 40, "from 1 to 40"),
    "empty shortlist": ("shortlist_length", lambda length: 0 * length, "from 1 to 40"),
    "two shortlists": ("shortlist_length", lambda length: length.repeat(2), "one number"),
}


@pytest.fixture(scope="module")
def labelled():
    """Keys, and a memory of their labels. Do not change them."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(256, (40, 6, 10), generator=generator, dtype=torch.uint8)
    return keys, ham.store(keys, 8, targets=torch.arange(40) % 3, hidden=True)


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(misfit, labelled):
    key, spoil, cause = MISFITS[misfit]
    keys, original = labelled
    state = original.state_dict()
    spoiled = {key: spoil(state[key])}

    blank = ham.HiddenMemory(60)
    with pytest.raises(RuntimeError, match=cause):
        blank.load_state_dict(state | spoiled)
    torch.testing.assert_close(blank.state_dict(), ham.HiddenMemory(60).state_dict())

    memory = copy.deepcopy(original)
    memory.names = tuple(map(str, range(40)))
    memory.rounds_probes = True
    for assign in (False, True):
        with pytest.raises(RuntimeError, match=f"at '0'.*{cause}"):
            torch.nn.Sequential(memory).load_state_dict(
                {f"0.{key}": spoiled[key]}, strict=False, assign=assign
            )
    assert memory.names and memory.rounds_probes
    assert torch.equal(memory.recall(keys).state, original.targets)


@pytest.mark.parametrize(
    "misfit",
    ["too few patterns", "short patterns", "too few weights", "high sources", "negative sources"],
)
def test_buffers_assigned_by_hand_give_an_error_and_no_crash(misfit, labelled):
    key, spoil, _ = MISFITS[misfit]
    keys, memory = labelled[0], copy.deepcopy(labelled[1])
    spoiled = spoil(getattr(memory, key).detach())
    setattr(memory, key, torch.nn.Parameter(spoiled) if key == "weight" else spoiled)
    for call in (memory.recall, memory):
        with pytest.raises(ValueError, match="must"):
            call(keys)


def test_a_part_of_a_state_that_fits_is_loaded(labelled):
    memory = copy.deepcopy(labelled[1])
    memory.load_state_dict({"stored_targets": torch.arange(40)}, strict=False)
    assert torch.equal(memory.recall(labelled[0]).state, torch.arange(40))


def test_a_blank_memory_of_an_earlier_release_loads_and_unpickles():
    old_buffers = {
        "readout": None,
        "sources": torch.zeros(1, 1, dtype=torch.int32),
        "held": torch.zeros(1, 4),
        "low": torch.zeros(1, dtype=torch.float64),
        "gain": torch.zeros(1, dtype=torch.float64),
        "level_values": torch.zeros(0),
        "checked": torch.tensor(0),
    }
    old, loaded = ham.HiddenMemory(4), ham.HiddenMemory(4)
    old._buffers = old_buffers
    loaded.load_state_dict(old.state_dict())
    for memory in (loaded, pickle.loads(pickle.dumps(old))):
        torch.testing.assert_close(memory.state_dict(), ham.HiddenMemory(4).state_dict())
        assert memory.recall([1, 2, 3, 4]).state.tolist() == [0, 0, 0, 0]


def test_forward_hooks_run_for_a_call_and_not_for_recall():
    memory = ham.store(BARS, hidden=True)
    memory.register_forward_hook(lambda module, inputs, output: output + 1)
    with torch.nn.modules.module.register_module_forward_hook(lambda *call: 2 * call[2]):
        assert torch.equal(memory(BARS), 2.0 * BARS + 1)
        assert torch.equal(memory.recall(BARS).state, BARS)


def operators_in(graph):
    targets = (str(node.target).split(".") for node in graph.nodes)
    return {target[1] for target in targets if target[0] == "hamtorch"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*LeafSpec")
def test_compile_and_export_keep_the_kernels_for_any_batch_size(labelled):
    keys, memory = labelled
    probes, graphs = keys.flatten(1).float(), []

    def backend(graph_module, inputs):
        graphs.append(graph_module.graph)
        return graph_module

    torch.compiler.reset()
    compiled = torch.compile(memory, fullgraph=True, dynamic=True, backend=backend)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(memory, (probes[:4],), dynamic_shapes=shapes)
    plain = program.run_decompositions(decompositions())
    for model in (compiled, program.module(), plain.module()):
        for rows in (3, 40):
            assert torch.equal(model(probes[:rows]), memory.targets[:rows].float())
    assert len(graphs) == 1 and not operators_in(plain.graph)
    with torch.no_grad():
        compiled(probes)
        for_inference = torch.export.export(memory, (probes,))
    for graph, trains in (
        (graphs[0], True),
        (program.graph, True),
        (graphs[-1], False),
        (for_inference.graph, False),
    ):
        assert operators_in(graph) == {"screen", "widen"} | ({"shortlist"} if trains else set())
        assert any("softmax" in str(node.target) for node in graph.nodes) == trains


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*LeafSpec")
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_compiled_and_exported_memories_have_the_eager_gradient(dtype, labelled):
    keys, memory = labelled
    probes = (keys[:5] // 2).to(dtype)
    probes.requires_grad_(dtype.is_floating_point)

    def gradients(model):
        inputs = [tensor for tensor in (probes, *model.parameters()) if tensor.requires_grad]
        return torch.autograd.grad(model(probes).sum(), inputs)

    expected = gradients(memory)
    assert all(gradient.any() for gradient in expected)
    torch.compiler.reset()
    compiled = torch.compile(memory, fullgraph=True, backend="aot_eager")
    for model in (compiled, torch.export.export(memory, (probes,)).module()):
        torch.testing.assert_close(gradients(model), expected)


def test_a_memory_is_built_from_chosen_sources_and_lists_them():
    coding, levels = ham.store(BARS, hidden=True).coding, Levels.of(BARS)
    sources = torch.tensor([[0, 3], [2, 5], [1, 4]])
    memory = ham.HiddenMemory.from_sources(BARS, sources, coding, levels=levels)
    graph = memory.connection_graph()
    assert graph.connections.sources.tolist() == [0, 3, 2, 5, 1, 4]
    assert graph.connections.values().tolist() == [1, -1, 1, -1, -1, 1]
    assert graph[1:] == ((3,), (6,), False, True) and memory.stored.all()
    with pytest.raises(ValueError, match="top must be 1 for two levels"):
        ham.HiddenMemory.from_sources(BARS, sources, coding)
