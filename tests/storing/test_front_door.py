"""What `store` does before either kind of memory is built, and its choice between them."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hamtorch as ham
from hamtorch.maths.separability import is_unlearnable
from hamtorch.maths.solver import NeuronProblem
from hamtorch.memories import kind_choice
from hamtorch.memories.hidden import storing
from hamtorch.patterns.levels import Levels

both_kinds = pytest.mark.parametrize("hidden", [False, True])


@pytest.fixture
def patterns(generator):
    return ham.random_patterns(8, 60, generator=generator)


def test_it_keeps_visible_neurons_only_where_they_recall(patterns, digits):
    assert type(ham.store(patterns)) is ham.AssociativeMemory
    greys = ham.store(digits[:12])
    assert "of damaged probes" in greys.settings["why_hidden"]
    assert ham.measure_recall(greys, flips=3).mean >= 0.99
    one_apart = [[1, 1, 1, -1, -1, -1], [1, 1, 1, -1, -1, 1], [-1, 1, -1, 1, -1, 1]]
    assert ham.store(one_apart).recall(one_apart).pattern.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("shape", "levels", "why"),
    [
        ((5, 20), (0.1, 0.2, 0.7), "continuous"),
        ((5, 200), range(256), "256 levels"),
        ((40, 20), (0, 1), "40 patterns"),
        ((2, 10_001), (0, 1), "10,001 positions"),
    ],
)
def test_plain_cases_go_to_hidden_neurons_without_training(
    shape, levels, why, generator, monkeypatch
):
    monkeypatch.setattr("hamtorch.memories.associative.storing.check_request", None)
    memory = ham.store(ham.random_patterns(*shape, levels, generator=generator))
    assert why in memory.settings["why_hidden"] and memory.stored.all()


@pytest.mark.parametrize(
    "options", [{"hidden": False}, {"fan_in": 9}, {"bits": 4}, {"connections": 99}]
)
def test_an_overload_is_refused_before_training_and_never_switches(options, generator, monkeypatch):
    monkeypatch.setattr("hamtorch.memories.associative.attempts.best_attempt", None)
    with pytest.raises(ham.StorageError, match="hidden=True"):
        ham.store(ham.random_patterns(500, 80, generator=generator), **options)


def test_many_patterns_that_neurons_can_hold_are_not_refused():
    bits = (torch.arange(64).unsqueeze(1) >> torch.arange(6) & 1).repeat(1, 2)
    assert ham.store(bits, noise=0, hidden=False).stored.all()


@pytest.mark.parametrize("values", [(-1, 1), (0, 1, 2, 3)])
def test_the_proof_of_overload_agrees_with_a_linear_program(values, generator):
    levels, verdicts = Levels.listed(values), set()
    for count in range(6, 50, 2):
        rows = ham.random_patterns(count, 9, values, generator=generator)
        low, high = levels.intervals(levels.indices(rows[:, 0], ""))
        proved = is_unlearnable(rows[:, 1:], low, high)
        problem = NeuronProblem(
            *(each.double().numpy() for each in (rows[:, 1:], low, high)), 1, True
        )
        verdicts.add((proved, problem.can_store()))
    assert {(False, True), (True, False)} <= verdicts and (True, True) not in verdicts


@both_kinds
def test_keys_recall_labels_or_other_patterns(hidden, patterns, generator):
    probes = ham.corrupt(patterns, 2, generator=generator)
    for values in (
        torch.arange(8) % 2,
        ham.random_patterns(8, 6, generator=generator).view(8, 2, 3),
    ):
        memory = ham.store(patterns[:6], targets=values[:6], hidden=hidden)
        grown = ham.store(patterns[6:], targets=values[6:], start=memory, hidden=hidden)
        assert grown.recall(probes).state.tolist() == values.tolist()
    with pytest.raises(ValueError, match="new keys need targets="):
        ham.store(patterns, start=memory)


def test_a_start_that_cannot_give_its_pairs_is_refused(patterns):
    layer = ham.HebbianLayer.from_patterns(patterns, targets=patterns.roll(1, 0))
    with pytest.raises(ValueError, match="pairs would be lost"):
        ham.store(patterns, start=ham.AssociativeMemory(layer, patterns=patterns))


def test_a_warm_start_keeps_the_budget_when_rounding_dropped_weights(generator):
    patterns = ham.random_patterns(8, 60, generator=generator)
    assert ham.store(patterns[6:], start=ham.store(patterns[:6], bits=2)).settings["fan_in"] == 60


def test_a_warm_start_keeps_a_fan_in_that_was_pruned_to_since(patterns):
    start = ham.store(patterns[:6], hidden=False)
    start.layer.prune(fan_in=25)
    assert ham.store(patterns[6:], start=start).layer.fan_ins().max() == 25


@both_kinds
def test_forgetting_by_index_or_name(hidden, patterns, tmp_path):
    old = ham.store(patterns[:6], 30, hidden=hidden, names=list("abcdef"))
    old.settings["headings"] = ["x"]
    ham.save(ham.store(patterns[6:], start=old, forget=[1, "e"]), tmp_path / "m")
    memory, kept = ham.load(tmp_path / "m"), [0, 2, 3, 5, 6, 7]
    assert (type(memory), memory.names) == (type(old), ("a", "c", "d", "f", "4", "5"))
    assert torch.equal(memory.patterns, patterns[kept]) and memory.facts()["fan_in"] == 30
    assert memory.settings["headings"] == ["x"]
    back = (memory.recall(patterns).state == patterns).all(1)
    assert back.nonzero()[:, 0].tolist() == kept
    assert ham.store(start=old, forget=np.int64(-1)).names == tuple("abcde")


def test_a_pattern_that_stays_a_fixed_point_is_not_called_forgotten():
    corners = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).repeat_interleave(5, 1)
    with pytest.raises(ham.StorageError, match="pattern 3 is still a fixed point"):
        ham.store(start=ham.store(corners, hidden=True), forget=[3], hidden=False)


def test_a_memory_that_is_outgrown_gets_hidden_neurons(patterns, generator):
    more = ham.random_patterns(100, 60, generator=generator)
    grown = ham.store(more.to(torch.int8), start=ham.AssociativeMemory.from_patterns(patterns))
    assert (grown.kind, grown.patterns.dtype, grown.count) == ("hidden", torch.int8, 108)
    with pytest.raises(ValueError, match="added to start must hold only the levels"):
        ham.store(more > 0, start=grown)
    assert ham.store(more / 3 + torch.arange(60), start=grown).patterns.dtype == torch.float32


@both_kinds
def test_a_count_of_levels_keeps_its_grid(hidden, generator, tmp_path):
    data = torch.rand(3, 80, generator=generator) * 0.7
    data[0, :2] = torch.tensor([0, 0.7])
    ham.save(ham.store(data[:2], levels=np.int32(8), hidden=hidden), tmp_path / "m")
    memory = ham.store(data[2:], start=ham.load(tmp_path / "m"))
    result = memory.recall(data)
    torch.testing.assert_close(result.state, (data * 10).round() / 10)
    assert (result.pattern.tolist(), result.steps.tolist()) == ([0, 1, 2], [0, 0, 0])


def test_datasets_and_loaders(patterns):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(patterns.numpy())

    labelled = TensorDataset(patterns, torch.arange(8) + 3)
    for data in (
        TensorDataset(patterns),
        DataLoader(patterns, 3),
        DataLoader(patterns, None),
        Stream(),
        DataLoader(labelled, 3),
    ):
        memory = ham.store(data, hidden=True)
        assert torch.equal(memory.recall(patterns).state, patterns)
    assert memory.names == tuple(map(str, range(3, 11)))
    pairs = ham.store(DataLoader(TensorDataset(patterns, -patterns), 3, shuffle=True), hidden=True)
    assert torch.equal(pairs(patterns), -patterns)
    with pytest.raises(ValueError, match="got lists"):
        ham.store(DataLoader(patterns.tolist(), 8))
    with pytest.raises(ValueError, match="shuffles"):
        ham.store(DataLoader(patterns, shuffle=True), targets=range(8))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden": "yes"}, "hidden must be"),
        ({"hidden": True, "kind": "hidden"}, "only one of"),
        ({"wiring": 3}, "Wiring"),
        ({"connections": 0}, "connections"),
        ({"damage": "square"}, "damage must be a function"),
        ({"targets": [1, 2]}, "one row for each of 3"),
        ({"targets": ["a", "b", "c"]}, "names="),
        ({"targets": [1, 2, np.nan]}, "finite"),
        ({"names": "abc"}, "one for each of 3"),
        ({"levels": [0, 2]}, "only the levels"),
        ({"levels": 1}, "levels"),
        ({"forget": [0]}, "needs start="),
        ({"start": 3}, "start must be a memory"),
        ({"start": True, "forget": [3]}, "from -3 to 2"),
        ({"start": True, "forget": [True]}, "whole number"),
        ({"start": True, "forget": "x"}, "no pattern of that name"),
        ({"start": True, "targets": [1, 2, 3]}, "cannot take targets="),
        ({"start": True, "patterns": None, "forget": range(3)}, "leaves no pattern"),
        ({"patterns": None}, "needs patterns"),
    ],
)
def test_bad_arguments(options, cause):
    if options.get("start") is True:
        options = options | {"start": ham.store(torch.eye(3), hidden=True)}
    with pytest.raises(ValueError, match=cause):
        ham.store(**{"patterns": torch.eye(3)} | options)


@pytest.mark.parametrize("edited", [8, 20])
def test_a_warm_start_follows_an_edited_fan_in(edited, generator):
    start = ham.store(ham.random_patterns(4, 60, generator=generator), fan_in=12)
    start.settings["fan_in"] = edited
    memory = ham.store(start=start, forget=[0])
    assert memory.settings["fan_in"] == edited and memory.layer.fan_ins().max() <= edited


def test_a_short_table_comes_back_from_any_one_wrong_value(generator):
    table = torch.randint(16, (6, 10), generator=generator)
    probes = table[:, None, None].repeat(1, 10, 16, 1)
    for column in range(10):
        probes[:, column, :, column] = torch.arange(16)
    assert (ham.store(table).recall(probes).state == table[:, None, None]).all()


@pytest.mark.parametrize(
    ("size", "hidden_recall", "kind"),
    [(10, 1, "hidden"), (10, 0.97, "associative"), (11, 1, "associative")],
)
def test_on_short_rows_a_near_miss_gives_way_to_better(size, hidden_recall, kind, monkeypatch):
    recalls = {"associative": 0.97, "hidden": hidden_recall}
    monkeypatch.setattr(kind_choice, "_trial_recall", lambda memory, _: recalls[memory.kind])
    assert ham.store([[0] * size, [1] * size]).kind == kind


@pytest.mark.parametrize(
    ("visible", "hidden", "kind"),
    [(0.96, 1, "hidden"), (0.96, 0.9, "associative"), (0.995, 1, "associative")],
)
def test_a_declared_damage_gets_the_better_kind(visible, hidden, kind, monkeypatch):
    recalls = {"associative": visible, "hidden": hidden}
    monkeypatch.setattr(kind_choice, "_trial_recall", lambda memory, _: recalls[memory.kind])
    assert ham.store([[0] * 11, [1] * 11], damage=ham.damage.changed(0.1)).kind == kind


@pytest.mark.parametrize("limit", [{}, {"fan_in": 5}, {"connections": 400}])
def test_a_metric_implies_hidden_neurons(patterns, limit, generator):
    memory = ham.store(patterns, metric="euclidean", **limit)
    probes = torch.randn(50, 60, generator=generator)
    assert torch.equal(memory.recall(probes).pattern, torch.cdist(probes, patterns).argmin(1))
    assert memory.settings == {"metric": "euclidean", "noise": 0.05} | limit


def test_a_metric_that_cannot_be_had_is_refused(patterns):
    for visible in ({"hidden": False}, {"kind": "associative"}):
        with pytest.raises(ValueError, match="metric= needs hidden neurons"):
            ham.store(patterns, metric="cosine", **visible)
    with pytest.raises(ValueError, match="metric must be one of 'euclidean'"):
        ham.store(patterns, metric="l2")


def test_a_warm_start_keeps_the_present_metric(patterns):
    start = ham.store(patterns[:6], metric="cosine")
    assert ham.store(patterns[6:], start=start).metric == "cosine"
    assert ham.store(start=start, metric="mismatch").metric == "mismatch"
    visible = ham.store(start=start, hidden=False)
    assert "metric" not in visible.settings
    assert ham.store(start=visible, metric="manhattan").metric == "manhattan"

    blank = ham.HiddenMemory(60)
    blank.load_state_dict(start.state_dict())
    assert ham.store(start=blank).metric == "cosine"
    for metric in ("manhattan", None):
        start.metric = metric
        assert ham.store(start=start).metric == metric


def test_a_chosen_metric_is_chosen_afresh(patterns, monkeypatch, tmp_path):
    choices = iter(["cosine", "euclidean"])
    build = storing.store

    def choosing(request):
        memory = build(request)
        if request.options.damage and not request.options.metric:
            memory.metric = next(choices)
        return memory

    monkeypatch.setattr(storing, "store", choosing)
    ham.save(ham.store(patterns, hidden=True, damage=ham.damage.gaussian(1)), tmp_path / "m")
    start = ham.load(tmp_path / "m")
    assert start.metric == start.settings["chosen_metric"] == "cosine"
    assert ham.store(start=start).metric == "euclidean"
    plain = ham.store(start=start, noise=0.1)
    assert plain.metric is None and "chosen_metric" not in plain.settings
    start.metric = "mismatch"
    assert ham.store(start=start).metric == "mismatch"


def test_sizing_and_logs_measure_the_pruned_search(events, tmp_path):
    patterns = [[0] * 40, [1] * 40]
    assert ham.smallest_fan_in(patterns, recall=0.99, metric="manhattan").fan_in == 3
    ham.store(patterns, 1, hidden=True, damage=ham.damage.changed(0.2), logdir=tmp_path)
    run = events(next(tmp_path.iterdir()))
    assert run.Scalars("damage/settled")[0].value == 1
    assert run.Scalars("damage/pruned")[0].value == pytest.approx(0.8, abs=0.1)


def test_visible_neurons_say_how_to_add_and_match_known_by_heading():
    frame = pd.DataFrame({"a": [1, -1], "b": [-1, 1], "c": [1, -1]})
    memory = ham.store(frame, hidden=False)
    with pytest.raises(ValueError, match=r"store\(patterns, start=memory\).*hidden=True"):
        memory.add(frame)
    known = pd.Series({"c": True, "b": False, "a": False})
    assert memory.nearest([1, -1, -1], known=known)[0].tolist() == [1]


def test_a_new_probe_gets_no_label_between_those_of_its_neighbours(generator):
    keys = ham.random_patterns(3, 200, generator=generator)
    blend = torch.cat([keys[0, :120], keys[2, 120:]])
    assert ham.store(keys, targets=[0, 1, 2], hidden=False).recall(blend).state == 1
    assert ham.store(keys, targets=[0, 1, 2]).recall(blend).state == 0
    assert ham.store(keys, targets=[0, 1, 1]).kind == "associative"


def test_any_noise_changes_a_position():
    assert [ham.StoreOptions(noise=noise).flips(10) for noise in (0, 0.01, 0.2)] == [0, 1, 2]
    patterns = torch.eye(4)
    for share, changes in {0: 0, 0.01: 1}.items():
        probes = ham.corrupt(patterns, damage=ham.damage.changed(share))
        assert (probes != patterns).sum(1).tolist() == [changes] * 4
    # One input cannot outvote its own error, and two tie.
    assert ham.smallest_fan_in([[0] * 8, [1] * 8], recall=0.99, hidden=True).fan_in > 1


def test_rounding_merges_no_names_or_targets():
    rows = [[0, 9, 1], [9, 0, 9], [1, 9, 0]]

    def store(patterns=rows, **options):
        return ham.store(patterns, levels=2, hidden=True, **options)

    with pytest.raises(ham.StorageError, match="'a' and 'c' differ, but would be the same"):
        store(names=[*"abc"])
    with pytest.raises(ham.StorageError, match="pattern 0 and pattern 2 differ"):
        store(targets=[1, 2, 3])
    with pytest.raises(ham.StorageError, match="'a' and 'c' differ"):
        ham.store(rows[2:], names=["c"], start=store(rows[:2], names=[*"ab"]))
    for harmless in (
        store(),
        store(names=[*"aba"], targets=[1, 2, 1]),
        store([*rows[:2], rows[0]], names=[*"abc"]),
        store(names=[*"abc"], best_effort=True),
    ):
        assert harmless.count == 3


def test_a_number_to_forget_is_the_one_meant_or_is_refused(patterns):
    start = ham.store(patterns[:5], names=[1, 2, 3, 3, 5], hidden=True)
    with pytest.raises(ValueError, match=r'give "2" for the name, or "index:2"'):
        ham.store(start=start, forget=[2])
    for item, left in {"2": "1335", "index:2": "1235", 5: "1233", 0: "2335"}.items():
        assert ham.store(start=start, forget=[item]).names == tuple(left)
    counted = ham.store(patterns[:3], names=range(3), hidden=True)
    assert ham.store(start=counted, forget=1).names == ("0", "2")
