"""Small memories of every kind, and the outside tools that check their exports."""

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch

import hamtorch as ham
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range


def missing(what):
    if os.environ.get("HAMTORCH_REQUIRE_TOOLS"):
        pytest.fail(f"needs {what}, and HAMTORCH_REQUIRE_TOOLS is set")
    pytest.skip(f"needs {what}")


@pytest.fixture
def package():
    """Imports an optional package, or skips."""

    def load(name):
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            missing(f"the Python package {name.partition('.')[0]}")
        return importlib.import_module(name)

    return load


@pytest.fixture
def old_runtime(package):
    """The folder in which `make old-runtime` puts an ONNX Runtime with faulty int64 reductions."""
    package("onnx")
    folder = Path(sys.prefix, "old-runtime")
    if not (folder / "onnxruntime").is_dir():
        missing("an old ONNX Runtime, from `make old-runtime`")
    return folder


def runner(program):
    if shutil.which(program) is None:
        missing(f"the program {program}")
    return lambda folder, *words: subprocess.run(words, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def icarus():
    """Simulates a module under a bench in the same folder, and gives the finished process."""
    run = runner("iverilog")

    def simulate(folder, bench=None, name="memory"):
        files = f"{name}.v", bench or f"{name}_tb.v"
        built = run(folder, "iverilog", "-g2005", "-Wall", "-o", "sim", *files)
        assert (built.returncode, built.stdout + built.stderr) == (0, "")
        return run(folder, "vvp", "sim")

    return simulate


@pytest.fixture
def verilator():
    """Lints a module with every warning on, and gives the status and what it printed."""
    run = runner("verilator")

    def lint(folder, name="memory"):
        result = run(folder, "verilator", "--lint-only", "-Wall", f"{name}.v")
        return result.returncode, result.stdout + result.stderr

    return lint


class Simulator:
    """Runs a NIR file, at the simulator's own defaults, on spikes (steps, batch, size).

    Attributes:
        delay: The time steps that spikes took to pass through the last graph.
    """

    delay = 0

    def __init__(self, name, package):
        self.name, self._package = name, package

    @torch.no_grad()
    def run(self, path, spikes):
        graph = self._package("nir").read(path)
        if self.name == "delayed":
            return self._by_equations(graph, spikes)
        if self.name == "sinabs":
            network = self._package("sinabs.nir").from_nir(graph, num_timesteps=1)
        elif self.name == "norse":
            network = self._package("norse.torch").from_nir(graph)
        else:
            network = self._package("snntorch.import_nir").import_from_nir(graph)
        outputs, state = [], None
        for step in spikes:
            output, state = network(step, state)
            outputs.append(output)
        return torch.stack(outputs)

    def _by_equations(self, graph, spikes):
        """Exponential Euler, a reset that subtracts, and a step's delay before every neuron."""
        self.delay = sum(name[3:].isdigit() for name in graph.nodes if name.startswith("lif"))
        neurons = {name: node for name, node in graph.nodes.items() if hasattr(node, "tau")}
        fired = {name: torch.zeros(len(node.tau)) for name, node in neurons.items()}
        fired["input"], voltages, outputs = 0 * spikes[0], dict.fromkeys(neurons, 0), []

        def into(target):
            return sum(value(source) for source, other in graph.edges if other == target)

        def value(name):
            if name in fired:
                return fired[name]
            node = graph.nodes[name]
            return into(name) @ torch.tensor(node.weight).T + torch.tensor(node.bias)

        for step in spikes:
            for name, node in neurons.items():
                decay = torch.tensor(-1e-3 / node.tau).exp()
                reset = fired[name] * torch.tensor(node.v_threshold)
                voltages[name] = decay * voltages[name] + (1 - decay) * into(name) - reset
            for name, node in neurons.items():
                is_above = voltages[name] > torch.tensor(node.v_threshold)
                fired[name] = is_above.float().expand(len(step), -1)
            fired["input"] = step
            outputs.append(into("output"))
        return torch.stack(outputs)


@pytest.fixture(params=["snntorch", "norse", "sinabs", "delayed"])
def simulator(request, package, monkeypatch):
    """Norse and Sinabs come from `make simulators`."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "simulators"))])
    package("nirtorch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield Simulator(request.param, package)


@pytest.fixture
def yosys():
    runner("yosys")


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def patterns_of(count, size, levels=(-1, 1)):
    return ham.random_patterns(count, size, levels, generator=seeded())


def knotty(bits, levels=(-1, 1), size=14, fan_in=4, seed=0, dtype=torch.float32):
    """Random symmetric signs, which make cycles, and biases that put a threshold on a sum."""
    generator, levels = seeded(seed), torch.tensor(levels, dtype=dtype)
    low, high = code_range(bits)
    weight = torch.randint(low, high + 1, (size, size), generator=generator).triu(1)
    mask = (torch.rand(size, size, generator=generator) < fan_in / size) & (weight != 0)
    weight, mask = (weight + weight.T) * (mask | mask.T), mask | mask.T
    # Three tenths is not three times a tenth, so folding these scales by division misplaces ties.
    scale = torch.randint(1, 9, (size,), generator=generator).double() / 10
    state = levels[torch.randint(len(levels), (size,), generator=generator)].double()
    gaps = float(levels[-1] - levels[0]) * max(1, high / 8) / len(levels)
    thresholds = (0.25 * (gaps * 4 * torch.arange(len(levels) - 1)).round()).double()
    bias = thresholds[torch.arange(size) % len(thresholds)] - (weight.double() @ state) * scale
    links = Connections.from_rows(weight, mask, bias, scale)
    layer = ham.CompactLayer.from_connections(links, torch.zeros(size), bits)
    threshold = ham.MultilevelThreshold(levels, thresholds)
    return ham.AssociativeMemory(layer, threshold, patterns=state[None].to(dtype))


def hidden(patterns, fan_in=5, **options):
    return ham.store(patterns, fan_in, hidden=True, **options)


def retrained():
    memory = hidden(patterns_of(7, 24))
    memory.weight.data[::2].neg_()
    return memory


def keys_to_values(keys):
    values = torch.randint(3, (len(keys), 2, 2), generator=seeded())
    layer = ham.HebbianLayer.from_patterns(keys, targets=values.flatten(1) - 1)
    threshold = ham.MultilevelThreshold((0, 1, 2), (-4, 4))
    return ham.AssociativeMemory(layer, threshold, patterns=keys, targets=values).compact(8)


def rounding(memory):
    memory.rounds_probes = True
    return memory


def rectangular():
    layer = ham.HebbianLayer.from_patterns(patterns_of(4, 20), targets=patterns_of(4, 6))
    return ham.AssociativeMemory(layer).compact(4)


def greys(top=256, count=30):
    return torch.randint(top, (count, 5, 6), generator=seeded(), dtype=torch.uint8)


def continuous(dtype=torch.float32, size=12):
    return torch.randn(20, size, generator=seeded(), dtype=dtype) * torch.logspace(-2, 2, size)


def random_bytes(count, size):
    return torch.randint(256, (count, size), generator=seeded(), dtype=torch.uint8)


def small_digits(count=90):
    from sklearn.datasets import load_digits

    digits = load_digits()
    return torch.from_numpy(digits.images[:count]).byte(), torch.from_numpy(digits.target[:count])


Memory = ham.AssociativeMemory
THIRDS = (0, 1 / 3, 2 / 3, 1)
MAKERS = {
    "1 bit": lambda: knotty(1),
    "2 bits": lambda: knotty(2, (0, 255)),
    "6 bits": lambda: knotty(6, size=30, fan_in=14),
    "4 bits": lambda: knotty(4, (0, 1)),
    "8 bits": lambda: knotty(8, fan_in=3),
    "4 levels": lambda: knotty(4, (-2, -1, 1, 2)),
    "4 even levels": lambda: knotty(4, (0, 85, 170, 255)),
    "3 levels": lambda: knotty(4, (0, 1, 2)),
    "thirds": lambda: knotty(4, THIRDS),
    "wide sums": lambda: knotty(8, (0, 1, 2**20)),
    "rounding": lambda: rounding(knotty(4, (0, 2, 4, 6, 8))),
    "pictures": lambda: Memory.from_patterns((patterns_of(4, 30) > 0).view(4, 5, 6)).compact(8),
    "rectangular": rectangular,
    "keys": lambda: keys_to_values(patterns_of(3, 20)),
    "continuous keys": lambda: keys_to_values(continuous()[:3]),
    "hebb": lambda: Memory.from_patterns(patterns_of(6, 20)),
    "float": lambda: Memory.from_patterns(patterns_of(6, 20, (0, 1)), prior="projection"),
    "float64": lambda: Memory.from_patterns(
        torch.tensor(THIRDS, dtype=torch.float64)[greys(4, 5).long()], prior="projection"
    ),
    "quadratic": lambda: Memory(ham.QuadraticLayer.from_patterns(patterns_of(9, 10), fan_in=8)),
    "hidden": lambda: hidden(patterns_of(13, 24, (0, 255)).view(13, 4, 6)),
    "one hidden": lambda: hidden(patterns_of(1, 9)),
    "retrained": retrained,
    "labels": lambda: hidden(patterns_of(6, 24), targets=torch.tensor([7, 2**60 + 1, 7, -3, 0, 0])),
    "hidden pairs": lambda: hidden(patterns_of(6, 24), targets=patterns_of(6, 5) > 0),
    "bytes": lambda: hidden(torch.cat([greys(), torch.tensor([0, 255] * 15).view(1, 5, 6).byte()])),
    "greys": lambda: hidden(greys(17), targets=torch.arange(30) / 4),
    "hidden rounding": lambda: hidden(continuous(), levels=8),
    "continuous": lambda: hidden(continuous()),
    "continuous float64": lambda: hidden(continuous(torch.float64)),
    "long bits": lambda: hidden(patterns_of(30, 70), 12),
    "long bytes": lambda: hidden(random_bytes(25, 784), 78),
    "long floats": lambda: hidden(continuous(size=40)),
    "long float64": lambda: hidden(continuous(torch.float64, 40)),
    "one long": lambda: hidden(random_bytes(1, 40)),
    "three long": lambda: hidden(random_bytes(3, 40)),
    "digits": lambda: hidden(small_digits()[0], 12),
    "digit labels": lambda: hidden(small_digits()[0], 12, targets=small_digits()[1] + 2**60),
}


@cache
def made(name):
    return MAKERS[name]()


@pytest.fixture
def memory(request):
    """The memory that the test names, through `indirect` parameters. Do not change it."""
    return made(request.param)


@pytest.fixture
def named():
    """Builds a fresh memory by its name."""
    return lambda name: MAKERS[name]()


@pytest.fixture
def random_network():
    return knotty


@pytest.fixture
def probes_for():
    """200 probes for a memory, in which from none to most of a pattern is replaced."""

    def damage(memory, count=200):
        generator, levels, shape = seeded(1), memory.levels, (count, *memory.shape)
        if levels is None:
            noise = memory.patterns.std(0) * torch.randn(shape, generator=generator)
        else:
            noise = levels.values[torch.randint(len(levels), shape, generator=generator)]
        if len(memory.patterns) == 0:
            return noise
        clean = memory.patterns[torch.arange(count) % len(memory.patterns)].to(noise)
        shares = torch.linspace(0, 0.9, count).view(-1, *[1] * len(memory.shape))
        return torch.where(torch.rand(shape, generator=generator) < shares, noise, clean)

    return damage
