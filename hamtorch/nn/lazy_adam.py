"""One Adam for a model in which some gradients are sparse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from hamtorch.support.checks import check_number


class LazyAdam(Optimizer):
    """AdamW that also takes sparse gradients, and then updates only the rows that have one.

    `torch.optim.SparseAdam` treats those rows alike, but more slowly, and refuses a model's other
    parameters.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        betas: The decay of the mean gradient, and of its mean square.
        eps: It is added to the root of that mean square.
        weight_decay: The decoupled decay of whatever is updated.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> layer = ham.MemoryLayer(8, 2, slots=1000, top=4, sparse=True)
        >>> optimizer, before = ham.LazyAdam(layer.parameters()), layer.values.detach().clone()
        >>> layer(torch.ones(8)).sum().backward()
        >>> optimizer.step()
        >>> int((layer.values != before).any(1).sum())
        4
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        defaults = {
            "lr": check_number("lr", lr),
            "betas": tuple(check_number("betas", beta, 0, 1 - 1e-9) for beta in betas),
            "eps": check_number("eps", eps),
            "weight_decay": check_number("weight_decay", weight_decay),
            # With this, `load_state_dict` keeps step counts on their parameters' devices.
            "fused": True,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step.

        Args:
            closure: Computes the loss and its gradients.

        Returns:
            That loss, if there is a closure.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        tables = [parameter, state["exp_avg"], state["exp_avg_sq"]]
        if not gradient.is_sparse:
            _adamw(tables, gradient, state["step"], group)
            return
        if gradient.sparse_dim() != 1:
            raise ValueError("LazyAdam takes gradients that are sparse in their rows alone")
        indices, groups = gradient._indices()[0].unique(return_inverse=True)
        rows = [table.index_select(0, indices) for table in tables]
        # Twice as fast as `coalesce`.
        sums = torch.zeros_like(rows[0]).index_add_(0, groups, gradient._values())
        _adamw(rows, sums, state["step"], group)
        for table, updated in zip(tables, rows, strict=True):
            table.index_copy_(0, indices, updated)


def _adamw(tables: list[Tensor], gradient: Tensor, step: Tensor, group: dict[str, Any]) -> None:
    """One step on `tables`: the weights, the mean gradient and its mean square."""
    weights, mean, square = tables
    beta1, beta2 = group["betas"]
    options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
    # The fused kernel ignores strides.
    is_contiguous = all(tensor.is_contiguous() for tensor in (*tables, gradient))
    options.update(fused=is_contiguous and weights.is_floating_point(), foreach=False)
    options.update(beta1=beta1, beta2=beta2, amsgrad=False, maximize=False)
    adamw([weights], [gradient], [mean], [square], [], [step], **options)
