"""The CPU kernels and plain torch, against the documented rule in plain Python."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hamtorch.maths.matching import Coding
from hamtorch.sparse import matching
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.sparse.positions import choose_positions

OPS = torch.ops.hamtorch


def reference_match(layer, probe, length):
    """(winner, summed errors) for one probe."""
    low, gain = (each.expand(len(probe)).tolist() for each in layer.coding[:2])
    top = layer.coding.top
    cap = {1: 1, 255: 72}[top]
    codes = [
        min(max(math.ceil((x - a) * b - 0.5), 0), top)
        for x, a, b in zip(probe, low, gain, strict=True)
    ]
    wanted = ((layer.weight + 1) * top / 2).round().clamp(0, top).tolist()
    scores = [
        sum(min(abs(codes[j] - code), cap) for j, code in zip(*neuron, strict=True))
        for neuron in zip(layer.sources.tolist(), wanted, strict=True)
    ]
    found = []
    for neuron in sorted(range(len(scores)), key=scores.__getitem__)[:length]:
        rank = total = 0
        for j, value in enumerate(layer.patterns[neuron].tolist()):
            error = math.ceil(256 * min(abs(probe[j] - value) * gain[j], 2 * cap))
            flat = top > 1 and j >= 4 and len(set(probe[j - 4 : j + 1])) == 1
            rank, total = rank + (1 if flat else 8) * error, total + min(error, 256 * cap)
        found.append((rank, neuron, total))
    return min(found)[1:]


def random_layer(generator, count, size, fan_in, top, dtype=torch.float32):
    patterns = torch.randint(2 if top == 1 else 4, (count, size), generator=generator)
    gain = torch.ones(1) if top == 1 else 20 + 60 * torch.rand(size, generator=generator)
    return HiddenLayer(
        torch.randint(size, (count, fan_in), generator=generator, dtype=torch.int32),
        2.2 * torch.rand(count, fan_in, generator=generator) - 1.1,
        patterns.to(dtype),
        Coding(torch.zeros_like(gain).double(), gain.double(), top),
    )


def matched(layer, probes, known, length):
    return torch.stack(layer.check(probes, known, layer.shortlist(probes, known, length)))


def in_plain_torch(layer, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matching, "_shortlist", matching.plain_shortlist)
        patch.setattr(matching, "check", matching.plain_check)
        patch.setattr("hamtorch.maths.matching.BLOCK_VALUES", 2**14)
        return matched(layer, *arguments)


@given(
    st.integers(1, 30),
    st.integers(1, 20),
    st.integers(1, 20),
    st.integers(1, 5),
    st.sampled_from([1, 255]),
    st.sampled_from(
        [torch.uint8, torch.int8, torch.int16, torch.int32, torch.long, torch.half, torch.double]
    ),
)
def test_both_paths_follow_the_rule(count, size, fan_in, length, top, dtype):
    generator = torch.Generator().manual_seed(count * size)
    layer = random_layer(generator, count, size, fan_in, top, dtype)
    # Halves fall on ties, and repeats make flat runs.
    probes = torch.randint(-1, 8 if top > 1 else 4, (6, size), generator=generator) / 2
    probes[:3, size // 2 :] = 0
    expected = torch.tensor([reference_match(layer, probe, length) for probe in probes.tolist()]).T
    assert torch.equal(matched(layer, probes, None, length), expected)
    assert torch.equal(in_plain_torch(layer, probes, None, length), expected)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("rows", "count", "size", "fan_in", "top", "length"),
    [
        (700, 90, 70, 21, 1, 1),
        (700, 90, 70, 62, 1, 4),
        (530, 90, 100, 63, 1, 4),
        (1, 4000, 70, 19, 1, 1),
        (20, 30, 600, 600, 1, 1),
        (150, 90, 70, 40, 255, 8),
        (2, 3000, 70, 40, 255, 8),
        (20, 30, 1200, 1000, 255, 3),
        (9, 20, 2500, 60, 255, 4),
    ],
)
def test_threaded_kernels_match_plain_torch(
    rows, count, size, fan_in, top, length, masked, generator
):
    layer = random_layer(generator, count, size, fan_in, top)
    probes = torch.randint(2 if top == 1 else 4, (rows, size), generator=generator).byte()
    probes[:, 1021:1030] = 1
    known = torch.rand(rows, size, generator=generator) < 0.9 if masked else None
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        found = matched(layer, probes, known, length)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(found, in_plain_torch(layer, probes, known, length))


def test_a_long_pattern_follows_the_rule_too(generator):
    layer = random_layer(generator, 6, 1500, 5, 255)
    probes = torch.randint(4, (3, 1500), generator=generator)
    expected = torch.tensor([reference_match(layer, probe, 2) for probe in probes.tolist()]).T
    assert torch.equal(matched(layer, probes, None, 2), expected)


def test_sources_outside_the_pattern_are_refused(generator):
    layer = random_layer(generator, 5, 10, 4, 1)
    for stray in (10, -1):
        layer.sources[2, 1] = stray
        for probes in (layer.patterns, layer.patterns[:1]):
            with pytest.raises(ValueError, match="positions below"):
                layer.match(probes, None, 1)


def operator_arguments(generator, top=255, masked=False, size=10):
    """The arguments of each operator, by name."""
    layer = random_layer(generator, 20, size, 4, top)
    probes = 3 * torch.rand(5, size, generator=generator)
    known = torch.rand(5, size, generator=generator) < 0.8 if masked else None
    search = {"probes": probes, "known": known, **layer.coding._asdict()}
    neurons = {"sources": layer.sources, "weight": layer.weight}
    candidates = torch.randint(20, (5, 3), generator=generator)
    return {
        "shortlist": search | neurons | {"length": 3},
        "check": search | {"patterns": layer.patterns, "candidates": candidates},
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("shortlist", {}),
        ("shortlist", {"top": 1, "masked": True, "size": 100}),
        ("check", {}),
        ("check", {"top": 1, "masked": True}),
    ],
)
def test_operators_pass_opcheck_and_equal_their_plain_definitions(name, options, generator):
    named, operator = operator_arguments(generator, **options)[name], getattr(OPS, name).default
    arguments = tuple(named[argument.name] for argument in operator._schema.arguments)
    torch.library.opcheck(operator, arguments)
    plain = getattr(matching, f"plain_{name}")
    torch.testing.assert_close(operator(*arguments), plain(*arguments), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "argument", "spoil"),
    [
        ("shortlist", "sources", lambda sources: sources + 5),
        ("shortlist", "sources", lambda sources: sources.long() + 2**32),
        ("shortlist", "sources", lambda sources: sources.float()),
        ("shortlist", "weight", lambda weight: weight.repeat(1000, 1)),
        ("shortlist", "known", lambda known: known[:2]),
        ("shortlist", "low", lambda low: low[:3]),
        ("shortlist", "length", lambda length: 0),
        ("shortlist", "length", lambda length: 21),
        ("shortlist", "top", lambda top: 256),
        ("check", "patterns", lambda patterns: patterns[:, :3]),
        ("check", "candidates", lambda candidates: candidates + 10),
        ("check", "candidates", lambda candidates: candidates - 10),
        ("check", "candidates", lambda candidates: candidates[:0]),
        ("check", "candidates", lambda candidates: candidates[:, :0]),
        ("check", "known", lambda known: known[:, :3]),
        ("check", "gain", lambda gain: gain.repeat(2)),
        ("check", "probes", lambda probes: probes[0]),
    ],
)
def test_operators_refuse_what_would_take_them_out_of_bounds(name, argument, spoil, generator):
    arguments = operator_arguments(generator, masked=True)[name]
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises(ValueError, match=argument):
        getattr(OPS, name)(**arguments)


def positions(codes, fan_in, shape=None):
    codes = np.asarray(codes, np.uint8)
    return choose_positions(
        codes, shape or codes.shape[1:], fan_in, np.arange(len(codes)), 0, False
    )


def test_the_search_finds_the_one_position_that_tells_a_pattern_from_all_others():
    assert positions(np.eye(40), 1)[:, 0].tolist() == list(range(40))
    # Far more positions vary here than the search looks at.
    codes = np.random.default_rng(0).integers(2, size=(12, 30_000))
    codes[7] = codes[3]
    codes[7, 29_123] ^= 1
    assert all(29_123 in positions(codes, 16)[twin] for twin in (3, 7))


def test_positions_are_distinct_and_spread_over_every_quarter():
    codes = np.random.default_rng(0).integers(100, size=(10, 40, 40))
    codes[:, :20, :20] *= 2
    chosen = positions(codes.reshape(10, -1), 128, (40, 40))
    for each in (chosen, positions(codes.reshape(10, -1), 1500)):
        assert (each.diff() > 0).all()
    assert ((chosen // 40 < 20) & (chosen % 40 < 20)).float().mean() < 0.6
