import pytest
import torch

import hamtorch as ham
import hamtorch.patterns.damage


def test_flips_count_over_a_whole_picture_and_ensembles_say_so(generator):
    images = ham.random_patterns(3, 256, generator=generator).view(3, 16, 16)
    assert (ham.corrupt(images, 10) != images).sum((1, 2)).tolist() == [10] * 3
    assert ((ham.corrupt(images, 10, ensemble=True) != images).sum(2) == 10).all()
    assert (ham.corrupt(images[0, 0], 3) != images[0, 0]).sum() == 3
    changed = ham.corrupt(images, damage=ham.damage.changed(0.25))
    assert (changed != images).sum((1, 2)).tolist() == [64] * 3


@pytest.mark.parametrize(
    ("shape", "channels"), [((6, 9), None), ((6, 9, 3), 3), ((3, 6, 9), 1)], ids=str
)
def test_a_square_falls_anywhere_within_the_picture(shape, channels, generator):
    images = torch.randint(1, 9, (400, *shape), generator=generator, dtype=torch.uint8)
    images[0] = 0
    blank = ham.corrupt(images, damage=ham.damage.square(4), generator=generator)[1:] == 0
    if channels:
        assert torch.equal(blank.all(channels), blank.any(channels))
        blank = blank.any(channels)
    corners = {tuple(each.nonzero()[0].tolist()): each for each in blank}
    assert set(corners) == {(top, left) for top in range(3) for left in range(6)}
    for (top, left), each in corners.items():
        assert each[top : top + 4, left : left + 4].sum() == each.sum() == 16


def test_gaussian_noise_is_a_share_of_the_range_and_keeps_the_levels(generator):
    noise = ham.damage.gaussian(0.25)
    smooth = 8 * torch.rand(100, 400, generator=generator)
    assert (noise(smooth, generator) - smooth).std() == pytest.approx(2, rel=0.02)
    binary = (smooth > 4).to(torch.uint8) * 255
    probes = noise(binary, generator)
    assert (probes.dtype, probes.unique().tolist()) == (torch.uint8, [0, 255])
    # Half the range is two deviations.
    assert (probes != binary).float().mean() == pytest.approx(0.0228, abs=0.003)


def test_a_damage_of_ones_own_cannot_change_the_patterns():
    patterns = torch.eye(4)
    probes = ham.corrupt(patterns, levels=(0, 1), damage=lambda each, _: each.mul_(0.3))
    assert torch.equal(patterns, torch.eye(4))
    assert not probes.any()


@pytest.mark.parametrize("text", ["changed:0.1", "square:12", "gaussian:0.2"])
def test_names_round_trip(text):
    assert repr(ham.damage.parse(text)) == text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ham.damage.parse("square"), "square:12"),
        (lambda: ham.damage.parse("changed:2"), "changed:0.1"),
        (lambda: ham.corrupt(torch.eye(9)), "exactly one of"),
        (lambda: ham.corrupt(torch.eye(9), damage="square:2"), "must be a function"),
        (lambda: ham.corrupt(torch.eye(9), damage=ham.damage.square(2)), "needs pictures"),
        (lambda: ham.corrupt(torch.eye(9), damage=lambda each, _: each[0]), "return the shape"),
        (lambda: ham.corrupt(torch.eye(9), damage=lambda each, _: each / 0), "finite"),
    ],
)
def test_bad_damage(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_the_module_is_there_before_anything_has_imported_it(monkeypatch):
    monkeypatch.delattr(ham.patterns, "damage")
    assert ham.patterns.damage.square(2) == ham.damage.square(2)
