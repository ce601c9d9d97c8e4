import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import hamtorch as ham


def recalls(layer, keys, values):
    """Whether each key gives its value."""
    return ((layer(keys) - values).abs() < 0.02).all(-1)


@given(
    size=st.integers(1, 40),
    scale=st.sampled_from([1e-20, 1, 255, 1e25]),
    offset=st.sampled_from([0, 1000]),
    batch=st.sampled_from([1, 7, 30]),
)
def test_a_written_key_returns_its_value(size, scale, offset, batch):
    torch.manual_seed(size)
    keys, values = scale * (offset + torch.randn(30, size)), torch.randn(30, 3)
    layer = ham.MemoryLayer(size, 3, 40)
    for rows in torch.arange(30).split(batch):
        layer.write(keys[rows], values[rows])
    assert recalls(layer, keys, values).sum() >= (30 if size > 1 else 28)
    assert torch.equal(layer.values[:30], values)
    assert layer.usage.tolist() == [1] * 30 + [0] * 10


@pytest.mark.parametrize("options", [{}, {"heads": 3}, {"fan_in": 32}])
def test_damaged_patterns_recall_themselves(options, generator):
    patterns = ham.random_patterns(200, 128, generator=generator)
    layer = ham.MemoryLayer.from_patterns(patterns, **options)
    probes = ham.corrupt(patterns, flips=6, generator=generator)
    assert (layer(probes).sign() == patterns).all(1).float().mean() > 0.97


@pytest.mark.parametrize("min_usage", [0, 0.25])
def test_free_slots_are_not_read_until_training_needs_them(min_usage):
    keys, inputs = torch.randn(5, 1), torch.randn(500, 1)
    layer = ham.MemoryLayer.from_patterns(keys, keys.sin(), slots=2000, min_usage=min_usage)
    expected = ham.MemoryLayer.from_patterns(keys, keys.sin())(inputs)
    torch.testing.assert_close(layer(inputs), expected, atol=1e-3, rtol=0)
    for step in range(200):
        layer(inputs[:2]).sum().backward()
        if step == 10:
            torch.testing.assert_close(layer(inputs), expected, atol=1e-3, rtol=0)
    assert torch.allclose(layer(inputs), expected, atol=1e-3) == (min_usage == 0)


def test_a_compact_key_keeps_the_inputs_furthest_from_the_mean():
    keys = torch.tensor([[100.0, 9, 1, 7], [100, -9, 8, 0], [100, 0, -9, -7]])
    compact = ham.MemoryLayer.from_patterns(keys, fan_in=2).keys[0]
    assert compact.sources.view(3, 2).tolist() == [[1, 3], [1, 2], [2, 3]]


@pytest.mark.parametrize("options", [{}, {"fan_in": 5}, {"heads": 2}])
@pytest.mark.parametrize("slots", [3, 9])
def test_an_equal_key_takes_the_new_value_in_the_same_slot(options, slots):
    keys, layer = torch.randn(3, 8), ham.MemoryLayer(8, 1, slots, **options)
    layer.write(keys[[2, 0, 1, 0]], [[5], [1], [4], [3]])
    assert layer.values[:3, 0].tolist() == [5, 2, 4]
    layer.write(keys[0], [7])
    assert layer.values[:3, 0].tolist() == [5, 7, 4]
    assert layer.usage.tolist() == [1, 3, 1] + [0] * (slots - 3)


def test_a_full_memory_merges_the_cheapest_pair_of_like_value():
    # The pair at 5 is the nearest but unlike, and that at 1 is the nearer of the like pairs.
    keys, labels = torch.tensor([[1.0], [1.2], [3], [3.5], [5], [5.05]]), [0, 0, 1, 1, 2, 3]
    layer = ham.MemoryLayer.from_patterns(keys, torch.eye(5)[labels], top=1)
    heavy = copy.deepcopy(layer)
    layer.write([7.0], torch.eye(5)[4])
    assert layer.values.argmax(1).tolist() in ([4, 0, 1, 1, 2, 3], [0, 4, 1, 1, 2, 3])
    assert sorted(layer.usage.tolist()) == [1] * 5 + [2]
    merged = layer.keys[0].weight[layer.usage.argmax()].detach()
    place = merged[0] / merged[1] * layer.spread + layer.centre
    assert place.item() == pytest.approx(1.1, abs=0.01)

    heavy.usage[:2] = 1e6
    heavy.write([7.0], torch.eye(5)[4])
    assert heavy.values.argmax(1).tolist() in ([0, 0, 4, 1, 2, 3], [0, 0, 1, 4, 2, 3])


def test_every_slot_gets_its_turn_to_merge():
    keys, values = torch.randn(204, 20), torch.eye(204)
    values[181] = values[180]
    layer = ham.MemoryLayer.from_patterns(keys[:200], values[:200])
    for index in range(200, 204):
        layer.write(keys[index], values[index])
    assert (layer.values.argmax(1) == 180).sum() == 1


@pytest.mark.parametrize("dtype", [torch.half, torch.float, torch.double])
def test_the_only_key_can_be_written_again_and_again(dtype):
    key, layer = torch.randn(8), ham.MemoryLayer(8, 1, 10).to(dtype)
    for value in range(5):
        layer.write(key, [value])
    assert layer.is_written.sum() == 1 and layer(key + 0.01).item() == pytest.approx(4)


def test_keys_that_lie_close_or_come_late_from_afar_keep_their_own_values():
    keys, far = torch.randn(300, 1), 1e4 + 1e3 * torch.arange(3.0).unsqueeze(1)
    layer = ham.MemoryLayer.from_patterns(keys, torch.ones(300, 1), slots=600)
    layer.write(keys, torch.zeros(300, 1))
    assert layer.is_written.sum() == 300 and not layer.values[:300].any()
    layer.write(far, far / 1e3)
    assert recalls(layer, far, far / 1e3).all()


def test_with_nothing_to_merge_it_replaces_the_least_used_and_then_the_oldest():
    keys, values = torch.randn(16, 20), torch.eye(16)
    layer = ham.MemoryLayer.from_patterns(keys[:8], values[:8])
    for _ in range(5):
        layer.write(keys[0], values[0])
    for key, value in zip(keys[8:], values[8:], strict=True):
        layer.write(key, value)
    assert recalls(layer, keys, values).nonzero()[:, 0].tolist() == [0, *range(9, 16)]


@given(slots=st.integers(1, 30), classes=st.integers(1, 5), batch=st.sampled_from([1, 9, 60]))
def test_overfilling_keeps_every_count_and_mixes_no_labels(slots, classes, batch):
    torch.manual_seed(slots)
    keys, values = torch.randn(60, 3), torch.eye(5)[torch.randint(classes, (60,))]
    layer = ham.MemoryLayer(3, 5, slots)
    for rows in torch.arange(60).split(batch):
        layer.write(keys[rows], values[rows])
    assert layer.usage.sum() == 60 and layer.usage.all()
    assert torch.equal(layer.values, torch.eye(5)[layer.values.argmax(1)])


def test_classes_that_come_in_turn_are_all_remembered(digits):
    from sklearn.datasets import load_digits

    pixels, labels = digits.flatten(1), torch.from_numpy(load_digits().target)
    is_test, layer = torch.arange(len(labels)) % 4 == 0, ham.MemoryLayer(64, 10, 100)
    for label in range(10):
        for rows in ((labels == label) & ~is_test).nonzero()[:, 0].split(32):
            layer.write(pixels[rows], functional.one_hot(labels[rows], 10))
    assert (layer(pixels[is_test]).argmax(1) == labels[is_test]).float().mean() > 0.94
    assert layer.values.argmax(1).bincount().min() >= 3


def test_a_stream_that_drifts_is_stored_as_well_as_a_shuffled_one():
    times, layer = torch.linspace(0, 20, 400).unsqueeze(1), ham.MemoryLayer(1, 1, 400)
    for keys in times.split(10):
        layer.write(keys, (3 * keys).sin())
    between = times[1:] - 0.025
    assert (layer(between) - (3 * between).sin()).abs().max() < 0.1
    layer.write(times[:5], torch.ones(5, 1))
    assert layer.usage[:6].tolist() == [2] * 5 + [1]


def test_slots_that_training_hardly_reads_go_before_any_example():
    keys, values = torch.randn(40, 8), torch.eye(2)[torch.arange(40) % 2]
    layer = ham.MemoryLayer.from_patterns(keys[:20], values[:20], slots=40)
    layer.usage[20:] = 1e-3
    layer.values.data[20:] = 10 * torch.arange(40.0).view(20, 2) + 10
    layer.write(keys[20:], values[20:])
    assert layer.is_written.all() and recalls(layer, keys, values).all()


def test_an_example_whose_usage_has_faded_is_not_a_free_slot():
    keys, layer = torch.randn(9, 8), ham.MemoryLayer(8, 9, 9)
    layer.write(keys[:5], torch.eye(9)[:5])
    layer.usage[1:] = 0
    layer.write(keys[5:], torch.eye(9)[5:])
    assert recalls(layer, keys, torch.eye(9)).all()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("options", [{}, {"top": 1}, {"fan_in": 15}, {"top": 1, "fan_in": 15}])
def test_a_write_in_the_middle_of_a_step(options, sparse):
    layer = ham.MemoryLayer(16, 4, 80, sparse=sparse, **options)
    optimizer, inputs = ham.LazyAdam(layer.parameters(), 0.01), torch.randn(500, 16)
    keys, values, parameters = torch.randn(50, 16), torch.randn(50, 4), list(layer.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss = layer(inputs.requires_grad_()).square().mean()
        if step == 0:
            layer.write(inputs[:9], inputs[:9, :4])
        loss.backward()
        if step == 2:
            with torch.inference_mode():
                layer.write(keys, values, optimizer=optimizer)
            assert not layer.values.grad.is_inference()
            written = copy.deepcopy(layer.state_dict())
        optimizer.step()
    assert all(old is new for old, new in zip(parameters, layer.parameters(), strict=True))
    slots = layer.address(keys)[1].gather(1, layer.address(keys)[0].argmax(1, keepdim=True))[:, 0]
    has_moved = (layer.values != written["values"]).any(1)
    assert len(slots.unique()) == 50 and not has_moved[slots].any() and has_moved.any()
    assert functional.cosine_similarity(layer(keys), values).min() > 0.99


def test_training_on_other_inputs_leaves_written_examples_alone():
    keys, values = torch.randn(40, 32), torch.randn(40, 2)
    layer = ham.MemoryLayer.from_patterns(keys, values, top=2)
    optimizer, radii = torch.optim.Adam([layer.values], 0.01), layer.log_radii.clone()
    for _ in range(20):
        optimizer.zero_grad()
        layer(keys[0] + 0.1 * torch.randn(64, 32)).sum().backward()
        optimizer.step()
    assert torch.equal(layer.log_radii, radii)
    assert recalls(layer, keys, values).sum() > 30


def test_a_slot_that_pruning_has_emptied_is_passed_over():
    layer, keys = ham.MemoryLayer(16, 6, 8, fan_in=8), torch.randn(6, 16)
    old = layer.keys[0].feature_connections()
    layer.keys[0].rewire(old.select(old.targets() >= 2), [])
    layer.write(keys, torch.eye(6))
    assert layer(keys).argmax(1).tolist() == list(range(6))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"keys": torch.full((2, 4), torch.nan)}, "keys must be finite"),
        ({"values": torch.full((2, 3), 1e99, dtype=torch.float64)}, "values must be finite"),
        ({"keys": torch.ones(2, 5)}, r"keys must have shape \(\*, 4\)"),
        ({"values": [1, 2]}, r"values must have shape \(2, 3\).*one_hot"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"optimizer": "adam"}, "optimizer must be"),
    ],
)
def test_a_bad_write_changes_nothing(change, cause):
    layer = ham.MemoryLayer(4, 3, 5)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=cause):
        layer.write(**{"keys": torch.randn(2, 4), "values": torch.ones(2, 3)} | change)
    torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0)
