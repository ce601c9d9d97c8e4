"""The lookup gives exactly the nearest patterns, by SciPy's distances."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist

import hamtorch as ham
from hamtorch.maths.metrics import ANGULAR, METRICS
from hamtorch.ops import decompositions
from hamtorch.sparse import lookup as lookup_module
from hamtorch.sparse.lookup import lookup
from tests.stand_in import StandIn

OPERATOR = torch.ops.hamtorch.lookup.default
SCIPY_NAMES = {"manhattan": "cityblock", "mismatch": "hamming"}
plain_lookup = decompositions()[OPERATOR]


def one_at_a_time(probes, known, *arguments):
    masks = [None] * len(probes) if known is None else known.split(1)
    results = [lookup(*row, *arguments) for row in zip(probes.split(1), masks, strict=True)]
    return tuple(map(torch.cat, zip(*results, strict=True)))


every_metric = pytest.mark.parametrize("metric", METRICS)
every_path = pytest.mark.parametrize("search", [lookup, one_at_a_time, plain_lookup])


def scipy_distances(probes, known, patterns, metric):
    known = torch.ones_like(probes, dtype=torch.bool) if known is None else known
    name = SCIPY_NAMES.get(metric, metric)
    rows = [
        cdist(probe[None, mask].double(), patterns[:, mask].double(), name)
        for probe, mask in zip(probes, known, strict=True)
    ]
    return torch.from_numpy(np.concatenate(rows))


def assert_nearest(results, expected):
    indices, distances = results
    best = expected.sort().values[:, : indices.shape[1]]
    torch.testing.assert_close(distances, best, rtol=1e-11, atol=1e-13)
    torch.testing.assert_close(expected.gather(1, indices), best, rtol=1e-11, atol=1e-13)
    assert (indices.sort().values.diff() > 0).all()


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


DATA = {
    "normal": lambda: normal(440, 33),
    "levels": lambda: normal(440, 40).mul(2).round(),
    "offset": lambda: normal(440, 33) + 1e6,
    "clusters": lambda: normal(4, 33).repeat(110, 1) + 1e-5 * normal(440, 33),
    "heavy tails": lambda: normal(440, 20) / normal(440, 20),
    "unlike columns": lambda: normal(440, 20) * torch.logspace(-3, 5, 20),
    "about one step apart": lambda: normal(2, 90).repeat(220, 1) + 1e-3 * normal(440, 90),
    "several blocks": lambda: normal(140, 1501),
}


@every_metric
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("masks", [0, 1, 37])
def test_results_are_scipys(metric, data, masks):
    values = DATA[data]()
    probes, patterns = values[:37], values[35:]
    known = (torch.rand(masks, values.shape[1]) < 0.7).expand_as(probes) if masks else None
    expected = scipy_distances(probes, known, patterns, metric)
    if masks:
        probes = probes.masked_fill(~known, torch.nan)
    for search in (lookup, plain_lookup):
        assert_nearest(search(probes, known, patterns, metric, 3), expected)


@every_metric
def test_any_two_dtypes(metric):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.long]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    values = torch.randint(4, (30, 50))
    for probe_dtype in dtypes:
        for pattern_dtype in dtypes:
            probes = values[:5].to(probe_dtype)
            patterns = values[3:].to(pattern_dtype)
            expected = scipy_distances(probes, None, patterns, metric)
            assert_nearest(lookup(probes, None, patterns, metric, 2), expected)


@every_metric
@every_path
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**-500, 2.0**120, 2.0**1010])
def test_magnitude_changes_only_the_units(search, metric, scale):
    probes, patterns = normal(5, 9), normal(60, 9)
    indices, distances = search(probes * scale, None, patterns * scale, metric, 3)
    if metric in ("euclidean", "manhattan"):
        distances = distances / scale
    assert_nearest((indices, distances), scipy_distances(probes, None, patterns, metric))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_filter_allows_for_the_worst_rounding(metric):
    # Along the diagonal every position rounds the same way. The ends fix a coarse grid.
    line = torch.cat([torch.rand(300) * 2e-3, torch.tensor([-1.0, 1.0]).repeat(100)])
    patterns = line[torch.randperm(500), None].expand(-1, 64)
    probes = (torch.rand(200, 1) * 2e-3).expand(-1, 64)
    expected = scipy_distances(probes, None, patterns, metric)
    assert_nearest(lookup(probes, None, patterns, metric, 1), expected)


@every_path
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "mismatch"])
@pytest.mark.parametrize("k", [1, 7, 301])
def test_ties_go_to_the_lower_index(search, metric, k):
    probes, patterns = torch.randint(2, (9, 6)), torch.randint(2, (301, 6))
    expected = scipy_distances(probes, None, patterns, metric).sort(stable=True).indices
    assert torch.equal(search(probes, None, patterns, metric, k)[0], expected[:, :k])


@every_path
@pytest.mark.parametrize("metric", ANGULAR)
def test_multiples_go_by_euclidean_distance(search, metric):
    patterns = normal(11) * torch.tensor([[3], [1], [0.7], [2.1], [1]], dtype=torch.float64)
    indices, _ = search(patterns[:4], None, patterns, metric, 3)
    assert indices.tolist() == [[0, 3, 1], [1, 4, 2], [2, 1, 4], [3, 0, 1]]


@every_path
@pytest.mark.parametrize("metric", ANGULAR)
def test_small_angles_keep_their_digits(search, metric):
    line = torch.linspace(-1, 1, 9, dtype=torch.float64)
    bend = line.square() - line.square().mean()
    patterns = torch.stack([line + 2e-9 * bend, 5 * (line + 1e-9 * bend)])
    assert search(line.repeat(4, 1), None, patterns, metric, 1)[0].eq(1).all()


@every_path
@pytest.mark.parametrize(("metric", "level"), [("cosine", 0.0), ("correlation", 0.1)])
@pytest.mark.parametrize("masked", [False, True])
def test_vectors_without_a_direction(search, metric, level, masked):
    line = torch.arange(7.0, dtype=torch.float64) - 3
    patterns = torch.stack(
        [line, torch.full_like(line, level), -line, torch.full_like(line, 3 * level)]
    )
    known = None
    if masked:
        patterns = torch.cat([normal(4, 1), patterns], 1)
        known = (torch.arange(8) > 0).expand(4, -1)
    indices, distances = search(patterns, known, patterns, metric, 4)
    table = torch.empty_like(distances).scatter(1, indices, distances)
    expected = [[0, 1, 2, 1], [1, 0, 1, 0], [2, 1, 0, 1], [1, 0, 1, 0]]
    torch.testing.assert_close(table, torch.tensor(expected).double())


@every_path
def test_mismatch_takes_float32_and_float64_as_the_same_numbers(search):
    values = torch.tensor([[0.1, 0.2], [0.3, 0.2]], dtype=torch.float64)
    for probes, patterns in [(values, values.float()), (values.float(), values)]:
        assert search(probes, None, patterns, "mismatch", 2)[1].tolist() == [[0, 0.5]] * 2
    ids = torch.tensor([[2.0**24 + 1], [2.0**24]], dtype=torch.float64)
    assert search(ids[1:].float(), None, ids, "mismatch", 1)[0].item() == 1


@every_metric
def test_batches_threads_and_autocast_change_no_bit(metric, monkeypatch):
    probes, patterns = torch.randn(21, 70).round(), torch.randn(500, 70).round()
    arguments = (probes, torch.rand(21, 70) < 0.8, patterns, metric, 4)
    expected = lookup(*arguments)
    results = [one_at_a_time(*arguments)]
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with torch.autocast("cpu"):
                results.append(lookup(*arguments))
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setattr(lookup_module, "BLOCK_VALUES", 700)
    results.append(lookup(*arguments))
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
    torch.testing.assert_close(plain_lookup(*arguments), expected)


@every_metric
@pytest.mark.parametrize("rows", [0, 1, 5])
def test_values_that_are_not_finite_still_give_indices(metric, rows):
    probes = torch.tensor([torch.nan, torch.inf, 1]).expand(rows, 3)
    indices, _ = lookup(probes, None, torch.randn(6, 3), metric, 6)
    assert torch.equal(indices.sort().values, torch.arange(6).expand(rows, 6))


class Lookup(torch.nn.Module):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric
        self.patterns = torch.nn.Buffer(torch.randn(20, 6))

    def forward(self, probes):
        return lookup(probes, probes > -1, self.patterns, self.metric, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("metric", ["correlation", "mismatch"])
def test_traces_serve_any_batch_size(metric):
    model, example, probes = Lookup(metric), torch.randn(3, 6), torch.randn(7, 6)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (example,), dynamic_shapes=(batch,))
    assert "hamtorch.lookup" in str(program.graph)
    plain = program.run_decompositions(decompositions())
    for traced in (program.module(), plain.module(), torch.jit.trace(model, example)):
        torch.testing.assert_close(traced(probes), model(probes))
    mapped = [result[:, 0] for result in torch.vmap(model)(probes[:, None])]
    torch.testing.assert_close(mapped, list(model(probes)))


@pytest.mark.parametrize("rows", [1, 5])
def test_opcheck(rows):
    probes = torch.randn(6, rows).T
    torch.library.opcheck(OPERATOR, (probes, probes > -1, torch.randn(9, 6), "cosine", 2))


@every_metric
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_other_devices(metric, kind):
    arguments = (torch.randn(5, 9), torch.rand(5, 9) < 2, torch.randn(20, 9))
    with StandIn(kind, deterministic=True) as stand_in:
        results = lookup(*[tensor.to(stand_in.device) for tensor in arguments], metric, 2)
        assert results[0].device == stand_in.device
        results = [result.cpu() for result in results]
    torch.testing.assert_close(
        results, list(lookup(*arguments, metric, 2)), check_dtype=False, rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probes": torch.ones(3)}, "probes must"),
        ({"known": torch.ones(1, 3).bool()}, "known must"),
        ({"patterns": torch.ones(4, 2)}, "patterns must"),
        ({"metric": "l2"}, "'euclidean', 'manhattan'"),
        ({"k": 5}, "k must"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(change, message):
    arguments = {"probes": torch.ones(2, 3), "known": None, "patterns": torch.ones(4, 3)}
    with pytest.raises(ValueError, match=message):
        OPERATOR(**(arguments | {"metric": "cosine", "k": 1} | change))


@pytest.fixture(scope="module")
def memory():
    patterns = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)).sign()
    return ham.store(patterns, hidden=False)


def test_nearest_keeps_the_batch_shape_and_defaults_to_manhattan(memory):
    probes = torch.randn(2, 6, 4, 5)
    pattern, distance = memory.nearest(probes, k=2)
    expected = torch.cdist(probes.flatten(2), memory.patterns.flatten(1), p=1).sort()
    assert torch.equal(pattern, expected.indices[..., :2])
    torch.testing.assert_close(distance, expected.values[..., :2])
    assert memory.nearest(probes[0, 0].flatten())[0].shape == (1,)
    assert memory.nearest(probes[:0])[0].shape == (0, 6, 1)
    for dtype, wanted in [(torch.int8, torch.float32), (torch.float64, torch.float64)]:
        assert memory.nearest(probes.to(dtype))[1].dtype == wanted


@every_metric
def test_nearest_honours_known(memory, metric):
    known = torch.rand(3, 4, 5) < 0.8
    known[2] = False
    probes = memory.patterns.masked_fill(~known, torch.nan)
    pattern, distance = memory.nearest(probes, 1, known, metric=metric)
    assert pattern.tolist() == [[0], [1], [-1]]
    assert distance.tolist() == [[0], [0], [torch.inf]]


def test_nearest_rounds_probes_and_matches_headings():
    frame = pd.DataFrame({"a": [0.0, 1.0], "b": [1.0, 0.0], "c": [1.0, 1.0]})
    memory = ham.store(frame, hidden=True)
    probes = frame[["b", "c", "a"]] + 0.25
    for rounds, expected in [(False, 0.75), (True, 0)]:
        memory.rounds_probes = rounds
        pattern, distance = memory.nearest(probes, metric="manhattan")
        assert (pattern.tolist(), distance.tolist()) == ([[0], [1]], [[expected]] * 2)


def test_nearest_refuses_bad_arguments(memory):
    for options, message in [
        ({"k": 4}, "at most"),
        ({"k": 0}, "k must"),
        ({"metric": ""}, "one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            memory.nearest(torch.ones(20), **options)
    with pytest.raises(ValueError, match="must be finite"):
        memory.nearest(torch.full((20,), torch.nan))
    with pytest.raises(ValueError, match="does not know its patterns"):
        ham.AssociativeMemory(ham.HebbianLayer(4, 4)).nearest(torch.ones(4))
