"""Moves each neuron to few bits, and trains it on by coordinate descent over the integers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths.margin import margin_loss, noise_moments
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range, round_keeping_fields, round_rows
from hamtorch.storing.job import Job, check_trained

# The moves that each neuron tries, by bits. Finer codes lose less to rounding, and need fewer.
_MOVES = {1: 80, 2: 80, 3: 50, 4: 30, 5: 20, 6: 14, 7: 9, 8: 6}
# That of `margin_loss` in training, so that the descent goes on where training stopped.
_SHARPNESS = 4.0
# A neuron that loses a pattern tries again, each time caring more for its worst pattern alone.
_RESCUE_SHARPNESSES, _RESCUE_MOVES = (16.0, 128.0), 100


@dataclass(frozen=True)
class Rounding:
    """Round each neuron to integer codes and a scale, and then improve the codes.

    Gradient steps through a rounding make the codes flicker and end worse than they began. Here
    each neuron tries one integer move at a time, chosen by the gradient of the margin loss, and
    keeps it only if the loss falls. It keeps within an equal share of the job's limits.

    Args:
        bits: From 1 to 8; by default the job's.

    Example:
        >>> import hamtorch as ham
        >>> stages = [ham.stages.MarginTraining(steps=10), ham.stages.Rounding()]
        >>> memory = ham.store([[1, 1, -1], [-1, -1, 1]], bits=1, stages=stages)
        >>> memory.layer.weights.tolist()
        [1, -1, 1, -1, -1, -1]
    """

    bits: int | None = None

    def __call__(self, job: Job, network: Connections) -> Connections:
        check_trained(network, self)
        bits = job.options.bits if self.bits is None else self.bits
        if bits is None:
            raise ValueError("Rounding needs bits=, either its own or that of store")
        descent = _IntegerDescent(job, network, bits)
        best = descent.run(descent.start, job.options.noise, _SHARPNESS, _MOVES[bits])
        rescued = descent.start
        for sharpness in _RESCUE_SHARPNESSES:
            failing = job.task.failing(descent.network(best))
            if not failing.any():
                break
            rescued = descent.run(rescued, 0, sharpness, _RESCUE_MOVES)
            best = _Codes(
                *(_where(failing, new, old) for new, old in zip(rescued, best, strict=True))
            )
        return descent.network(best)


class _Codes(NamedTuple):
    """Integer weights (neurons, size), and each neuron's field at the centre (neurons,)."""

    weights: Tensor
    centre_fields: Tensor


class _Evaluation(NamedTuple):
    """Some weights with their best fields at the centre, their loss, and its gradient."""

    weights: Tensor
    centre_fields: Tensor
    loss: Tensor
    gradient: Tensor


class _IntegerDescent:
    """Descends the margin loss of all the neurons at once, each for itself and at a fixed scale."""

    def __init__(self, job: Job, network: Connections, bits: int) -> None:
        self._job, self._bits = job, bits
        task = job.task
        self._readable = task.readable().reshape(-1, task.size)
        self._centre = task.centre.reshape(-1, task.size).repeat_interleave(task.neurons, 0)
        weight = network.dense(task.size)[0]
        codes, self._scale = round_rows(weight, bits)
        if len(task.levels) > 2:
            if bits == 1:
                # Signs alone can make up for a weight only if they are larger than most weights.
                self._scale = 2 * self._scale
            codes = self._round_keeping_fields(weight / self._scale)
        self.start = _Codes(codes, network.bias + (weight * self._centre).sum(1))

    def network(self, codes: _Codes) -> Connections:
        """The connections that `codes` stand for."""
        bias = codes.centre_fields - (codes.weights * self._scale * self._centre).sum(1)
        return Connections.from_rows(codes.weights, codes.weights != 0, bias, self._scale[:, 0])

    def run(self, start: _Codes, noise: float, sharpness: float, moves: int) -> _Codes:
        """The best codes within `moves` greedy moves of `start`."""

        def evaluate(weights: Tensor, centre_fields: Tensor) -> _Evaluation:
            return self._evaluate(weights, centre_fields, noise, sharpness)

        generator = self._job.generator
        best = evaluate(start.weights, evaluate(*start).centre_fields)
        for move in range(moves):
            # Jitter makes a neuron try something else after a move that failed.
            uniform = torch.rand(best.weights.shape, generator=generator, device=generator.device)
            jitter = 0.5 + uniform.to(best.weights)
            if self._bits == 1 or (self._bits < 8 and move % 2 == 0):
                pruned, magnitude = self._drop_least_useful(best, jitter)
                weights = self._add_most_useful(evaluate(pruned, best.centre_fields), magnitude)
            else:
                weights = self._step_one_code(best, jitter)
            trial = evaluate(weights, best.centre_fields)
            better = (trial.loss < best.loss) & weights.any(-1)
            best = _Evaluation(
                *(_where(better, new, old) for new, old in zip(trial, best, strict=True))
            )
        return _Codes(best.weights, best.centre_fields)

    def _round_keeping_fields(self, weight: Tensor) -> Tensor:
        task = self._job.task
        # An ensemble's inputs go side by side, and each neuron reads those of its own network.
        inputs = (task.inputs - task.centre.unsqueeze(-2)).movedim(-2, 0).flatten(1)
        columns = torch.arange(inputs.shape[1], device=inputs.device).view(-1, task.size)
        columns = columns.repeat_interleave(task.neurons, 0)
        return round_keeping_fields(weight, inputs, columns, self._bits)

    @torch.enable_grad()
    def _evaluate(
        self, codes: Tensor, centre_fields: Tensor, noise: float, sharpness: float
    ) -> _Evaluation:
        task = self._job.task
        weight = (codes * self._scale).requires_grad_()
        centre_fields = centre_fields.detach().requires_grad_()
        bias = centre_fields - (weight * self._centre).sum(1)
        loss = margin_loss(
            task.shaped(weight),
            task.shaped(bias),
            task.inputs,
            task.targets,
            task.levels,
            noise,
            sharpness,
        ).flatten()
        gradient, bias_gradient = torch.autograd.grad(loss.sum(), (weight, centre_fields))
        # The loss is log(a e^-b + c e^b) in the bias b, so its slope gives the minimum outright.
        deviation = noise_moments(task.levels, noise)[2] * weight.detach().norm(dim=1)
        slope = (bias_gradient * deviation).clamp(-0.999, 0.999)
        best_fields = centre_fields.detach() - deviation / sharpness * slope.atanh()
        best_loss = loss.detach() + torch.log1p(-(slope**2)) / (2 * sharpness)
        return _Evaluation(codes, best_fields, best_loss, gradient)

    def _drop_least_useful(self, state: _Evaluation, jitter: Tensor) -> tuple[Tensor, Tensor]:
        """The weights without each neuron's most harmful one, and the magnitude that it had."""
        harm = state.gradient * state.weights
        harm = (harm - harm.amin(-1, keepdim=True)) * jitter
        dropped = harm.masked_fill(state.weights == 0, -1).argmax(-1, keepdim=True)
        magnitude = state.weights.gather(-1, dropped).abs().clamp_max(code_range(self._bits)[1])
        return state.weights.scatter(-1, dropped, 0), magnitude

    def _add_most_useful(self, state: _Evaluation, magnitude: Tensor) -> Tensor:
        """The weights with one more of this `magnitude`, where the gradient is steepest."""
        gradient = state.gradient * (self._readable & (state.weights == 0))
        added = gradient.abs().argmax(-1, keepdim=True)
        return state.weights.scatter_add(-1, added, -magnitude * gradient.gather(-1, added).sign())

    def _step_one_code(self, state: _Evaluation, jitter: Tensor) -> Tensor:
        """The weights with one of each neuron's moved by 1, against the gradient."""
        kept = state.weights != 0
        has_room = kept.sum(-1, keepdim=True) < self._job.equal_fan_in
        moved = (state.weights - state.gradient.sign()).clamp(*code_range(self._bits))
        change = (moved - state.weights) * (kept | (self._readable & has_room))
        chosen = (state.gradient * change * jitter).argmin(-1, keepdim=True)
        return state.weights.scatter_add(-1, chosen, change.gather(-1, chosen))


def _where(neurons: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    """The rows of `chosen` where `neurons` (rows,) is True, and elsewhere those of `others`."""
    return torch.where(neurons.view(-1, *[1] * (chosen.ndim - 1)), chosen, others)
