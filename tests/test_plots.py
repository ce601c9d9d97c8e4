import io
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from PIL import Image

import hamtorch as ham
from hamtorch.plots.sheets import GUTTER

HOSTILE = ("$\\frac{$", "_hidden", "$5 or $6")


@pytest.fixture
def memory(generator):
    patterns = ham.random_patterns(3, 48, (0, 1), generator=generator).view(3, 6, 8)
    memory = ham.AssociativeMemory.from_patterns(patterns)
    memory.names = HOSTILE
    return memory


def images(figure):
    return [
        np.ma.filled(image.get_array(), np.nan) for axes in figure.axes for image in axes.images
    ]


def words(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    return {text.get_text() for text in figure.findobj(Text)}


def test_the_sheets_load_without_matplotlib():
    code = "import sys, hamtorch.plots.sheets; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_patterns_are_drawn_as_they_are_and_names_stay_text(memory):
    figure = ham.plots.patterns(memory, columns=2)
    assert np.array_equal(np.stack(images(figure))[..., 0], memory.patterns)
    assert words(figure) >= set(HOSTILE)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_colours_are_kept_and_a_cut_is_announced():
    colours = np.arange(5 * 48, dtype=np.uint8).reshape(5, 4, 4, 3)
    figure = ham.plots.patterns(colours, limit=2)
    assert np.allclose(images(figure), colours[:2] / 239)
    assert figure.get_suptitle() == "the first 2 of 5"
    with pytest.raises(ValueError, match="one name for each"):
        ham.plots.patterns(colours, ["a"])


def test_before_and_after_shows_the_unknown_and_names_the_result(memory):
    known = torch.arange(48).view(6, 8) >= 8
    figure = ham.plots.before_and_after(memory, memory.patterns * known, known=known)
    probes, results = np.stack(images(figure)).reshape(2, 3, 6, 8, 3)
    assert np.allclose(probes[:, 0], GUTTER)
    assert np.array_equal(results[..., 0], memory.patterns)
    assert words(figure) >= set(HOSTILE)


def test_weights_and_wiring_show_the_connections():
    layer = ham.HebbianLayer.from_weight([[0, 2, -3, 0], [1, 0, 0, 0], [5, 0, 0, 0], [0, 0, 0, 0]])
    layer.prune(min_weight=1)
    memory = ham.AssociativeMemory(layer, shape=(2, 2))
    expected = layer.weight.detach().where(layer.mask, torch.nan)
    for each in (layer, memory, memory.compact(None)):
        assert np.array_equal(images(ham.plots.weights(each))[0], expected, equal_nan=True)
    readers, first = images(ham.plots.wiring(memory, [0]))
    assert readers.tolist() == [[2, 1], [1, 0]]
    assert np.array_equal(first, expected[0].view(2, 2), equal_nan=True)


def test_a_layer_without_connections_is_drawn():
    layer = ham.HebbianLayer.from_patterns([[1, -1, 1]], min_weight=9)
    assert np.isnan(images(ham.plots.weights(layer))[0]).all()


def test_a_large_matrix_keeps_each_blocks_strongest_weight():
    weight = torch.ones(2, 800)
    weight[1, 5] = -7
    (matrix,) = images(ham.plots.weights(ham.HebbianLayer.from_weight(weight)))
    assert matrix.shape == (2, 400) and matrix[1, 1:4].tolist() == [1, -7, 1]


def test_a_trajectory_and_its_film(memory, generator, tmp_path):
    probe = ham.corrupt(memory.patterns, 6, generator=generator)[1]
    states = memory.trajectory(probe, asynchronous=True)
    figure = ham.plots.trajectory(memory, states)
    overlaps, energy = figure.axes[-2:]
    assert np.allclose(overlaps.lines[0].get_ydata(), memory.overlaps(states)[:, 1])
    assert np.allclose(energy.lines[0].get_ydata(), memory.energy(states))
    assert words(figure) >= set(HOSTILE)
    ham.plots.animation(memory, states, frames=3).save(tmp_path / "recall.gif", dpi=30)
    assert Image.open(tmp_path / "recall.gif").n_frames == 3


def test_a_hidden_memory_of_colours(generator):
    pictures = torch.rand(4, 5, 5, 3, generator=generator)
    memory = ham.store(pictures, hidden=True, fan_in=6, names=[*HOSTILE, "d"])
    assert np.isfinite(images(ham.plots.weights(memory))[0]).sum(1).tolist() == [6] * 4
    assert words(ham.plots.wiring(memory)) >= set(HOSTILE)
    figure = ham.plots.trajectory(memory, memory.trajectory(pictures[0] + 0.01))
    assert [axes.get_ylabel() for axes in figure.axes if axes.lines] == ["overlap"]
    found = ham.attractors(memory, 20, repeats=5)
    assert found.shares["stored"] == 1 and found.radii.min() > 20
    assert [bar.get_height() for bar in ham.plots.attractors(found).axes[0].patches] == [
        1,
        0,
        0,
        0,
        0,
    ]


def test_capacity_draws_each_measure_against_the_load():
    results = ham.sweep(40, [4, 12], prior=["hebb", "storkey"], settled=True, trials=3)
    overlap = ham.plots.capacity(results, "load").axes[2]
    drawn = {line.get_label(): line.get_xydata().tolist() for line in overlap.lines}
    assert drawn["prior storkey"] == [[0.1, results[2].overlap], [0.3, results[3].overlap]]


def test_the_lab_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        lab = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "hopfield_lab.py"))
    memory = lab["memory"]
    assert memory.recall(lab["probes"]).pattern.tolist() == [0, 1, 2, 3]
    assert memory.energy(lab["states"]).diff().max() <= 0
    assert min(lab["found"].shares[kind] for kind in ("stored", "inverted", "mixture")) > 0.05
    assert memory.overlaps(lab["warm"])[-1].max() > 0.85
    assert lab["without_p"].names == tuple("HOFIELD")
    assert len(list(tmp_path.glob("logs/hopfield-lab/*"))) == 11
