"""One run of recall: probes into an engine, through the loop, and out again."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.dynamics import FIXED, End, settle
from hamtorch.maths.staircase import coldness
from hamtorch.nn import naming
from hamtorch.nn.engine_choice import fast_engine, reference_engine
from hamtorch.nn.layer import Layer
from hamtorch.nn.probes import Probes
from hamtorch.nn.result import Recall
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.sparse.engines import Heat, States
from hamtorch.support.checks import check_fits, check_integer, check_number
from hamtorch.support.seeds import drawing_device


class Run:
    """Checked probes on the engine that suits them. The arguments are those of `recall`.

    Attributes:
        given: The probes as the user gave them.
        start: Their states, with a level at every unknown position.
    """

    def __init__(
        self,
        layer: Layer,
        threshold: MultilevelThreshold,
        shape: tuple[int, ...],
        rounds: bool,
        probes: Values,
        known: Values | None,
        asynchronous: bool,
        temperature: float,
        generator: torch.Generator | None,
    ) -> None:
        probes, self._size = as_tensor(probes, "probes"), layer.in_features
        probes = probes.detach() if probes.requires_grad else probes
        hot = temperature != 0 and check_number("temperature", temperature)
        if hot and threshold.overrides(*threshold._defining):
            raise ValueError(
                f"temperature= needs a plain threshold, got {type(threshold).__name__}"
            )
        engine = fast_engine(layer, threshold, probes, bool(asynchronous or hot))
        self.engine = engine = engine or reference_engine(layer, threshold)
        self.given = given = Probes(probes, known, shape, engine.levels, rounds=rounds)
        start = engine.encode(given.rows, given.known)
        self.start = engine.from_indices(given.indices()) if start is None else start
        self._free = None if given.known is None else engine.free(given.known)
        if self._free is not None:
            self.start = engine.complete(self.start, self._free)
        self._generator, self._order = generator, None
        if asynchronous and generator is None:
            self._order = np.arange(self._size)
        elif asynchronous:
            order = torch.randperm(
                self._size, generator=generator, device=drawing_device(generator)
            )
            self._order = order.cpu().numpy()
        self._cold = coldness(engine.levels, self._size**layer.order, hot) if hot else 0

    def finish(self, max_steps: int, watch: Callable[[States], None] | None = None) -> End:
        """Update the probes until they rest. `watch` is shown the states after each step."""
        max_steps, engine = check_integer("max_steps", max_steps, 1), self.engine

        def update(states: States, rows: np.ndarray, heat: Heat | None = None) -> States:
            free = self._free
            if free is not None and len(rows) < len(free):
                free = free[rows]
            states = engine.step(states, free, self._order, heat)
            if watch is not None:
                watch(states)
            return states

        if not self._cold:
            return settle(update, self.start, max_steps, engine.compare)
        states, rows = self.start, np.arange(len(self.start))
        for _ in range(max_steps):
            states = update(states, rows, self._heat(len(rows)))
        resting = engine.compare(engine.step(states, self._free), states, states) == FIXED
        return End(states, np.full(len(rows), max_steps), resting)

    def result(self, max_steps: int, patterns: Tensor, fingerprints: Tensor | None) -> Recall:
        """Finish, and name the ends by the level indices of `patterns`, or their `fingerprints`."""
        end, engine, given = self.finish(max_steps), self.engine, self.given
        start, batch, hot = self.start, given.batch, bool(self._cold)
        # Copies, because the user may change the probes and the result before asking for names.
        resting, known = end.converged.copy(), None if given.known is None else given.known.clone()

        def identify() -> tuple[Tensor, Tensor]:
            levels = engine.levels
            before, after = (
                engine.decode(each, levels.values.dtype) for each in (start, end.state)
            )
            held = naming.fingerprints(patterns) if fingerprints is None else fingerprints
            pattern, far = naming.name_states(before, known, after, levels, held)
            pattern = pattern.where(torch.from_numpy(resting | hot).to(pattern.device), -1)
            return pattern.view(batch), far.where((pattern >= 0) | (len(held) == 0), 1).view(batch)

        state = given.restore(engine.decode(end.state, given.dtype))
        steps = torch.from_numpy(end.steps.reshape(batch))
        converged = torch.from_numpy(end.converged.reshape(batch))
        if not state.is_cpu:
            steps, converged = steps.to(state.device), converged.to(state.device)
        return Recall.of(state, steps, converged, identify)

    def moments(self, max_steps: int, by_step: bool) -> Tensor:
        """The states (moments, size) of the only probe, from its start to its end."""
        if len(self.start) != 1:
            raise ValueError(f"a trajectory follows one probe, got {len(self.start)}")
        seen = [self.start]
        end = self.finish(max_steps, seen.append)
        # The loop makes one more update to see that it has finished.
        if not self._cold and self.engine.compare(seen[-1], end.state, end.state)[0] != FIXED:
            seen[-1:] = [] if len(seen) > max_steps + 1 else [seen[-1], end.state]
        elif not self._cold and end.converged:
            seen.pop()
        states = torch.cat([self.engine.decode(each, self.given.dtype) for each in seen])
        if by_step or self._order is None:
            return states
        return _neuron_by_neuron(states, torch.from_numpy(self._order).to(states.device))

    def _heat(self, rows: int) -> Heat:
        where = drawing_device(self._generator)
        draws = torch.rand(
            rows, self._size, generator=self._generator, device=where, dtype=torch.float32
        )
        return Heat(self._cold, draws.to(self.given.rows.device))


def _neuron_by_neuron(sweeps: Tensor, order: Tensor) -> Tensor:
    """The first of `sweeps`, then the state after each change of one neuron within them."""
    sweep, turn = (sweeps[1:] != sweeps[:-1])[:, order].nonzero().T
    needed = 4 * sweeps.element_size() * len(turn) * len(order)
    check_fits(f"a trajectory of {len(turn):,} moments", needed, "use by_step=True")
    updated = order.argsort() <= turn.unsqueeze(1)
    return torch.cat([sweeps[:1], torch.where(updated, sweeps[sweep + 1], sweeps[sweep])])
