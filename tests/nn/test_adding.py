import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import hamtorch as ham
from hamtorch.nn import hidden_adding
from hamtorch.nn.hidden_state import derived_tensors
from hamtorch.sparse import positions
from hamtorch.support import processes
from tests.stand_in import StandIn


@pytest.fixture
def greys(generator):
    return torch.randint(256, (120, 8, 8), generator=generator, dtype=torch.uint8)


def streamed(memory, patterns):
    for pattern in patterns:
        assert memory.add(pattern) is memory
    return memory


def assert_holds(memory, patterns):
    """It has exactly these distinct patterns, and both searches recall each."""
    assert torch.equal(memory.patterns.double(), patterns.double())
    for widen in (True, False):
        assert memory.recall(patterns, widen=widen).pattern.tolist() == [*range(len(patterns))]
    for name, tensor in derived_tensors(memory._buffers).items():
        assert torch.equal(memory.get_buffer(name), tensor)


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        assert state[name].dtype == tensor.dtype and torch.equal(state[name], tensor), name


def test_a_blank_memory_keeps_only_what_is_added(generator, tmp_path):
    rows = torch.randn(3, 64, generator=generator, dtype=torch.float64)
    ham.save(ham.HiddenMemory(64), tmp_path / "blank")
    for memory in (
        ham.HiddenMemory(64).add(rows),
        streamed(ham.load(tmp_path / "blank"), rows),
        ham.store(rows, start=ham.HiddenMemory(64)),
    ):
        assert_holds(memory, rows)
        assert (memory.fan_in, memory.shortlist, memory(rows).dtype) == (32, 3, torch.float64)
    assert ham.HiddenMemory(1).add([0.0]).add([2.0]).patterns.tolist() == [[0], [2]]
    with pytest.raises(ValueError, match=r"start's shape, \(8,\)"):
        ham.store(rows, start=ham.HiddenMemory(8))


def test_every_form_of_input_is_copied(greys):
    memory = ham.store(greys[:20], hidden=True)
    mine = greys.clone()
    memory.add(mine[20]).add(mine[21].flatten()).add(mine[22:24].numpy()).add([])
    memory.add(mine[24].tolist()).add(mine[25:27].flatten(1))
    memory.add(torch.utils.data.TensorDataset(mine[27:30]))
    blank = ham.HiddenMemory((8, 8)).add(mine[:30])
    mine.zero_()
    assert memory.patterns.dtype == torch.uint8
    assert_holds(memory, greys[:30])
    assert_holds(blank, greys[:30])


def test_frames_go_by_their_headings():
    frame = pd.DataFrame({"age": [31, 45, 27, 60], "height": [1.7, 1.55, 1.81, 1.62]})
    memory = ham.HiddenMemory(2).add(frame.iloc[0]).add(frame.iloc[1:3, ::-1])
    memory.add(frame.iloc[3, ::-1])
    assert_holds(memory, torch.tensor(frame.to_numpy()))


def test_targets_names_and_dtypes_are_as_in_a_warm_start(greys):
    memory = ham.store(greys[:20], targets=range(20), hidden=True)
    expected = ham.store(greys[20:21] + 0.5, targets=[2**30 + 1], names=["a"], start=memory)
    expected = ham.store(greys[21:23], targets=[0.25, 1], start=expected)
    memory.add(greys[20] + 0.5, 2**30 + 1, "a").add(greys[21:23], [0.25, 1])
    for name in ("stored_patterns", "stored_targets", "level_values"):
        assert_same_state({name: getattr(memory, name)}, {name: getattr(expected, name)})
    assert memory.names == expected.names and memory.names[19:22] == ("19", "a", "21")
    assert torch.equal(memory(memory.patterns), memory.targets)

    pairs = ham.HiddenMemory(2).add([0, 1], [5, 6, 7]).add([1, 0], np.array([[8, 9, 10]]))
    assert pairs.recall([1, 0]).state.tolist() == [8, 9, 10]


def test_a_memory_that_rounds_probes_rounds_what_is_added(generator):
    rows = torch.rand(22, 40, generator=generator)
    memory = ham.store(rows[:20], levels=4, names=range(20), hidden=True)
    expected = ham.store(rows[20:], start=memory)
    assert torch.equal(memory.add(rows[20:]).patterns, expected.patterns) and memory.rounds_probes
    with pytest.raises(ham.StorageError, match="'3' and 'twin' differ, but would be the same"):
        memory.add(rows[3], names="twin")
    with pytest.raises(ValueError, match="would flatten"):
        memory.add(255 * rows[3])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([0, 1, 1], 1), r"shape, \(4,\), got \(3,\)"),
        (([[0, 1], [1, 1]], [1, 2]), r"shape, \(4,\), got \(2,\)"),
        (([0, 1, 1, np.nan], 1), "finite"),
        (([0, 1, 1, 1],), "need targets="),
        (([0, 1, 1, 1], [1, 2]), "each target must have"),
        (([0, 1, 1, 1], "cat"), "names="),
        (([0, 1, 1, 1], 0.5), "too large for float64"),
        (([0, 1, 1, 1], 1, ["a", "b"]), "names must be one for each"),
        (([-1, 1, 1, 1], 1), "only the levels"),
        (([0, 0, 1, 1], 9), "keys 0 and 3 are equal but their targets differ"),
        (([[1, 1, 1, 1]] * 3, [1, 1, 2]), "keys 3 and 5 are equal"),
    ],
)
def test_a_refusal_leaves_the_memory_as_it_was(arguments, cause):
    memory = ham.store([[0, 0, 1, 1], [1, 1, 0, 0]], targets=[2**60 + 1, 4], hidden=True)
    memory.add([1, 0, 1, 0], 5)
    before = copy.deepcopy(memory)
    with pytest.raises(ValueError, match=cause):
        memory.add(*arguments)
    assert_same_state(memory.state_dict(), before.state_dict())
    assert (memory.names, memory.settings) == (before.names, before.settings)
    assert memory.add([0, 1, 0, 1], 6).stored.all()


def test_targets_cannot_start_halfway(greys):
    with pytest.raises(ValueError, match="cannot take targets="):
        ham.store(greys[:3], hidden=True).add(greys[3], 1)


def test_spare_room_is_used_but_never_seen(greys, tmp_path):
    rows = greys / 7
    memory = ham.store(rows[:80], hidden=True).add(rows[80])
    state, result = memory.state_dict(), memory.recall(rows[:81])
    snapshot = copy.deepcopy(state)
    sharer = ham.HiddenMemory((8, 8))
    sharer.load_state_dict(memory.state_dict(), assign=True)

    memory.add(rows[81]).add(rows[4] + (torch.arange(64).view(8, 8) == 9))
    sharer.add(rows[100])
    for name in ("stored_patterns", "pattern_codes"):
        assert memory.get_buffer(name).data_ptr() == state[name].data_ptr()
    assert_holds(sharer, rows[[*range(81), 100]])
    assert torch.equal(memory.patterns[81], rows[81]) and torch.equal(result.state, rows[:81])

    expected = memory.state_dict()
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in expected.values())
    safetensors.torch.save_model(memory, tmp_path / "model")
    safetensors.torch.save_file(expected, tmp_path / "state")
    ham.save(memory, tmp_path / "memory")
    torch.save(expected, file := io.BytesIO())
    for restored in (
        safetensors.torch.load_file(tmp_path / "model"),
        safetensors.torch.load_file(tmp_path / "state"),
        torch.load(io.BytesIO(file.getvalue())),
        ham.load(tmp_path / "memory").state_dict(),
        pickle.loads(pickle.dumps(memory)).state_dict(),
    ):
        assert_same_state(restored, expected)

    memory.load_state_dict(ham.store(rows[30:113], hidden=True).state_dict())
    assert_same_state(state, snapshot)


def test_only_new_and_confused_neurons_are_chosen_and_against_few(generator, monkeypatch):
    patterns = ham.random_patterns(1501, 100, generator=generator)
    memory = ham.store(patterns[:1500], fan_in=48, hidden=True)
    before = memory.sources
    unread = next(position for position in range(100) if position not in before[9])
    patterns[-1] = patterns[9]
    patterns[-1, unread] *= -1
    rival_counts, choose = [], positions.choose_positions

    def counted(codes, *arguments):
        rival_counts.append(len(codes))
        return choose(codes, *arguments)

    monkeypatch.setattr(positions, "choose_positions", counted)
    memory.add(patterns[-1])
    assert (memory.sources[:-1] != before).any(1).nonzero().tolist() == [[9]]
    assert rival_counts[0] < rival_counts[-1] < 750
    assert_holds(memory, patterns)


def test_a_stream_recalls_as_one_store_does(digits):
    patterns = digits[:300].flatten(1)
    stream = ham.HiddenMemory(64)
    stream.settings["fan_in"] = 12
    # The count has just doubled.
    streamed(stream, patterns[:256])
    assert torch.equal(stream.sources, ham.store(patterns[:256], 12, hidden=True).sources)
    stream, at_once = streamed(stream, patterns[256:]), ham.store(patterns, 12, hidden=True)
    assert stream.fan_in == 12 and stream.stored.all()
    for widen in (True, False):
        shares = [ham.measure_recall(m, flips=6, widen=widen).mean for m in (stream, at_once)]
        assert shares[0] > shares[1] - 0.03


def test_ranges_follow_a_drift_but_not_an_outlier(generator):
    rows = torch.randn(140, 40, generator=generator)
    rows[100] *= 1e6
    rows[101:] += 50
    memory = ham.store(rows[:99])
    gain = memory.gain
    memory.shortlist = 3
    assert memory.add(rows[99]).shortlist == 3
    assert memory.add(rows[100]).gain > gain / 2
    assert_holds(streamed(memory, rows[101:]), rows)
    assert memory.coding.encode(rows[101:]).max() < 255 and memory.shortlist == 8


def test_two_levels_become_many(generator):
    rows = torch.randint(200, (12, 40), generator=generator)
    rows[0] = 1
    rows[1:9] %= 2
    rows[9] %= 3
    memory = streamed(ham.HiddenMemory(40), rows[:9])
    assert (memory.levels.values.tolist(), memory.shortlist) == ([0, 1], 1)
    assert_holds(streamed(memory, rows[9:]), rows)
    assert torch.equal(memory.levels.values, ham.store(rows, hidden=True).levels.values)
    assert (memory.coding.top, memory.shortlist) == (255, 8)


def test_records_are_recalled_with_a_wrong_field(generator):
    rows = (torch.rand(100, 6, generator=generator) * torch.logspace(1, 6, 6)).round()
    memory = streamed(ham.HiddenMemory(6), rows)
    assert_holds(memory, rows)
    probes = torch.cat([rows[:, :5], rows[:, 5:].roll(1, 0)], 1)
    assert torch.equal(memory.recall(probes).state, rows)


def test_the_fan_in_grows_when_it_must_unless_it_was_given():
    # The neuron of zeros must read the 1 of every later pattern.
    patterns = torch.cat([torch.zeros(1, 70), torch.eye(70)[:40]])
    free = ham.store(patterns[:30], hidden=True, noise=0)
    assert free.fan_in == 32
    for count in range(31, 42):
        assert_holds(free.add(patterns[count - 1]), patterns[:count])
    assert free.fan_in == 64

    fixed = ham.store(patterns[:30], fan_in=32, hidden=True)
    with pytest.raises(ham.StorageError, match=r"pruned search .* store\(.* fan_in above 32"):
        streamed(fixed, patterns[30:])
    assert_holds(fixed, patterns[: fixed.count])
    assert ham.store(start=fixed, forget=[1]).fan_in == 32
    with pytest.raises(ham.StorageError, match=r"by the pruned search .* fan_in above 32"):
        ham.store(patterns[fixed.count :], start=fixed)


def test_under_a_metric_only_its_lookup_is_verified(generator):
    rows = torch.rand(60, 64, generator=generator) > 0.5
    memory = streamed(ham.store(rows[:40], metric="euclidean", fan_in=2), rows[40:])
    assert memory.recall(rows).pattern.tolist() == [*range(60)]
    assert not torch.equal(memory.recall(rows, widen=False).state, rows)
    assert ham.store(start=memory, forget=[0]).stored.all()
    memory.widen = False
    with pytest.raises(ham.StorageError, match="by the pruned search"):
        ham.store(start=memory)

    keyed = ham.store(rows, targets=range(60), metric="cosine", fan_in=2)
    for add in (keyed.add, lambda *pair: ham.store(pair[0], targets=pair[1], start=keyed)):
        with pytest.raises(ham.StorageError, match=r"cosine lookup .* keys 7 and 60 are equal"):
            add(rows[7:8], [0])


def test_patterns_that_were_lost_before_block_nothing():
    patterns = torch.cat([torch.zeros(1, 12), torch.eye(12)])
    memory = ham.store(patterns, fan_in=3, hidden=True, best_effort=True)
    memory.widen = False
    before = memory.stored
    assert not before.all()
    assert memory.add(torch.ones(12)).stored.tolist() == [*before.tolist(), True]


def test_a_copy_is_not_searched_for_and_few_patterns_are_verified(generator):
    patterns = ham.random_patterns(400, 64, generator=generator)
    patterns[100:] = patterns[99]
    memory = ham.store(patterns, fan_in=24, hidden=True, seed=1)
    before = memory.sources
    assert torch.equal(memory.add(patterns[99]).sources, before[[*range(400), 99]])

    # Behind the copies stands a pattern that differs only where their neurons do not read.
    patterns[-1, next(at for at in range(64) if at not in before[99])] *= -1
    codes, neuron = memory.coding.encode(patterns), torch.tensor([300])
    suspects = positions.patterns_at_risk(patterns, codes, neuron, before[neuron]).tolist()
    assert 399 in suspects and len(suspects) < 30
    assert memory.add(patterns[-1]).recall(patterns[-1], widen=False).pattern == 401


def test_a_large_table_sorts_its_columns_seldom(generator, monkeypatch):
    rows = torch.rand(240, 8, generator=generator)
    memory, counts, derive = ham.store(rows[:200]), [], hidden_adding.fields_of
    monkeypatch.setattr(hidden_adding, "_SORTED_PER_ROW", 200)
    monkeypatch.setattr(
        hidden_adding, "fields_of", lambda *table: counts.append(len(table[0])) or derive(*table)
    )
    assert_holds(streamed(memory, rows[200:]), rows)
    assert counts == [207, 216, 230, 240]


@pytest.mark.parametrize("in_place", [True, False])
def test_levels_grow_unless_two_alphabets_are_mixed(in_place):
    def grown(patterns, more):
        memory = ham.store(patterns, hidden=True)
        return memory.add(more) if in_place else ham.store(more, start=memory)

    for patterns, more, levels in [
        ([[1, 3], [2, 1], [3, 2]], [[4, 1]], [1, 2, 3, 4]),
        ([[1, 3]], [[2, 1]], [1, 2, 3]),
        ([[0, 0]], [[0, 255]], [0, 255]),
        ([[1, -1, 1]], [[-1, 0, 1]], [-1, 0, 1]),
    ]:
        assert grown(patterns, more).levels.values.tolist() == levels
    for patterns, more in [([[1, -1]], [[0, 1]]), ([[0, 1]], [[255, 0]])]:
        with pytest.raises(ValueError, match=r"only the levels .* convert them, or .* levels="):
            grown(patterns, more)
    start = ham.store([[1, -1]], hidden=True)
    assert ham.store([[0, 1]], start=start, levels=[-1, 0, 1]).count == 2


def test_a_raised_shortlist_stays(greys):
    memory = ham.store(greys[:30], hidden=True)
    memory.shortlist = 20
    assert ham.store(start=memory, forget=range(15)).shortlist == 15
    assert ham.store(greys[30:], start=memory).shortlist == memory.add(greys[30:]).shortlist == 20


def test_a_default_name_is_never_a_taken_one(greys):
    memory = ham.store(greys[:4], names=[1, 2, 4, "4_"], hidden=True).add(greys[4:6])
    assert memory.names == ("1", "2", "4", "4_", "4__", "5")
    assert ham.store(greys[:2], hidden=True).add(greys[2], names=1).names == ("0", "1_", "1")


@pytest.mark.parametrize("shape", [(), (1,), (1, 4, 4)])
def test_one_keys_target_keeps_its_shape(greys, shape):
    memory = ham.HiddenMemory((8, 8)).add(greys[0], torch.zeros(shape))
    memory.add(greys[1], torch.ones(shape).tolist()).add(greys[2], torch.ones(1, *shape))
    assert memory.targets.shape == (3, *shape)


def test_options_stay_and_a_budget_is_kept(digits):
    memory = ham.store(digits[:50], connections=3000, metric="cosine")
    memory.widen = False
    assert streamed(memory, digits[50:55]).connections <= 3000
    assert (memory.metric, memory.widen) == ("cosine", False)
    with pytest.raises(ham.StorageError, match="connections=3000 is too few"):
        memory.add(digits[55:400])
    assert memory.count == 55


@pytest.mark.parametrize("fused", [False, True])
def test_training_is_kept_and_a_stale_optimiser_is_refused(greys, fused):
    memory = ham.store(greys[:30], hidden=True)
    weight, optimizer = memory.weight, torch.optim.Adam(memory.parameters(), fused=fused)
    memory(greys[:30].float().roll(1, 1)).sum().backward()
    optimizer.step()
    trained = weight.detach().clone()
    assert not torch.equal(trained, memory.prior_weight)

    streamed(memory, greys[30:65])
    assert memory.weight is weight and torch.equal(weight[:30], trained)
    memory(greys.float()).sum().backward()
    with pytest.raises(ValueError, match="make a new one after add"):
        optimizer.step()
    torch.optim.Adam(memory.parameters(), fused=fused).step()


def test_a_loss_from_before_gives_no_gradient_of_the_old_shape(greys):
    memory = ham.store(greys[:30], hidden=True)
    loss = memory(greys[:30].float().roll(1, 1)).sum()
    memory.add(greys[30])
    with pytest.raises(RuntimeError, match="backward"):
        loss.backward()
    assert memory.weight.grad is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_after_a_cast_and_without_gradients(greys, dtype):
    memory = ham.store(greys[:10], hidden=True).to(dtype).requires_grad_(False)
    rows = torch.cat([greys[:24], greys[24:25] + 0.001])
    with torch.inference_mode():
        streamed(memory, rows[10:])
        assert_holds(streamed(ham.HiddenMemory((8, 8)), rows[:3]), rows[:3])
    assert memory.weight.dtype == dtype and not memory.weight.requires_grad
    assert_holds(memory, rows)
    assert torch.equal(memory(greys[24].to(dtype)).float(), rows[24])
    memory.requires_grad_()(rows).sum().backward()


def test_a_compiled_memory_sees_what_is_added(greys):
    memory = ham.store(greys[:10], hidden=True).requires_grad_(False)
    compiled = torch.compile(memory, backend="eager", fullgraph=True)
    for count, add in ((11, memory.add), (12, torch.compile(memory.add, backend="eager"))):
        add(greys[count - 1])
        assert torch.equal(compiled(greys[:count].float()), greys[:count].float())


@pytest.mark.parametrize("by_default", [False, True])
def test_on_another_device(greys, by_default):
    rows = greys[:12] / 3
    with StandIn("cuda") as gpu, torch.device(gpu.device if by_default else "cpu"):
        memory = ham.HiddenMemory((8, 8), device=gpu.device)
        for index, row in enumerate(rows):
            memory.add(row.to(gpu.device) if index % 2 else row, index)
        assert {tensor.device for tensor in (*memory.buffers(), memory.weight)} == {gpu.device}
        assert memory.recall(rows).state.tolist() == [*range(12)]


def test_one_process_can_add_alone(greys):
    with processes._in_world(processes._World(rank=1, size=2)):
        memory = streamed(ham.HiddenMemory((8, 8)), greys[:3])
    assert_holds(memory, greys[:3])
