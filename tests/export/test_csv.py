import numpy as np
import pytest
import torch

import hamtorch as ham
from hamtorch.sparse.connections import Connections


def tables_of(memory, folder, kind=float):
    paths = [path for path in ham.export_csv(memory, folder) if path.suffix == ".csv"]
    return {path.stem: np.loadtxt(path, kind, delimiter=",", skiprows=1, ndmin=2) for path in paths}


def filled(matrix, entries):
    matrix[entries[:, 1].astype(int), entries[:, 0].astype(int)] = entries[:, 2]
    return matrix


@pytest.mark.parametrize(
    ("memory", "kind"),
    [
        ("1 bit", int),
        ("4 levels", int),
        ("keys", int),
        ("float", float),
        ("continuous keys", float),
    ],
    indirect=["memory"],
)
def test_the_tables_alone_reproduce_the_memory(memory, kind, probes_for, tmp_path):
    links, neurons, levels = tables_of(memory, tmp_path, kind).values()
    probes, weight = probes_for(memory), filled(np.zeros((len(neurons), memory.size)), links)
    output = levels[((probes.numpy() @ weight.T)[..., None] > neurons[:, 1:]).sum(-1), 0]
    assert output.tolist() == memory(probes).flatten(1).tolist()
    with pytest.raises(FileExistsError):
        ham.export_csv(memory, tmp_path)


@pytest.mark.parametrize(("bits", "thresholds"), [(4, "0,-1\n1,3\n"), (None, "0,-0.5\n1,4.5\n")])
def test_the_tables_byte_for_byte(bits, thresholds, tmp_path):
    weight = torch.tensor([[0.0, -2], [3, 0]])
    links = Connections.from_rows(
        weight, weight != 0, torch.tensor([1.0, -9]), torch.full((2,), 2.0)
    )
    memory = ham.AssociativeMemory(ham.CompactLayer.from_connections(links, torch.zeros(2), bits))
    assert {path.name: path.read_text() for path in ham.export_csv(memory, tmp_path)} == {
        "connections.csv": "source,target,weight\n1,0,-2\n0,1,3\n",
        "neurons.csv": f"neuron,threshold_0\n{thresholds}",
        "levels.csv": "level\n-1\n1\n",
    }


@pytest.mark.parametrize(
    "memory", ["hidden", "hidden pairs", "greys", "continuous", "hidden rounding"], indirect=True
)
def test_the_tables_alone_reproduce_a_hidden_memory(memory, probes_for, tmp_path):
    tables, probes = tables_of(memory, tmp_path), probes_for(memory).flatten(1).double() + 0.01
    rows, (top, cap, shortlist), (_, low, gain) = (
        probes.numpy(),
        *tables["rule"],
        tables["inputs"].T,
    )
    if memory.rounds_probes:
        rows = tables["input_levels"][abs(rows[..., None] - tables["input_levels"].T).argmin(-1), 0]
    sources, neurons, expected = tables["connections"].astype(int).T
    count = neurons.max() + 1
    outputs = filled(np.tile(tables["outputs"][:, 1:], count), tables["readout"]).T
    keys = filled(np.zeros((count, len(low))), tables["keys"]) if "keys" in tables else outputs
    states = []
    for row in rows:
        codes = np.ceil((row - low) * gain - 0.5).clip(0, top)
        scores = np.bincount(neurons, np.minimum(abs(codes[sources] - expected), cap))
        few = np.sort(scores.argsort(kind="stable")[: int(shortlist)])
        if shortlist > 1:
            flat = [j > 3 and len(set(row[j - 4 : j + 1])) == 1 for j in range(len(row))]
            errors = np.ceil(256 * np.minimum(abs(row - keys[few]) * gain, 2 * cap))
            costs = errors * np.where(flat, 1, 8)
            few = few[[costs.sum(1).argmin()]]
        states.append(outputs[few[0]].tolist())
    assert states == memory.recall(probes, widen=False).state.reshape(len(rows), -1).tolist()


def test_large_labels_keep_every_digit(named, tmp_path):
    ham.export_csv(named("labels"), tmp_path)
    assert f"1,0,{2**60 + 1}\n" in (tmp_path / "readout.csv").read_text()
