"""Pooling a set by retrieving from it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hamtorch.maths.association import associate
from hamtorch.nn.module import ExactModule
from hamtorch.support.checks import check_integer, check_number, quoted
from hamtorch.support.seeds import draw_normal

# Small enough that pooling starts as a mean, and large enough that the queries differ.
_INITIAL_DEVIATION = 0.02
# Items whose values are smaller than this are not scaled up further, as in layer normalisation.
_MIN_SIZE = 3e-3


class MemoryPooling(ExactModule):
    """Pools a set: each learned query retrieves its own mixture of the items, by `associate`.

    Items are normalised for matching, so that large ones do not take over, and are mixed as
    they are. Their order does not matter, and the output starts close to their mean.

    Args:
        in_features: The size of an item.
        queries: The number of learned queries.
        beta: The inverse temperature of the softmax; by default 1 / √in_features.
        device: Where the tensors live.
        generator: The source of the queries; torch's default if None.

    Attributes:
        queries: The parameter (queries, in_features).

    Shape:
        Items: (*, count, in_features). Mask: boolean (*, count), True for a real item. Output:
        (*, queries × in_features), which is zero for a set with no real item.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> items, is_real = torch.ones(2, 3, 4), torch.tensor([[True, True, False], [False] * 3])
        >>> ham.MemoryPooling(4)(items, mask=is_real).round().tolist()
        [[1.0, 1.0, 1.0, 1.0], [0.0, 0.0, 0.0, 0.0]]
    """

    def __init__(
        self,
        in_features: int,
        queries: int = 1,
        *,
        beta: float | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_integer("in_features", in_features, 1)
        self.beta = None if beta is None else check_number("beta", beta)
        count = check_integer("queries", queries, 1)
        self.queries = nn.Parameter(torch.empty(count, self.in_features, device=device))
        self.reset_parameters(generator=generator)

    @torch.no_grad()
    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Draw the queries anew.

        Args:
            generator: The source of the draws; torch's default if None.
        """
        draw_normal(self.queries, _INITIAL_DEVIATION, generator)

    def forward(self, items: Tensor, mask: Tensor | None = None) -> Tensor:
        """The pooled sets (*, queries × in) of `items` (*, count, in)."""
        if not torch.jit.is_tracing():
            self._check_shapes(items, mask)
        queries = self.queries.expand(*items.shape[:-2], -1, -1)
        # Padding that holds NaN would reach the gradient of the normalisation.
        real_items = items if mask is None else items.where(mask.bool().unsqueeze(-1), 0)
        length = self.in_features**0.5
        keys = functional.normalize(real_items, dim=-1, eps=_MIN_SIZE * length) * length
        return associate(queries, keys, items, self.beta, mask=mask).flatten(-2)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, queries={len(self.queries)}"

    def _check_shapes(self, items: Tensor, mask: Tensor | None) -> None:
        if items.ndim < 2 or items.shape[-1] != self.in_features:
            raise ValueError(
                f"items must have shape (*, count, {self.in_features}), got {tuple(items.shape)}"
            )
        shape = tuple(items.shape[:-1])
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape):
            raise ValueError(f"mask must be a tensor of shape {shape}, got {quoted(mask)}")

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        self.reset_parameters()
