"""The fuller search, records and support: against NumPy's formulas, and kernel against plain."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

import hamtorch as ham
from hamtorch.maths import doubt, records
from hamtorch.ops import decompositions
from hamtorch.sparse import dispatch, search

OPS = torch.ops.hamtorch


def not_flat(probe):
    detail = np.ones(len(probe), bool)
    for start in range(len(probe) - 8):
        if (probe[start : start + 6] == probe[start + 3 : start + 9]).all():
            detail[start : start + 9] = False
    return detail


def correlation(first, second):
    return np.corrcoef(first, second)[0, 1] if first.std() and second.std() else 0


def reference_bits(probe, pattern, known):
    """The four descriptions of maths/widening.py, for bytes."""
    seen = np.ones(len(probe), bool) if known is None else known
    detail = not_flat(probe) if known is None else known
    errors = [abs(probe - pattern)[part] for part in (detail, seen & ~detail)]
    bits = [len(part) * math.log2(1 + 2 * part.mean()) if len(part) else 0 for part in errors]
    laplace = bits[0] + bits[1] / 16
    fit = max(correlation(probe[seen], pattern[seen]), 0)
    line = seen.sum() / 2 * math.log2(1 + 12 * probe[seen].var() * (1 - fit**2))
    table = np.histogram2d(pattern[detail], probe[detail], 16, [[0, 256]] * 2)[0]
    mapped = sum(row.sum() * entropy(row, base=2) for row in table if row.any())
    inner = detail & (probe > 0) & (probe < 255)
    copied = 8 * (inner.sum() ** 2 - (probe == pattern)[inner].sum() ** 2) / max(detail.sum(), 1)
    return laplace + line + mapped + copied


def random_codes(generator, rows, size, top):
    """Runs of equal values, so that some positions are flat."""
    values = torch.randint(top + 1, (rows, size), generator=generator, dtype=torch.uint8)
    values[:, size // 3 : size // 2] = values[:, :1]
    return values


def ranked(codes, known, patterns, top, k, groups=None):
    """The kernel's nominees, after pattern 0, and their bits. The plain definition must agree."""
    groups = torch.arange(len(patterns)) if groups is None else groups
    first = torch.zeros(len(codes), 1, dtype=torch.long)
    arguments = (
        codes,
        known,
        patterns,
        patterns,
        groups,
        first,
        torch.zeros(1),
        torch.ones(1),
        top,
        k,
    )
    result = OPS.rank(*arguments)
    torch.testing.assert_close(result, decompositions()[OPS.rank.default](*arguments))
    return result[:2]


@given(st.integers(1, 70), st.integers(16, 140), st.sampled_from([1, 255]), st.booleans())
def test_nominees_and_their_bits_follow_the_formulas(count, size, top, masked):
    generator = torch.Generator().manual_seed(count * size)
    patterns, codes = (random_codes(generator, rows, size, top) for rows in (count, 2))
    known = torch.rand(2, size, generator=generator) < 0.7 if masked else None
    k = min(3, count)
    codes[0, ::2] = patterns[0, ::2]
    nominees, lengths = ranked(codes, known, patterns, top, k)

    stored = patterns.double().numpy()
    for row, probe in enumerate(codes.double().numpy()):
        seen = known[row].numpy() if masked else None
        distances = abs(stored - probe)[:, seen if masked else not_flat(probe)].sum(1)
        assert nominees[row, 1 : 1 + k].tolist() == distances.argsort(kind="stable")[:k].tolist()
        filled = np.where(seen, probe, probe[seen].mean() // 1) if masked else probe
        fits = np.array([correlation(filled, pattern) for pattern in stored])
        assert fits[nominees[row, 1 + k :].tolist()] == pytest.approx(np.sort(fits)[::-1][:k])
        scale = 255 // top
        bits = [reference_bits(scale * probe, scale * stored[at], seen) for at in nominees[row]]
        assert lengths[row].tolist() == pytest.approx(bits, abs=1e-3)


@pytest.mark.parametrize("group_count", [2, 9])
def test_each_lookup_nominates_the_best_of_each_group(group_count, generator):
    patterns, codes = (
        torch.randint(2, (rows, 40), generator=generator).byte() for rows in (3000, 30)
    )
    groups = torch.randint(group_count, (3000,), generator=generator)
    nominees, _ = ranked(codes, torch.ones(30, 40, dtype=torch.bool), patterns, 1, 4, groups)
    for probe, found in zip(codes, nominees[:, 1:5].tolist(), strict=True):
        best = {}
        for index in (patterns != probe).sum(1).argsort(stable=True).tolist():
            best.setdefault(int(groups[index]), index)
        assert found == [*best.values(), 0, 0][:4]


def test_sums_over_long_bright_patterns_do_not_overflow():
    patterns = torch.full((3, 70_001), 255, dtype=torch.uint8)
    patterns[0, ::2] = 0
    patterns[1, ::4] = 9
    nominees, lengths = ranked(patterns[1:2], None, patterns, 255, 3)
    assert nominees[0, [1, 4]].tolist() == [1, 1] and lengths[0, 1] == 0


def test_support_is_one_at_the_answer_and_zero_halfway():
    patterns = torch.tensor([[0, 40, 80, 120], [120, 0, 40, 80]], dtype=torch.uint8).repeat(1, 500)
    probes = torch.stack([patterns[0], patterns[0] // 2 + patterns[1] // 2, patterns[0] // 4 + 7])
    answer = torch.zeros(3, dtype=torch.long)
    by_distance, by_correlation = doubt.support(
        probes, None, patterns, answer, answer[:, None] + 1
    )[:, 0].T
    # The dimmed copy is 7 + 23 + 53 + 83 from its pattern, and 113 + 17 + 13 + 43 from the rival.
    assert by_distance.tolist() == pytest.approx([1, 0, (186 - 166) / 240])
    assert by_correlation.tolist() == pytest.approx([1, 0, 1], abs=1e-3)


def test_a_record_costs_what_its_fields_do():
    patterns = torch.tensor([[0.0, 10], [1, 30], [1, 50], [0, 90]]).double()
    fields = records.fields_of(patterns, torch.ones(1).double())
    # Steps of 1 and 20, from 2 and 4 values. Both widths are a quarter of a step.
    assert fields.flatten().tolist() == pytest.approx([4, 0.2, 0.3, 0.3, 0.05, 0.025, 1, 1, 1, 20])

    def likelihood(first_gap, second_gap):
        first = 0.6 * (first_gap == 0) + 0.3 / (1 + (4 * first_gap) ** 2) + 0.05
        second = 0.6 * (second_gap == 0) + 0.3 / (1 + (second_gap / 5) ** 2) + 0.025
        variance = (first_gap**2 + second_gap**2 + (1 + 400) / 12) / 2
        return first * second + 20 / (2 * math.pi * math.e * variance)

    probe, nominees = torch.tensor([[1.0, 10]]), torch.tensor([[0, 1]])
    expected = [math.log2(likelihood(0, 0) / likelihood(*gaps)) for gaps in ((1, 0), (0, 20))]
    lengths = records.description_lengths(probe, None, patterns, fields, nominees)
    assert lengths[0].tolist() == pytest.approx(expected)


def damaged_probes(patterns, generator, rows):
    """From clean to never stored, so that some are clear and some widen."""
    flat = patterns.flatten(1)
    probes = flat[torch.arange(rows) % len(flat)]
    others = flat[
        torch.randint(len(flat), probes.shape, generator=generator), torch.arange(flat.shape[1])
    ]
    replaced = torch.rand(probes.shape, generator=generator) < torch.linspace(0, 1, rows)[:, None]
    probes = torch.where(replaced, others, probes)
    if flat.is_floating_point() and flat.shape[1] > 32:
        probes[1::4, ::3] = 1e4
    probes[::5, flat.shape[1] // 2 :] = flat.min()
    return probes


KINDS = {
    "bytes": lambda noise: (noise * 255).byte(),
    "bits": lambda noise: noise > 0.5,
    "signs": lambda noise: (noise > 0.5) * 2.0 - 1,
    "floats": lambda noise: (noise - 0.5).cumsum(1),
    "wide table": lambda noise: noise * torch.logspace(-3, 3, 75),
    "records": lambda noise: (noise[:, :7] * torch.logspace(0.3, 4, 7)).floor(),
}


@pytest.fixture(scope="module", params=KINDS)
def memory(request):
    noise = torch.rand(150, 75, generator=torch.Generator().manual_seed(0))
    return ham.store(KINDS[request.param](noise), hidden=True)


def outcome(memory, probes, known=None, **options):
    result = memory.recall(probes, known=known, **options)
    return result.pattern, result.distance, result.doubtful


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("widen", [True, False])
def test_kernels_batches_and_chunks_change_nothing(memory, widen, masked, generator, monkeypatch):
    probes = damaged_probes(memory.patterns, generator, 70)
    known = torch.rand(probes.shape, generator=generator) < 0.6 if masked else None
    expected = outcome(memory, probes, known, widen=widen)
    # Short rows under a mask are never clear, and so are all doubtful unless the search widens.
    assert 0 < expected[2].sum() < len(probes) or (masked and not widen)

    singly = [
        outcome(memory, probes[at], known[at] if masked else None, widen=widen) for at in range(70)
    ]
    torch.testing.assert_close(tuple(map(torch.stack, zip(*singly, strict=True))), expected)
    monkeypatch.setattr(search, "_CHUNK_ROWS", 32)
    torch.testing.assert_close(outcome(memory, probes, known, widen=widen), expected)
    for name in ("can_call_kernel", "runs_operator"):
        monkeypatch.setattr(dispatch, name, lambda *tensors: False)
    torch.testing.assert_close(outcome(memory, probes, known, widen=widen), expected)


@pytest.mark.parametrize("stray", [None, 0.25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_large_batch_of_two_levels_gives_what_its_parts_do(dtype, stray, generator):
    patterns = ham.random_patterns(50, 300, generator=generator).to(dtype)
    memory = ham.store(patterns, hidden=True)
    probes = damaged_probes(patterns, generator, 1000)
    if stray is not None:
        probes[1, 7] = stray
    parts = zip(*(outcome(memory, part) for part in probes.split(100)), strict=True)
    torch.testing.assert_close(outcome(memory, probes), tuple(map(torch.cat, parts)))


def operator_arguments(generator):
    """The arguments of each operator, by name."""
    memory = ham.store(torch.rand(20, 40, generator=generator), hidden=True)
    probes = damaged_probes(memory.patterns, generator, 6)
    known = torch.rand(6, 40, generator=generator) < 0.8
    indices = torch.randint(20, (6, 4), generator=generator)
    stored = {"patterns": memory.patterns, "codes": memory.pattern_codes, **memory.coding._asdict()}
    groups = {"groups": torch.arange(20) % 7}
    stored |= {"probes": probes, "known": known}
    neurons = {"sources": memory.sources, "weight": memory.weight.detach(), "length": 4}
    screened = {"listed": indices, "errors": indices[:, 1].clone(), "is_clear": known[:, 0].clone()}
    on_codes = {
        "codes": memory.coding.encode(probes),
        "seen": known,
        "mask": known.roll(1) & known,
        "rivals": indices,
    }
    on_codes["patterns"] = memory.pattern_codes
    fields = records.fields_of(memory.patterns[:, :5], memory.gain)
    rows = {"probes": probes[:, :5], "known": known[:, :5], "patterns": memory.patterns[:, :5]}
    return {
        "screen": stored | neurons,
        "widen": stored | screened | groups,
        "rank": stored | groups | {"rivals": indices, "k": 2},
        "is_supported": on_codes
        | groups
        | {
            "answer": torch.arange(6),
            "if_unopposed": known[:, 1].clone(),
        },
        "nominate_records": rows | groups | {"fields": fields, "k": 3},
    }


@pytest.mark.parametrize("name", ["screen", "widen", "rank", "is_supported", "nominate_records"])
def test_operators_pass_opcheck_and_equal_their_plain_definitions(name, generator):
    named, operator = operator_arguments(generator)[name], getattr(OPS, name).default
    arguments = tuple(named[argument.name] for argument in operator._schema.arguments)
    torch.library.opcheck(operator, arguments)
    torch.testing.assert_close(operator(*arguments), decompositions()[operator](*arguments))


@pytest.mark.parametrize(
    ("name", "argument", "spoil"),
    [
        ("screen", "codes", lambda codes: codes[:5]),
        ("screen", "codes", lambda codes: codes.float()),
        ("screen", "patterns", lambda patterns: patterns[:5]),
        ("screen", "sources", lambda sources: sources + 20),
        ("screen", "length", lambda length: 21),
        ("rank", "patterns", lambda patterns: patterns[:, :35]),
        ("rank", "rivals", lambda rivals: rivals + 20),
        ("rank", "rivals", lambda rivals: rivals[:2]),
        ("rank", "codes", lambda codes: codes[:3]),
        ("rank", "k", lambda k: 21),
        ("rank", "top", lambda top: 0),
        ("is_supported", "answer", lambda answer: answer - 1),
        ("is_supported", "answer", lambda answer: answer[:2]),
        ("is_supported", "rivals", lambda rivals: rivals + 20),
        *(
            (name, "groups", lambda groups: groups[:5])
            for name in ("is_supported", "rank", "nominate_records")
        ),
        ("is_supported", "if_unopposed", lambda flags: flags[:1]),
        ("nominate_records", "fields", lambda fields: fields[:, :2]),
        ("nominate_records", "patterns", lambda patterns: patterns[:, :2]),
        ("nominate_records", "k", lambda k: 0),
    ],
)
def test_operators_refuse_what_would_take_them_out_of_bounds(name, argument, spoil, generator):
    arguments = operator_arguments(generator)[name]
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises(ValueError, match=argument):
        getattr(OPS, name)(**arguments)
