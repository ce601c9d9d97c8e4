import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import hamtorch as ham
from hamtorch.sparse import positions


def recalled(memory, probes, patterns, widen=None):
    return float(
        (memory.recall(probes, widen=widen).state == patterns).flatten(1).all(1).float().mean()
    )


def pruned_recall(memory, **damage):
    return ham.measure_recall(memory, widen=False, **damage).mean


@pytest.fixture(scope="module")
def photographs():
    from sklearn.datasets import load_sample_images

    return torch.from_numpy(np.stack(load_sample_images().images))


def test_chosen_positions_beat_random_ones(digits, generator):
    memory = ham.store(digits[:1500], fan_in=12, hidden=True)
    memory.shortlist = 1
    chosen = pruned_recall(memory, flips=6)
    memory.sources = torch.rand(1500, 64, generator=generator).argsort()[:, :12].int()
    memory.reset_parameters()
    assert chosen > 0.85 and chosen > pruned_recall(memory, flips=6) + 0.3


def test_the_fan_in_grows_until_it_recalls_as_a_full_lookup_does(generator):
    patterns = ham.random_patterns(500, 256, generator=generator)
    calm, noisy = (ham.store(patterns, noise=noise, hidden=True) for noise in (0.02, 0.25))
    assert calm.fan_in == 32 < noisy.fan_in < 256
    assert pruned_recall(noisy, flips=64) > 0.99 > pruned_recall(calm, flips=64)


def test_a_budget_of_connections_covers_inputs_and_readout(digits):
    memory = ham.store(digits[:50], connections=3000, hidden=True)
    assert 3000 - 50 < memory.connections <= 3000
    with pytest.raises(
        ValueError, match=f"readout of these patterns takes {memory.readout_connections:,}"
    ):
        ham.store(digits[:50], connections=500, hidden=True)


def test_photographs_come_back_with_no_options(photographs, generator):
    corners = [
        (each, top, left) for each in (0, 1) for top in (90, 200) for left in range(99, 500, 60)
    ]
    pictures = torch.stack(
        [photographs[each, top : top + 48, left : left + 64] for each, top, left in corners]
    )
    memory = ham.store(pictures)

    def jpeg(picture):
        Image.fromarray(picture.numpy()).save(file := io.BytesIO(), "JPEG", quality=15)
        return np.asarray(Image.open(file))

    assert recalled(memory, np.stack([jpeg(each) for each in pictures]), pictures) == 1
    assert recalled(memory, ham.damage.gaussian(0.2)(pictures, generator), pictures) == 1
    for top, left, grey in ((0, 0, 0), (0, 32, 255), (24, 0, 128), (24, 32, 0)):
        covered = pictures.clone()
        covered[:, top : top + 24, left : left + 32] = grey
        assert recalled(memory, covered, pictures) == 1


def test_the_default_search_recalls_crowded_patterns(photographs, generator):
    patches = photographs[:, :160, :320].unfold(1, 16, 16).unfold(2, 16, 16).flatten(0, 2)
    memory = ham.store(patches, fan_in=32, hidden=True)
    probes = ham.damage.gaussian(0.05)(patches, generator)
    nearest = torch.cdist(probes.flatten(1).double(), patches.flatten(1).double()).argmin(1)
    by_lookup = float((patches[nearest] == patches).flatten(1).all(1).float().mean())
    by_default = recalled(memory, probes, patches)
    memory.widen = False
    assert by_default > recalled(memory, probes, patches) + 0.05
    assert by_default > by_lookup - 0.02


@pytest.mark.parametrize(
    "scales",
    [
        torch.logspace(-6, 6, 40),
        torch.tensor([1e6] * 2 + [1.0] * 38),
        torch.tensor([1e-5, 1.0] * 20),
    ],
)
def test_columns_of_very_different_scales(scales, generator):
    patterns = (torch.randn(400, 40, generator=generator) + 5) * scales
    patterns[7] *= 1e9
    probes = patterns + 0.3 * scales * torch.randn(400, 40, generator=generator)
    # Only the smaller columns say which pattern it is.
    largest = scales.argsort()[-2:]
    probes[:, largest] = patterns.roll(1, 0)[:, largest]
    memory = ham.store(patterns)
    assert min(recalled(memory, probes, patterns, widen) for widen in (True, False)) >= 0.995


def test_tight_clusters_of_continuous_patterns(generator):
    centres = torch.randn(2, 1, 30, generator=generator, dtype=torch.float64)
    patterns = (centres + 1e-9 * torch.randn(2, 150, 30, generator=generator)).flatten(0, 1)
    assert ham.store(patterns, fan_in=8, hidden=True).recall(patterns).pattern.tolist() == [
        *range(300)
    ]


@pytest.mark.parametrize("levels", [(0, 1), range(256)])
def test_patterns_one_position_apart_survive_damage_elsewhere(levels, generator):
    patterns = ham.random_patterns(60, 300, levels, generator=generator)
    patterns[30:] = patterns[:30]
    patterns[30:, 0] = (patterns[30:, 0] + 1) % len(levels)
    probes = torch.cat([patterns[:, :1], ham.corrupt(patterns[:, 1:], 30, generator=generator)], 1)
    memory = ham.store(patterns, fan_in=40, hidden=True)
    assert recalled(memory, probes, patterns) == recalled(memory, probes, patterns, False) == 1


@pytest.mark.parametrize("fan_in", [None, 1])
@pytest.mark.parametrize(
    "patterns",
    [
        [[0, 1, 1, 0]],
        [[0.0] * 50] * 3,
        [[0.5] * 4, [0.5] * 4],
        [[3], [7], [4.5]],
        [[1e-320, 1], [0, 1]],
    ],
    ids=["single", "blank", "constant", "one position", "subnormal"],
)
def test_awkward_sets(patterns, fan_in):
    patterns = np.array(patterns)
    assert (
        ham.store(patterns, fan_in, hidden=True).recall(patterns).state.numpy() == patterns
    ).all()


def test_too_few_inputs_and_clashing_keys_are_reported():
    patterns = torch.eye(12).roll(1, 0) * (torch.arange(12) > 0).unsqueeze(1)
    with pytest.raises(ham.StorageError, match="raise fan_in above 3") as caught:
        ham.store(patterns, fan_in=3, hidden=True)
    partial = ham.store(patterns, fan_in=3, hidden=True, best_effort=True)
    assert partial.stored.all()
    partial.widen = False
    assert list(caught.value.patterns) == (~partial.stored).nonzero()[:, 0].tolist()
    doubled = ham.store(patterns.repeat(2, 1), hidden=True)
    assert torch.equal(doubled.recall(patterns, widen=False).state, patterns)
    with pytest.raises(ham.StorageError, match="keys 0 and 2 are equal but their targets differ"):
        ham.store([[0, 1], [1, 0], [0, 1]], targets=[5, 6, 7], hidden=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"bits": 4}, "8 bits a weight"), ({"wiring": ham.Wiring(fan_out=3)}, "hidden=False")],
)
def test_limits_that_hidden_neurons_cannot_keep_are_refused(options, cause, digits):
    with pytest.raises(ValueError, match=cause):
        ham.store(digits[:5], hidden=True, **options)


def test_adding_patterns_searches_only_for_them_and_for_those_they_confuse(generator, tmp_path):
    patterns = ham.random_patterns(210, 300, generator=generator)
    ham.save(ham.store(patterns[:200], fan_in=48, hidden=True), tmp_path / "m")
    old = ham.load(tmp_path / "m")
    unread = next(place for place in range(300) if place not in old.sources[9])
    patterns[-1] = patterns[9]
    patterns[-1, unread] *= -1
    grown = ham.store(patterns[200:], start=old, seed=1)
    assert (grown.sources[:200] != old.sources).any(1).nonzero().tolist() == [[9]]
    assert torch.equal(grown.patterns, patterns) and recalled(grown, patterns, patterns, False) == 1
    assert (old.count, grown.fan_in) == (200, 48)


def test_blocks_and_progress_do_not_change_the_result(digits, monkeypatch, capsys):
    whole = ham.store(digits[:60], fan_in=8, hidden=True)
    monkeypatch.setattr(positions, "_BLOCK_WORK", 1)
    assert torch.equal(ham.store(digits[:60], 8, hidden=True, progress=True).sources, whole.sources)
    assert "0/60" in capsys.readouterr().err


def test_processes_share_the_search(digits, monkeypatch):
    whole, parts = ham.store(digits[:60], fan_in=8, hidden=True), {}
    for rank in (1, 0):

        def gather(value, rank=rank):
            parts[rank] = value
            return [parts.get(0, value), parts[1]]

        monkeypatch.setattr(
            positions, "shard", lambda total, rank=rank: range(30 * rank, 30 * rank + 30)
        )
        monkeypatch.setattr(positions, "gather", gather)
        memory = ham.store(digits[:60], fan_in=8, hidden=True, best_effort=True)
    assert torch.equal(memory.sources, whole.sources)


def test_it_does_without_lightning():
    code = "import sys, hamtorch; hamtorch.store([[0.5, 1.5], [2.5, 1]])\n"
    code += "assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_on_a_gpu(cuda, digits):
    patterns = digits[:100].to(cuda)
    assert torch.equal(ham.store(patterns, 16, hidden=True).recall(patterns).state, patterns)
