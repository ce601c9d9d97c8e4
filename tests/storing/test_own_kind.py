"""A third kind of memory, defined outside the package, works wherever the built-in ones do."""

import json

import pytest
import torch

import hamtorch as ham
from hamtorch.memories import registry


class CosineMemory(ham.Memory):
    """Gives the stored pattern that is at the least angle to the probe."""

    kind = "cosine"

    def __init__(self, patterns):
        super().__init__(patterns.shape[1:])
        self.register_buffer("table", patterns.flatten(1))

    @property
    def patterns(self):
        return self.table.view(-1, *self.shape)

    @property
    def connections(self):
        return self.table.numel()

    def forward(self, probes):
        return self.recall(probes).state

    def recall(self, probes, max_steps=50, known=None, **dynamics):
        is_shaped = probes.shape[-len(self.shape) :] == self.shape
        rows = probes.flatten(-len(self.shape)) if is_shaped else probes
        cosines = torch.cosine_similarity(rows.unsqueeze(-2).float(), self.table.float(), dim=-1)
        cosine, winner = cosines.max(-1)
        state, steps = self.table[winner].view(probes.shape), torch.ones_like(winner)
        return ham.Recall(state, steps, steps.bool(), winner, (1 - cosine) / 2)

    def facts(self):
        return super().facts() | {"longest_row": round(float(self.table.norm(dim=1).max()))}


COSINE = ham.MemoryKind(
    CosineMemory,
    to_record=lambda memory: ham.Record({}, {"patterns": memory.patterns}),
    from_record=lambda record: CosineMemory(record.tensors["patterns"]),
    store=lambda request: CosineMemory(request.patterns),
    stores_raw_patterns=True,
)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_KINDS", dict(registry._KINDS))
    ham.register_kind(COSINE)


@pytest.fixture
def patterns(generator):
    return ham.random_patterns(6, 36, generator=generator).view(6, 6, 6)


def test_it_is_stored_saved_loaded_and_measured(patterns, tmp_path):
    ham.save(ham.store(patterns, kind="cosine", names=list("abcdef"), noise=0.1), tmp_path / "m")
    memory = ham.load(tmp_path / "m")
    assert type(memory) is CosineMemory and torch.equal(memory.patterns, patterns)
    assert (memory.names, memory.settings) == (tuple("abcdef"), {"noise": 0.1})
    assert memory.stored.all() and ham.measure_recall(memory, flips=3).mean == 1
    assert ham.measure_recall(memory, flips=30).mean == 0
    assert torch.equal(ham.information.channel_matrix(memory)[:, :6], torch.eye(6).double())


def test_a_metric_is_refused_unless_the_memory_keeps_it(patterns, monkeypatch):
    with pytest.raises(ValueError, match="'cosine' takes no metric="):
        ham.store(patterns, kind="cosine", metric="cosine")
    monkeypatch.setattr(CosineMemory, "metric", "cosine", raising=False)
    assert ham.store(patterns, kind="cosine", metric="cosine").settings["metric"] == "cosine"


def test_a_warm_start_keeps_the_kind_or_moves_to_another(patterns):
    start = ham.store(patterns[:4], kind="cosine", fan_in=36, noise=0.1)
    grown = ham.store(patterns[4:], start=start, forget=[0])
    assert type(grown) is CosineMemory and torch.equal(grown.patterns, patterns[1:])
    assert grown.settings == {"fan_in": 36, "noise": 0.1}
    moved = ham.store(start=grown, hidden=True)
    assert (moved.kind, moved.settings) == ("hidden", {"noise": 0.1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fan_in": 35}, "fan_in=35, as its memory has 36"),
        ({"connections": 215}, "connections=215, as its memory has 216"),
        ({"bits": 8}, "bits=8, as its memory has floating-point weights"),
        ({"wiring": ham.Wiring(fan_out=3)}, "takes no wiring="),
        ({"stages": [lambda job, network: network]}, "takes no stages="),
        ({"targets": range(6)}, "takes no targets="),
    ],
)
def test_a_request_that_it_ignores_is_refused(patterns, options, message):
    with pytest.raises(ValueError, match=message):
        ham.store(patterns, kind="cosine", **options)


def test_patterns_that_it_loses_are_refused():
    at_one_angle = [[1.0, 0], [0, 1], [0, 2]]
    with pytest.raises(ham.StorageError, match="1 of 3 patterns") as refusal:
        ham.store(at_one_angle, kind="cosine")
    assert refusal.value.patterns == (2,)
    memory = ham.store(at_one_angle, kind="cosine", best_effort=True)
    assert memory.stored.tolist() == [True, True, False]


def test_inspect_takes_a_damage_setting_of_the_users_own(patterns, command, tmp_path):
    memory = CosineMemory(patterns)
    memory.settings = {"damage": "coffee stains", "noise": "some"}
    ham.save(memory, tmp_path / "m")
    assert command("inspect m")[0] == 0


def test_the_commands_inspect_it_and_recall_with_it(patterns, command, tmp_path):
    ham.save(CosineMemory(patterns), tmp_path / "m")
    status, output, _ = command("inspect m --attractors --json")
    facts = json.loads(output)
    assert (status, facts["layer"], facts["connections"]) == (0, "CosineMemory", 216)
    assert facts["longest_row"] == 6 and "longest row" in command("inspect m")[1]
    torch.save(patterns.flip(0), tmp_path / "probes.pt")
    output = command("recall m probes.pt --out out.npy --json")[1]
    assert json.loads(output)["patterns"] == [5, 4, 3, 2, 1, 0]
    with pytest.raises(ValueError, match="CosineMemory has no circuit"):
        ham.export_csv(CosineMemory(patterns), "csv")


def test_the_command_stores_it(patterns, command, tmp_path):
    torch.save(patterns, tmp_path / "patterns.pt")
    assert command("store patterns.pt --kind cosine --out m")[0] == 0
    assert type(ham.load(tmp_path / "m")) is CosineMemory


def test_a_kinds_functions_must_return_what_they_promise(patterns, tmp_path):
    ham.save(CosineMemory(patterns), tmp_path / "m")
    nothing = dict.fromkeys(("store", "to_record", "from_record"), lambda value: None)
    ham.register_kind(ham.MemoryKind(CosineMemory, **nothing))
    calls = {
        "store=": lambda: ham.store(patterns, kind="cosine"),
        "to_record=": lambda: ham.save(CosineMemory(patterns), tmp_path / "n"),
        "from_record=": lambda: ham.load(tmp_path / "m"),
        "MemoryKind": lambda: ham.register_kind(CosineMemory),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            call()


def test_code_that_a_file_would_lose_is_refused(patterns, tmp_path):
    class Negated(CosineMemory):
        def recall(self, probes, *args, **options):
            return super().recall(-probes, *args, **options)

    with pytest.raises(ValueError, match="Negated, whose code would be left behind"):
        ham.save(Negated(patterns), tmp_path / "m")
    with pytest.raises(ValueError, match="'cosine' belongs to"):
        ham.register_kind(ham.MemoryKind(Negated, to_record=None, from_record=None))


def test_a_kind_that_is_not_registered_is_named(patterns, tmp_path):
    ham.save(CosineMemory(patterns), tmp_path / "m")
    del registry._KINDS["cosine"]
    for call in (
        lambda: ham.load(tmp_path / "m"),
        lambda: ham.save(CosineMemory(patterns), tmp_path / "m"),
        lambda: ham.store(patterns, kind="cosine"),
    ):
        with pytest.raises(ValueError, match=r"'cosine' is not one of .*register_kind"):
            call()
