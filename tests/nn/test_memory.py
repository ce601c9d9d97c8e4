import copy
import pickle
import tracemalloc
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.modules import module as torch_module
from torch.nn.parallel.scatter_gather import _is_namedtuple
from torch.utils._pytree import tree_map

import hamtorch as ham
from hamtorch.patterns.levels import Levels
from tests.stand_in import StandIn

# Plain torch runs the first size, and the kernels the second.
on_both_engines = pytest.mark.parametrize("size", [48, 72])


def memory_of(weight):
    return ham.AssociativeMemory(ham.HebbianLayer.from_weight(weight))


def test_a_two_cycle_is_reported_and_asynchronous_recall_escapes_it():
    memory = memory_of([[0, 1], [1, 0]])
    end = memory.recall([[1, -1], [1, 1]], max_steps=7)
    assert end.state.tolist() == [[-1, 1], [1, 1]]
    assert (end.steps.tolist(), end.converged.tolist()) == ([7, 0], [False, True])
    end = memory.recall([1, -1], asynchronous=True)
    assert (end.state.tolist(), int(end.steps), bool(end.converged)) == ([-1, -1], 1, True)


def test_energy_by_hand():
    assert memory_of([[0, 2], [2, 0]]).energy([[1, 1], [1, -1]]).tolist() == [-2, 2]


@given(st.sampled_from([(-1, 1), (0, 1), (-3, -1, 1, 3)]), st.integers(0, 99))
def test_asynchronous_recall_never_raises_the_energy(levels, seed):
    generator = torch.Generator().manual_seed(seed)
    patterns, state = ham.random_patterns(6, 14, levels, networks=2, generator=generator).double()
    memory = ham.AssociativeMemory.from_patterns(patterns, levels=levels)
    for _ in range(3):
        following = memory.recall(state, 1, asynchronous=True, generator=generator).state
        assert (memory.energy(following) <= memory.energy(state) + 1e-9).all()
        state = following


@pytest.mark.parametrize("prior", ["hebb", "covariance", "storkey", "projection"])
@pytest.mark.parametrize("levels", [(-1, 1), (0, 255), (-3, -1, 1, 3), (0, 1, 2, 3)])
def test_a_lightly_loaded_memory_works_untrained(prior, levels, generator):
    patterns = ham.random_patterns(3, 500, levels, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, prior=prior, fan_in=250)
    assert torch.equal(
        memory.recall(ham.corrupt(patterns, 10, generator=generator)).state, patterns
    )


@pytest.mark.parametrize("fill", [torch.nan, 0, 7])
def test_values_at_unknown_positions_are_ignored(fill, generator):
    patterns = ham.random_patterns(4, 100, generator=generator)
    memory, known = ham.AssociativeMemory.from_patterns(patterns), torch.arange(100) < 40
    assert torch.equal(
        memory.recall(patterns.masked_fill(~known, fill), known=known).state, patterns
    )


def test_known_positions_stay_clamped_even_when_wrong(generator):
    patterns = ham.random_patterns(4, 100, generator=generator)
    probes, known = ham.corrupt(patterns, 5, generator=generator), torch.arange(100) < 60
    memory = ham.AssociativeMemory.from_patterns(patterns)
    for each in (memory, memory.compact()):
        assert torch.equal(
            each.recall(probes, known=known).state, torch.where(known, probes, patterns)
        )


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 0.0, 0.5, 3.0])
@on_both_engines
def test_bad_probes_never_come_back_as_a_recall(bad, compact, size, generator):
    patterns = ham.random_patterns(2, size, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, fan_in=3)
    memory, probes = memory.compact() if compact else memory, patterns.clone()
    probes[1, 4] = bad
    with pytest.raises(ValueError, match=r"only the levels -1, 1, got .* at \[1, 4\]"):
        memory.recall(probes)
    assert memory(probes).isnan().sum(1).tolist() == [0, 0 if probes.isfinite().all() else size]
    with pytest.raises(ValueError, match=rf"shape \(\*, {size}\), got \(2, {size - 1}\)"):
        memory.recall(patterns[:, 1:])


@on_both_engines
def test_probes_keep_their_shape_and_dtype(size, generator):
    images = ham.random_patterns(2, size, generator=generator).view(2, 6, -1) > 0
    memory = ham.AssociativeMemory.from_patterns(images)
    for probes in (
        images,
        images[0],
        images.flatten(1).byte(),
        images.expand(3, 2, 6, -1).double(),
        images[:0],
    ):
        for each in (memory, memory.compact()):
            state = each.recall(probes).state
            assert state.dtype == probes.dtype
            assert torch.equal(state, probes)
            assert torch.equal(each(probes), probes)
    assert memory.recall(images.numpy()[::-1]).steps.shape == (2,)


def test_a_hetero_associative_memory_steps_but_does_not_iterate(generator):
    patterns, codes = ham.random_patterns(3, 50, generator=generator), 2 * torch.eye(3) - 1
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_patterns(patterns, targets=codes))
    assert torch.equal(memory(patterns), codes)
    assert torch.equal(memory.compact()(patterns), codes)
    with pytest.raises(ValueError, match="as many outputs as inputs"):
        memory.recall(patterns)


def test_a_second_order_memory_holds_more_patterns_than_neurons(generator):
    patterns = ham.random_patterns(32, 30, generator=generator)
    memory = ham.AssociativeMemory(ham.QuadraticLayer.from_patterns(patterns))
    assert ham.measure_recall(memory, patterns, flips=1, probes=200).mean > 0.9
    known = torch.arange(30) < 25
    assert (memory.recall(patterns, known=known).state == patterns).all(1).sum() >= 30


def test_a_cast_that_would_lose_a_pattern_is_refused_and_changes_nothing(generator):
    patterns = ham.random_patterns(30, 64, range(256), generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, levels=range(256), prior="projection")
    with pytest.raises(ValueError, match="bfloat16 would lose 30 stored patterns"):
        torch.nn.Sequential(memory).bfloat16()
    assert torch.equal(memory(patterns), patterns)


def test_soft_sweeps_complete_what_a_hard_first_guess_would_not(generator):
    patterns = (torch.rand(30, 300, generator=generator) < 0.2).float()
    memory, known = ham.store(patterns, fan_in=30), torch.arange(300) < 60
    hard = torch.where(known, patterns, memory.layer.centre)
    for _ in range(50):
        hard = torch.where(known, patterns, memory(hard))
    soft = memory.recall(patterns, known=known).state
    assert (soft == patterns).all(1).sum() >= (hard == patterns).all(1).sum() + 3


@on_both_engines
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("change", ["load", "edit"])
def test_a_result_owns_its_data(change, keyed, size, generator):
    def build(patterns):
        if not keyed:
            return ham.AssociativeMemory.from_patterns(patterns.double())
        targets = patterns.roll(1, 1)
        layer = ham.HebbianLayer.from_patterns(patterns, targets=targets)
        return ham.AssociativeMemory(layer, patterns=patterns, targets=targets)

    patterns = ham.random_patterns(3, size, generator=generator)
    memory, probes = build(patterns), patterns.clone()
    probes[:, :2] *= -1
    known = torch.ones(3, size, dtype=torch.bool)
    known[:, :1] = False
    results = memory.recall(probes), memory.recall(probes, known=known)
    if change == "load":
        memory.load_state_dict(build(patterns.flip(0) * (1 if keyed else 3)).state_dict())
    else:
        for tensor in (*memory.state_dict().values(), probes, known, *results[0], *results[1]):
            tensor.zero_()
    assert results[0].pattern.tolist() == [0, 1, 2]
    assert results[0].distance.tolist() == pytest.approx([2 / size] * 3)
    # A wrong position that is known stays wrong, unless the memory only gives values.
    assert results[1].pattern.tolist() == ([0, 1, 2] if keyed else [-1] * 3)
    assert results[1].distance.tolist() == pytest.approx([1 / (size - 1) if keyed else 1] * 3)
    assert [result.doubtful.tolist() for result in results] == [[False] * 3, [not keyed] * 3]


@pytest.mark.parametrize("kind", ["patterns", "pairs", "hidden"])
def test_a_recall_copies_no_stored_patterns(kind, generator):
    patterns = ham.random_patterns(2000, 100, generator=generator)
    if kind == "hidden":
        sources = torch.arange(2).expand(2000, 2)
        coding = ham.store(patterns[:2], hidden=True).coding
        memory = ham.HiddenMemory.from_sources(
            patterns.half(), sources, coding, levels=Levels.of(patterns)
        )
    else:
        layer = ham.HebbianLayer(100).prune(fan_in=5).compact()
        targets = patterns if kind == "pairs" else None
        memory = ham.AssociativeMemory(layer, patterns=patterns, targets=targets)
    memory.recall(patterns[0])
    # The profiler sees torch's allocations, and tracemalloc NumPy's.
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        memory.recall(patterns[0])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    sizes = [event.cpu_memory_usage for event in profile.events()]
    assert max([peak, *sizes]) < patterns.numel()


@pytest.mark.parametrize("kind", ["patterns", "pairs", "hidden"])
def test_a_result_is_named_inside_a_compiled_function(kind, generator):
    patterns = ham.random_patterns(3, 40, generator=generator)
    targets = patterns.roll(1, 1) if kind == "pairs" else None
    layer = ham.HebbianLayer.from_patterns(patterns, targets=targets)
    memory = ham.AssociativeMemory(layer, patterns=patterns, targets=targets)
    if kind == "hidden":
        memory = ham.store(patterns, hidden=True)
    torch.compiler.reset()
    pattern = torch.compile(lambda probes: memory.recall(probes).pattern + 1, backend="aot_eager")
    distance = torch.compile(lambda result: result.distance + 1, backend="aot_eager")
    doubtful = torch.compile(lambda probes: ~memory.recall(probes).doubtful, backend="aot_eager")
    assert doubtful(patterns).all()
    assert pattern(patterns).tolist() == [1, 2, 3]
    assert distance(memory.recall(patterns)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "key", ["layer.sources", "threshold.unsorted_thresholds", "pattern_indices"]
)
def test_a_refused_state_leaves_the_whole_memory_as_it_was(key, generator):
    memory, other = (
        ham.AssociativeMemory.from_patterns(patterns).compact()
        for patterns in ham.random_patterns(4, 40, generator=generator).split(2)
    )
    before = copy.deepcopy(memory.state_dict())
    state = other.state_dict()
    state[key] = state[key][..., :-1]
    with pytest.raises(RuntimeError, match="does not fit"):
        memory.load_state_dict(state)
    torch.testing.assert_close(memory.state_dict(), before, atol=0, rtol=0)


def test_a_result_is_rebuilt_from_its_fields_as_data_parallel_gathers_it():
    memory = ham.AssociativeMemory.from_patterns([[1, 1, -1, -1]])
    results = [memory.recall(memory.patterns)] * 2
    assert _is_namedtuple(results[0])
    gathered = type(results[0])._make(map(torch.cat, zip(*results, strict=True)))
    assert gathered.steps.tolist() == [0, 0]


def test_a_result_survives_copies_and_tree_map():
    memory = ham.AssociativeMemory.from_patterns([[1, 1, 1, 1, -1, -1, -1, -1]])
    for rebuild in (
        copy.deepcopy,
        lambda result: pickle.loads(pickle.dumps(result)),
        lambda result: tree_map(torch.Tensor.double, result),
        lambda result: result._replace(steps=result[1]),
    ):
        result = rebuild(memory.recall([[-1, 1, 1, 1, -1, -1, -1, -1]]))
        state, steps, converged = result
        assert state is result.state and steps is result[1] and converged.all()
        assert (result.pattern.tolist(), result.distance.tolist()) == ([0], [0.125])
    assert tree_map(lambda tensor: tensor[0], result).pattern.shape == ()
    with pytest.raises(ValueError, match="has no pattern"):
        _ = tree_map(torch.clone, ham.Recall(*result)).pattern


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("kind", ["hook", "pre_hook"])
def test_global_hooks_are_honoured(kind, compact, generator):
    patterns = ham.random_patterns(2, 72, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns)
    memory = memory.compact() if compact else memory

    def negate(module, inputs, output=None):
        if module is memory.layer:
            return -(inputs[0] if output is None else output)

    with getattr(torch_module, f"register_module_forward_{kind}")(negate), torch.no_grad():
        assert torch.equal(memory(patterns), -patterns)
        assert torch.equal(memory.recall(patterns, 1).state, -patterns)
        assert torch.equal(memory.trajectory(patterns[0], 1)[-1], -patterns[0])


def test_a_hook_never_turns_the_temperature_off(generator):
    patterns = ham.random_patterns(2, 48, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns)

    def recall():
        return memory.recall(patterns, 2, temperature=5, generator=generator.manual_seed(0)).state

    expected = recall()
    with torch_module.register_module_forward_hook(lambda *_: None):
        assert torch.equal(recall(), expected) and not torch.equal(expected, patterns)
    memory.threshold.register_forward_hook(lambda _module, _inputs, output: -output)
    with pytest.raises(ValueError, match="a hook changes its output"):
        recall()


class HostWaits(torch.overrides.TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    COPIES = ("cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__")
    READS = ("nonzero", "equal", "unique")
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.COPIES + self.READS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("temperature", [0, 0.1])
@pytest.mark.parametrize("compact", [False, True])
def test_a_gpu_waits_for_each_sweep_at_most(compact, temperature, generator):
    patterns = ham.random_patterns(2, 60, (-1, 0, 1), generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns)
    memory = memory.compact() if compact else memory
    options = {"asynchronous": True, "temperature": temperature}
    expected = memory.recall(patterns, 2, generator=generator.manual_seed(0), **options)
    energy = memory.energy(patterns)
    with StandIn("cuda", deterministic=True), ExitStack() as stack:
        memory, probes = memory.to("cuda"), patterns.to("cuda")
        torch.testing.assert_close(memory.energy(probes).cpu(), energy)
        waits = stack.enter_context(HostWaits())
        result = memory.recall(probes, 2, generator=generator.manual_seed(0), **options)
        assert 0 < waits.count < 20
        assert torch.equal(result.state.cpu(), expected.state)
        assert torch.equal(result.pattern.cpu(), expected.pattern)


@pytest.mark.parametrize(
    ("keyed", "changes", "cause"),
    [
        (False, {"pattern_indices": torch.zeros(3, 7).byte()}, r"shape \(count, 8\)"),
        (False, {"pattern_indices": torch.full((3, 8), 2).byte()}, "among the 2 levels"),
        (False, {"fingerprints": torch.zeros(2).long()}, "2 fingerprints of 3 patterns"),
        (False, {"fingerprints": torch.zeros(3)}, "int64"),
        (True, {"keys": None}, "need keys"),
        (True, {"key_targets": None}, "key_targets is missing"),
        (True, {"keys": torch.ones(3, 9)}, r"shape \(count, 8\)"),
        (True, {"keys": torch.ones(2, 8)}, "each of 2 keys"),
        (True, {"key_targets": torch.zeros(3, 8)}, "only the levels"),
        (True, {"key_levels": torch.tensor([1.0, -1])}, "ascending"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(keyed, changes, cause, generator):
    patterns = ham.random_patterns(3, 8, generator=generator)
    layer = ham.HebbianLayer.from_patterns(patterns)
    source = ham.AssociativeMemory(layer, patterns=patterns, targets=patterns if keyed else None)
    state = {
        key: value for key, value in (source.state_dict() | changes).items() if value is not None
    }
    memory = ham.AssociativeMemory.from_patterns(patterns[:1])
    before = copy.deepcopy(memory.state_dict())
    with pytest.raises(RuntimeError, match=cause):
        memory.load_state_dict(state)
    torch.testing.assert_close(memory.state_dict(), before)


def test_a_memory_of_pairs_can_load_patterns_and_back(generator):
    patterns = ham.random_patterns(2, 16, generator=generator)
    plain = ham.AssociativeMemory.from_patterns(patterns)
    keyed = ham.AssociativeMemory(plain.layer, patterns=patterns, targets=patterns.view(2, 4, 4))
    memory = copy.deepcopy(keyed)
    for source in (plain, keyed):
        memory.load_state_dict(source.state_dict())
        assert memory.output_shape == source.output_shape and memory.stored.all()
        assert torch.equal(memory(patterns), source(patterns))


def test_a_picture_memory_exports_for_flat_batches_of_any_size(generator):
    patterns = ham.random_patterns(3, 60, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns.view(3, 6, 10))
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(memory, (patterns,), dynamic_shapes=shapes).module()
    assert torch.equal(program(patterns.repeat(2, 1)), patterns.repeat(2, 1))


@pytest.mark.parametrize("keyed", [False, True])
def test_a_probe_between_two_patterns_is_doubtful_and_a_farther_copy_is_not(keyed, monkeypatch):
    patterns = torch.ones(2, 100)
    patterns[1, :20] = -1
    probes = patterns[[0, 0, 0]]
    probes[0, :8] = probes[1, 80:] = probes[2, 60:] = -1
    layer = ham.HebbianLayer.from_weight(torch.ones(100, 100))
    memory = ham.AssociativeMemory(layer, patterns=patterns, targets=patterns if keyed else None)
    result = memory.recall(probes[None], widen=False)
    with monkeypatch.context() as patch:
        # Naming must not pay for the judgement.
        patch.setattr("hamtorch.nn.stored.doubtful", None)
        assert result.pattern.tolist() == [[0, 0, 0]]
    for copied in (pickle.loads(pickle.dumps(result)), tree_map(torch.clone, result), result):
        assert copied.doubtful.tolist() == [[True, False, True]]


def test_a_memory_without_patterns_doubts_only_the_far_and_the_unsettled():
    probes = torch.ones(2, 10)
    probes[0, :1] = probes[1, :4] = -1
    assert memory_of(torch.ones(10, 10)).recall(probes).doubtful.tolist() == [False, True]
    cycle = memory_of([[0, 1], [1, 0]]).recall([[1, -1], [1, 1]], max_steps=2)
    assert cycle.doubtful.tolist() == [True, False]


def test_a_result_built_without_doubtful_derives_it():
    steps, converged = torch.ones(4), torch.tensor([True, False, True, True])
    details = torch.tensor([0, 0, -1, 0]), torch.tensor([0.1, 0.1, 0.1, 0.4])
    assert ham.Recall(steps, steps, converged).doubtful.tolist() == [False, True, False, False]
    for result in (
        ham.Recall(steps, steps, converged, *details),
        ham.Recall.of(steps, steps, converged, lambda: details),
    ):
        assert result.doubtful.tolist() == [False, True, True, True]


def test_no_overlap_passes_that_of_a_pattern_with_itself(digits, generator):
    overlaps = ham.AssociativeMemory.from_patterns(digits[:200]).overlaps(digits[:200])
    assert overlaps.diagonal().tolist() == [1] * 200
    assert overlaps.fill_diagonal_(0).abs().max() < 1
    signs = ham.random_patterns(3, 16, generator=generator)
    states = signs * (torch.arange(16) < 10)
    memory = ham.AssociativeMemory.from_patterns(signs)
    assert torch.equal(memory.overlaps(states), states @ signs.T / 16)


def test_a_trajectory_with_targets_plays_the_sequence(generator):
    frames = ham.random_patterns(4, 100, generator=generator).view(4, 10, 10)

    def memory(keys, targets):
        layer = ham.HebbianLayer.from_patterns(keys.flatten(1), targets=targets.flatten(1))
        return ham.AssociativeMemory(layer, shape=(10, 10), patterns=keys, targets=targets)

    line, ring = memory(frames[:-1], frames[1:]), memory(frames, frames.roll(-1, 0))
    assert torch.equal(line.trajectory(frames[0]), frames)
    assert torch.equal(ring.trajectory(frames[0], 7), frames.repeat(2, 1, 1))
    assert torch.equal(memory(frames, frames[[1, 2, 3, 3]]).trajectory(frames[0]), frames)
    known = torch.arange(100).view(10, 10) < 70
    played = line.trajectory(frames[0].masked_fill(~known, torch.nan), known=known)
    assert played.isfinite().all() and torch.equal(played[1:], frames[1:])
    assert ham.plots.trajectory(line, played).axes[-1].get_ylabel() == "overlap"
    with pytest.raises(ValueError, match="maps 100 values to 10,"):
        memory(frames, frames[:, 0]).trajectory(frames[0])
