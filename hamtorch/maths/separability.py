"""A quick proof that a neuron is overloaded, where a linear program would take minutes."""

import torch
from torch import Tensor

# The search is only a shortcut, so it may give up.
_NEWTON_STEPS = 15


def is_unlearnable(inputs: Tensor, low: Tensor, high: Tensor) -> bool:
    """Whether no weights and bias put each row of `inputs` strictly between `low` and `high`.

    Newton's method minimises the squared shortfall of the fields. If that ends above zero, the
    shortfalls weight the rows so that their fields cancel and their bounds do not, which is
    Farkas's certificate. False means only that no proof was found.
    """
    inputs, low, high = inputs.double(), low.double(), high.double()
    centred = inputs - inputs.mean(0)
    rows = torch.cat([centred / centred.abs().max(), torch.ones_like(inputs[:, :1])], 1)
    widths = (high - low)[(high - low).isfinite()]
    margin = float(widths.min()) / 100 if len(widths) else 1.0
    goals = torch.where(low.isfinite(), low + margin, high - margin)
    active = torch.ones_like(low, dtype=torch.bool)
    for _ in range(_NEWTON_STEPS):
        active_rows = rows[active]
        gram = active_rows.T @ active_rows
        gram.diagonal().add_(1e-10)
        fields = rows @ torch.linalg.solve(gram, active_rows.T @ goals[active])
        previous_goals = goals
        goals = fields.clamp(low + margin, high - margin)
        shortfalls = goals - fields
        if shortfalls.abs().max() < margin / 1000:
            return False
        same_active_set = torch.equal(active, shortfalls != 0)
        if same_active_set and torch.equal(goals[active], previous_goals[active]):
            bounds = torch.where(shortfalls > 0, low, high)[active]
            return bool(shortfalls[active] @ bounds >= -1e-6 * margin * shortfalls.abs().sum())
        active = shortfalls != 0
    return False
