import pytest
import torch

import hamtorch as ham
from experiments import hopfield


def test_the_mean_field_equations_give_the_published_figures():
    assert hopfield.melting_point() == pytest.approx(0.46, abs=0.002)
    assert hopfield.critical_load() == pytest.approx(0.138, abs=0.0005)
    assert hopfield.mixture_overlap(0.01) == pytest.approx(0.5)
    assert hopfield.pure_overlap(0.5) == pytest.approx(0.9575, abs=1e-4)


def test_a_mixture_holds_when_cool_and_melts_into_one_pattern():
    patterns = (torch.arange(512) >> torch.arange(3).unsqueeze(1) & 1) * 2.0 - 1
    memory, mixtures = ham.AssociativeMemory.from_patterns(patterns), patterns.sum(0).sign()
    cool, warm = (hopfield.heated(memory, mixtures.repeat(8, 1), t, 25) for t in (0.2, 0.6))
    assert (cool - 0.5).abs().max() < 0.03
    assert warm.amax(1).median() == pytest.approx(hopfield.pure_overlap(0.6), abs=0.03)


def test_hebbian_retrieval_collapses_around_its_critical_load():
    below, above = ham.sweep(500, [55, 100], trials=2, settled=True)
    assert below.overlap > 0.98 and above.overlap < 0.65
