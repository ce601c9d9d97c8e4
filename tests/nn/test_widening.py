"""What a hidden memory recalls, and doubts, under damage that nobody declared."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_sample_images

import hamtorch as ham


@pytest.fixture(scope="module")
def tiles():
    """The colour tiles of 24 × 24 that have some contrast, and their memory. Do not change them."""
    photos = torch.from_numpy(np.stack(load_sample_images().images))
    tiles = photos.unfold(1, 24, 24).unfold(2, 24, 24).flatten(0, 2).movedim(1, -1)
    tiles = tiles[tiles.float().std((1, 2)).mean(1) > 6][::2].contiguous()
    return tiles, ham.store(tiles)


def share(flags):
    return float(flags.float().mean())


def is_right(result):
    return result.pattern == torch.arange(len(result.pattern))


def as_bytes(values):
    return values.round().clamp(0, 255).byte()


@pytest.mark.parametrize(
    "damage",
    [
        lambda x, noise: x + 20,
        lambda x, noise: 0.7 * x,
        lambda x, noise: 255 * (x / 255) ** 0.6,
        lambda x, noise: x * (noise > 0),
        lambda x, noise: torch.where(torch.arange(24)[:, None] < 14, 255, x + 1),
        lambda x, noise: torch.where(
            torch.arange(24)[:, None] < 14, torch.tensor([200, 0, 40]), x + 3 * noise
        ),
    ],
    ids=["brighter", "dimmer", "gamma", "dropout", "white cover", "red cover"],
)
def test_widening_recalls_what_the_pruned_neurons_lose(damage, tiles, generator):
    patterns, memory = tiles
    probes = as_bytes(damage(patterns.float(), torch.randn(patterns.shape, generator=generator)))
    result, pruned = memory.recall(probes), memory.recall(probes, widen=False)
    assert share(is_right(result)) > 0.96 > share(is_right(pruned))
    assert share(is_right(result)[~result.doubtful]) > 0.98 and share(result.doubtful) < 0.2
    assert share(pruned.doubtful[~is_right(pruned)]) > 0.9


def test_strangers_are_doubtful_and_damaged_copies_are_not(tiles, generator):
    patterns, memory = tiles
    assert not memory.recall(patterns).doubtful.any()
    assert share(memory.recall(ham.damage.changed(0.3)(patterns, generator)).doubtful) < 0.02
    noise = torch.randint(256, patterns.shape, generator=generator)
    assert memory.recall(torch.cat([noise, 0 * noise])).doubtful.all()
    # A smooth tile can be much like its mirror image.
    assert share(memory.recall(patterns.flip(1)).doubtful) > 0.8


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_a_few_patterns_do_not_vouch_for_strangers(count, generator):
    patterns = ham.random_patterns(count + 200, 100, generator=generator)
    memory = ham.store(patterns[:count], hidden=True)
    assert share(memory.recall(patterns[count:]).doubtful) > 0.95
    assert not memory.recall(ham.corrupt(patterns[:count], 10, generator=generator)).doubtful.any()


def test_patterns_that_differ_only_in_brightness_or_a_blank_region_stay_apart(generator):
    patterns = torch.randint(20, 120, (1, 200), generator=generator).repeat(5, 1)
    patterns[1] *= 2
    patterns[2] += 40
    patterns[3, 150:] = 0
    patterns[4] = 0
    memory = ham.store(patterns, hidden=True)
    probes = patterns + 3 * torch.randn(5, 200, generator=generator) * (patterns > 0)
    probes[4, 7] = 90
    assert is_right(memory.recall(probes)).all()


def test_exact_values_outweigh_replaced_ones_that_dwarf_the_patterns(generator):
    patterns = torch.randn(900, 50, generator=generator) + torch.arange(900)[:, None] / 10
    assert is_right(ham.store(patterns).recall(ham.damage.changed(0.3)(patterns, generator))).all()


def test_noise_in_a_silent_band_does_not_decide(generator):
    times = torch.arange(512).double() / 512
    tones, phases, strengths = torch.rand(3, 4, 300, 1, generator=generator).double()
    sounds = (strengths * torch.sin(2 * torch.pi * ((2 + 38 * tones) * times + phases))).sum(0)
    spectra = torch.fft.rfft(sounds * torch.hann_window(512)).abs()
    floor = 0.002 * spectra.max() * torch.rand(spectra.shape, generator=generator)
    assert share(is_right(ham.store(spectra).recall(spectra + floor))) > 0.97


def test_noise_in_a_tables_narrow_columns_does_not_decide(generator):
    table = torch.randn(1000, 48, generator=generator) * torch.logspace(-2, 3, 48)
    probes = table + 3 * torch.randn(table.shape, generator=generator)
    assert share(is_right(ham.store(table).recall(probes))) > 0.99


def test_a_day_of_readings_comes_back_from_an_offset(generator):
    days = torch.randn(500, 24, generator=generator).cumsum(1)
    assert share(is_right(ham.store(days).recall(days + 1.5))) > 0.9


def test_a_few_exact_known_values_are_never_overruled(generator):
    patterns = torch.randn(1000, 200, generator=generator).cumsum(1)
    known = torch.rand(patterns.shape, generator=generator).argsort() < 6
    assert is_right(ham.store(patterns).recall(patterns, known=known)).all()


def test_an_encoder_trains_through_a_metric(generator):
    patterns = torch.randn(100, 40, generator=generator)
    inputs = patterns @ torch.randn(40, 40, generator=generator) / 6
    memory = ham.store(patterns, metric="euclidean")
    encoder = torch.nn.Linear(40, 40)
    optimizer = torch.optim.Adam([*encoder.parameters(), *memory.parameters()], 0.03)
    for _ in range(200):
        optimizer.zero_grad()
        (memory(encoder(inputs)) - patterns).square().mean().backward()
        optimizer.step()
    assert share(is_right(memory.recall(encoder(inputs)))) > 0.95 and not memory.weight.grad.any()


def test_new_digits_get_their_labels_as_from_a_euclidean_lookup():
    digits = load_digits()
    images, labels = torch.from_numpy(digits.data), torch.from_numpy(digits.target)
    result = ham.store(images[:1000], targets=labels[:1000]).recall(images[1000:])
    lookup = labels[torch.cdist(images[1000:], images[:1000]).argmin(1)]
    right = result.state == labels[1000:]
    assert share(right) > share(lookup == labels[1000:]) - 0.02
    # Other digits of the same label are no rivals.
    assert share(result.doubtful) < 0.4 and share(right[~result.doubtful]) > 0.99


def people(count, generator):
    """Age, 0 or 1, postcode, group, height and income."""
    columns = [
        torch.randint(*ends, (count,), generator=generator)
        for ends in ((18, 90), (0, 2), (10_000, 99_999), (0, 5))
    ]
    normal = torch.randn(2, count, generator=generator).double()
    measured = [(170 + 10 * normal[0]).round(decimals=1), (10.5 + 0.6 * normal[1]).exp().round()]
    return torch.stack([*columns, *measured], 1)


@pytest.mark.parametrize("error", [0, 0.002])
@pytest.mark.parametrize("field", range(6))
def test_records_come_back_from_one_wrong_field(field, error, generator):
    table = people(1000, generator)
    probes = table.clone()
    probes[:, 4:] *= 1 + error * torch.randn(1000, 2, generator=generator)
    probes[:, field] = 1 - table[:, 1] if field == 1 else table[:, field].roll(1)
    result = ham.store(table).recall(probes)
    assert share(is_right(result)) > 0.99
    assert share(result.doubtful) < 0.2 and is_right(result)[~result.doubtful].all()


@pytest.mark.parametrize(("size", "metric"), [(3, None), (60, None), (3, "euclidean")])
def test_patterns_of_one_output_hide_no_rival_that_ties(size, metric, generator):
    keys = torch.randint(50, (40, size), generator=generator)
    keys[:12, :-1] = keys[0, :-1]
    keys[:12, -1] = torch.arange(12)
    known = torch.arange(size) < size - 1
    labels = (torch.arange(40) > 7).long()
    memory = ham.store(keys, targets=labels, hidden=True, metric=metric)
    assert memory.recall(keys[0], known=known).doubtful
    copies = ham.store(torch.cat([keys[:1].repeat(8, 1), keys[11:]]), hidden=True, metric=metric)
    assert copies.recall(keys[0], known=known).doubtful


def test_a_memory_of_one_output_doubts_only_what_is_far(generator):
    keys = ham.random_patterns(40, 100, generator=generator)
    memory = ham.store(keys[:6].repeat(2, 1), targets=torch.zeros(12), hidden=True)
    assert not memory.recall(ham.corrupt(keys[:6], 10, generator=generator)).doubtful.any()
    assert share(memory.recall(keys[6:]).doubtful) > 0.9


def test_a_long_list_of_rivals_lets_fewer_wrong_answers_through(tiles, monkeypatch):
    patterns, memory = tiles
    probes = as_bytes(torch.cat([0.6 * patterns, 0.7 * patterns, 0.8 * patterns]))
    wanted = patterns.repeat(3, 1, 1, 1)
    wrong = (memory.recall(probes).state != wanted).flatten(1).any(1).sum()
    monkeypatch.setattr("hamtorch.sparse.search._MAX_LISTED", 0)
    assert wrong < (memory.recall(probes).state != wanted).flatten(1).any(1).sum()


def test_never_stored_records_are_doubtful(generator):
    table = people(2000, generator)
    assert share(ham.store(table[:1000]).recall(table[1000:]).doubtful) > 0.9
    assert ham.store(table[:1]).recall(table[:50]).doubtful.tolist() == [False] + [True] * 49


def test_short_rows_under_noise_are_matched_as_points(generator):
    points = torch.randn(1000, 12, generator=generator)
    probes = points + 0.45 * torch.randn(points.shape, generator=generator)
    lookup = torch.cdist(probes, points).argmin(1)
    assert share(ham.store(points).recall(probes).pattern == lookup) > 0.99


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "correlation", "mismatch"])
def test_a_metric_gives_exactly_the_nearest_pattern(metric, digits):
    stored, new = load_digits().data[:300], load_digits().data[300:400]
    memory = ham.store(stored, fan_in=16, metric=metric)
    distances = cdist(
        new, stored, {"manhattan": "cityblock", "mismatch": "hamming"}.get(metric, metric)
    )
    result = memory.recall(new)
    assert distances[range(100), result.pattern] == pytest.approx(distances.min(1))
    assert memory.nearest(new, 3)[1].numpy() == pytest.approx(np.sort(distances)[:, :3])
    assert torch.equal(memory(torch.from_numpy(new)), result.state)
    assert share(result.doubtful) > 0.7 and not memory.recall(stored).doubtful.any()


def test_declared_damage_is_never_worse_than_a_lookup_or_than_none(tiles):
    patterns, undeclared = tiles
    damage = ham.damage.gaussian(0.5)
    declared = ham.store(patterns, damage=damage)
    clean = patterns.repeat(4, 1, 1, 1)
    probes = damage(clean, torch.Generator().manual_seed(1))
    lookup = patterns[
        torch.cdist(probes.flatten(1).float(), patterns.flatten(1).float(), p=1).argmin(1)
    ]
    states = declared.recall(probes).state, undeclared.recall(probes).state, lookup
    best, *others = (share((state == clean).flatten(1).all(1)) for state in states)
    assert declared.metric == "manhattan" and best > max(others) - 0.01
    assert ham.store(patterns, damage=ham.damage.changed(0.3)).metric is None


@pytest.mark.parametrize("size", [6, 60])
def test_nearest_ranks_distinct_patterns_by_the_default_rule(size, generator):
    patterns = torch.randn(30, size, generator=generator)
    memory = ham.store(patterns)
    known = torch.arange(size) % 3 > 0
    probes = (patterns + 0.05 * torch.randn(30, size, generator=generator)).where(known, torch.nan)
    pattern, distance = memory.nearest(probes, 30, known=known)
    assert torch.equal(pattern[:, 0], torch.arange(30)) and (distance.diff() >= 0).all()
    assert torch.equal(pattern.sort().values, torch.arange(30).expand(30, 30))
    assert memory.nearest(patterns[3])[1].tolist() == [0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_recall_of_a_few_known_values_is_the_same_when_compiled(generator):
    patterns = torch.randint(256, (300, 64), generator=generator, dtype=torch.uint8)
    memory = ham.store(patterns, fan_in=8, hidden=True)
    known = torch.rand(300, 64, generator=generator).argsort() < 16

    def recall(probes):
        return memory.recall(probes, known=known).pattern

    torch.compiler.reset()
    for call in (recall, torch.compile(recall, backend="aot_eager")):
        assert torch.equal(call(patterns * known), torch.arange(300))


def test_the_metric_and_widen_travel_with_a_state(generator):
    memory = ham.store(torch.randn(20, 40, generator=generator), metric="cosine")
    memory.widen = False
    blank = ham.HiddenMemory(40)
    blank.load_state_dict(memory.state_dict())
    assert (blank.metric, blank.widen) == ("cosine", False)
    with pytest.raises(ValueError, match="metric must be one of"):
        blank.metric = "chebyshev"


def test_a_state_that_is_copied_straight_in_brings_its_options(generator):
    patterns, probes = torch.randn(2, 50, 40, generator=generator) * torch.logspace(0, 1, 40)
    source, memory = (
        ham.store(patterns, 32, hidden=True, metric=name) for name in ("manhattan", None)
    )
    assert not torch.equal(memory(probes), source(probes))
    assert torch.equal(
        torch.func.functional_call(memory, source.state_dict(), probes), source(probes)
    )
    for name, tensor in memory.state_dict().items():
        tensor.copy_(source.state_dict()[name])
    assert memory.metric == "manhattan" and torch.equal(memory(probes), source(probes))


def test_a_state_with_stale_codes_loads_right(generator):
    first, second = (ham.store(torch.randn(20, 40, generator=generator)) for _ in range(2))
    first.load_state_dict(second.state_dict() | {"pattern_codes": first.pattern_codes})
    assert is_right(first.recall(0.5 * second.patterns)).all()
