"""The memory whose keys and values are parameters."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hamtorch.maths.association import is_worth_gathering, top_indices
from hamtorch.nn.keys import COSINE_ERROR, Keys, snapshot
from hamtorch.nn.layer import _keep_forward
from hamtorch.nn.module import check_last_size, is_sharded, map_nested
from hamtorch.nn.optimizer_state import Optimizers, WeightState
from hamtorch.nn.slots import Slots
from hamtorch.nn.usage import CountReads, balance, fair_radius
from hamtorch.nn.writing import Writer
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.sparse.dispatch import without_autocast
from hamtorch.sparse.picks import Picks
from hamtorch.support.checks import check_integer, check_number


class MemoryLayer(Slots):
    """A memory that learns its keys and values, and reads only the few slots that match a query.

    A query reads its `top` nearest slots, with weights in proportion to exp(−β d) / d. The distance
    d is 1 − cosine, between a key and the input with a 1 appended. The softmax of modern Hopfield
    retrieval, exp(−β d), singles out a key in many dimensions, and 1 / d does so in few: a stored
    key returns its own value. β and a gain on the output are learned.

    So that none dies unused, training widens the slots that get under `min_usage` of a fair share
    of the reads, except those that hold written examples. Like batch normalisation's, these
    statistics change only in training mode.

    Args:
        in_features: The size of an input.
        out_features: The size of a value.
        slots: The number of keys and values.
        top: The slots that a query reads in each head; None for all.
        heads: Each head matches its own part of the input to that part of the keys. The output is
            the mean of the values that they read.
        fan_in: Give each key only this many inputs, in a compact layer that `Rewirer` can rewire.
        sparse: Whether the `sparse_parameters` get sparse gradients, for `LazyAdam`.
        beta: The initial inverse temperature β.
        min_usage: A slot is widened while it gets less than this times the mean slot's reads; 0 for
            never. To widen a slot is to divide its distances by a radius above 1.
        device: Where the tensors live.
        generator: The source of the initial keys and values; torch's default if None.

    Attributes:
        keys: For each head, a module with a key for each slot. Its last input is the constant.
        values: The parameter (slots, out_features), before the gain.
        usage: (slots,). The examples written to each slot, which training replaces by its recent
            share of the reads, where 1 is a fair share. An unwritten slot at 0 is free.
        log_beta: The parameter (1,) whose exponential is β.
        log_gain: The parameter (100,) whose sum, over 10, is the logarithm of the gain.
        centre: (in_features,). It is subtracted from inputs, which are then divided by `spread`.

    Shape:
        Input: (*, in_features). Output: (*, out_features).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> layer = ham.MemoryLayer(32, 10, slots=100, top=4)
        >>> layer(torch.randn(32)).sum().backward()
        >>> int(layer.values.grad.any(1).sum())
        4
    """

    # With `weight`, what torch's transformer looks up on a module in the place of a linear one.
    bias = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        slots: int,
        top: int | None = 16,
        heads: int = 1,
        fan_in: int | None = None,
        sparse: bool = False,
        *,
        beta: float = 20.0,
        min_usage: float = 0.25,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(in_features, out_features, slots, heads, fan_in, sparse, device, generator)
        self.top = self.slots if top is None else min(check_integer("top", top, 1), self.slots)
        self.min_usage = check_number("min_usage", min_usage, 0, 1)
        self._initial_beta = check_number("beta", beta, strict=True)
        self.log_beta = nn.Parameter(torch.empty(1, device=device))
        self.register_forward_pre_hook(_keep_forward)
        self.reset_parameters(generator=generator)

    @classmethod
    def from_patterns(
        cls, keys: Values, values: Values | None = None, *, slots: int | None = None, **options: Any
    ) -> Self:
        """Build a layer, and `write` examples to it. Their slots are never widened.

        Args:
            keys: (count, in). They give the device.
            values: (count, out); by default the keys. For labels, pass their `one_hot`.
            slots: By default one for each example.
            options: The constructor's, such as `fan_in`, with which each key keeps the inputs that
                are furthest from the mean.

        Returns:
            A layer that maps each key to its value, in float64 if the keys are.
        """
        keys = as_patterns(keys, "keys")
        values = keys if values is None else as_tensor(values, "values")
        if keys.ndim != 2 or values.ndim != 2:
            raise ValueError(
                "keys and values must have shapes (count, in) and (count, out), got "
                f"{tuple(keys.shape)} and {tuple(values.shape)}; flatten pictures, and pass labels "
                "as their one_hot"
            )
        slots = len(keys) if slots is None else slots
        options.setdefault("device", keys.device)
        layer = cls(keys.shape[1], values.shape[1], slots, **options)
        if keys.dtype == torch.float64:
            layer.double()
        layer.write(keys, values)
        return layer

    @property
    def weight(self) -> Tensor:
        """`values`, for code that asks a linear layer for its dtype or device."""
        return self.values

    def sparse_parameters(self) -> list[Tensor]:
        """Those that get sparse gradients: with `sparse=True`, the values and any dense keys.

        `LazyAdam` takes them with all the others. torch's `SparseAdam` takes only these.
        """
        return [table for table in self._tables() if self.sparse and table.ndim == 2]

    @torch.no_grad()
    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Forget everything, and draw random keys and values. Compact keys keep their wiring.

        Args:
            generator: The source of the draws; torch's default if None.
        """
        self._reset_slots(generator)
        self._reset_parameter("log_beta", self.log_beta)

    def forward(self, input: Tensor) -> Tensor:
        """What `input` (*, in) retrieves, (*, out)."""
        if input.is_nested:
            return map_nested(self.forward, input)
        check_last_size("input", input, self.in_features)
        is_learning = self._is_learning()
        if is_learning and self.sparse and DistributedDataParallel._active_ddp_module is not None:
            raise ValueError("DDP cannot average the gradients of MemoryLayer(sparse=True)")
        if is_learning and not _is_recomputed():
            balance(self, self.min_usage)
        with without_autocast(input.device):
            queries = self._queries(input)
            weights, slots, distances = self._address(queries)
            if is_learning and weights.requires_grad:
                radius = fair_radius(queries, distances, weights)
                weights = CountReads.apply(weights, slots, radius, self.reads, self.example_radius)
            output = self._read(weights * self._gain(weights.dtype), slots)
        dtype = input.dtype if input.is_floating_point() else self.values.dtype
        return output.to(dtype).view(*input.shape[:-1], self.out_features)

    def address(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Find what an input reads.

        Args:
            input: (*, in_features).

        Returns:
            The weights, which add up to 1, and their slots. Both are (*, heads × top), head by
            head and otherwise in no order.
        """
        check_last_size("input", input, self.in_features)
        with without_autocast(input.device):
            weights, slots, _ = self._address(self._queries(input))
        shape = *input.shape[:-1], self.heads * self.top
        return weights.view(shape), slots.view(shape)

    @torch.no_grad()
    def write(
        self, keys: Values, values: Values, *, tolerance: float = 0.25, optimizer: Optimizers = None
    ) -> None:
        """Store examples in place, without a gradient step. Parameters keep identity and shape.

        A key that is there already takes the new value, and any other takes a free slot. Compact
        keys are compared on the inputs that they keep. Once no slot is free, the cheapest examples
        and slots merge into near slots of like value, or the least used slots are replaced.

        Until the layer trains, `centre` and `spread` follow the written keys, and free slots are
        not read. Compact keys take the two from the first write, which should be a typical batch.

        Args:
            keys: (*, in_features). Equal ones share a slot, with the mean of their values.
            values: (*, out_features).
            tolerance: Values are alike if their distance is at most this share of the standard
                deviation of values. Different one-hot labels never are.
            optimizer: An optimiser, or several, whose momentum for the replaced slots is to be
                cleared. One that is not given stays valid.

        Raises:
            ValueError: If the examples do not fit, or are not finite. Nothing has changed then.
        """
        keys, values = self._checked_examples(as_tensor(keys, "keys"), as_tensor(values, "values"))
        writer = Writer(self, check_number("tolerance", tolerance))
        states = [WeightState(table, optimizer) for table in self._tables()]
        if len(keys) == 0:
            return
        with without_autocast(keys.device):
            writer.write(keys, values)
        is_kept = ~writer.is_replaced
        masks = is_kept.unsqueeze(1), *(head.expand_to_table(is_kept) for head in self.keys)
        for state, mask in zip(states, masks, strict=True):
            state.restrict(mask)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"slots={self.slots}, top={self.top}"
        )
        return f"{text}, sparse=True" if self.sparse else text

    @property
    def _gathers(self) -> bool:
        """Whether it is better to gather the slots that are read than to multiply by all."""
        return self.sparse or is_worth_gathering(self.slots, self.top)

    def _address(self, queries: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, slots and distances that each head's queries read, (rows, heads × top)."""
        matches = [self._match(keys, part) for keys, part in zip(self.keys, queries, strict=True)]
        distances = torch.stack([distances for distances, _ in matches], 1)
        slots = torch.cat([slots for _, slots in matches], 1)
        logits = -self.log_beta.to(distances.dtype).exp() * distances - distances.log()
        return (logits.softmax(2) / self.heads).flatten(1), slots, distances.flatten(1)

    def _match(self, keys: Keys, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The distances of one head's nearest slots, over their radii, and those slots."""
        scale = (-self.log_radii.to(queries.dtype)).exp()
        # The error keeps a narrow slot from winning by a cosine that has rounded to 1.
        bias = -(1 + COSINE_ERROR) * scale
        if self._gathers:
            slots = keys.nearest(queries.detach(), scale, bias, self.top)
            cosines = keys(queries, slots)
        else:
            cosines = keys(queries)
            slots = top_indices(cosines.detach() * scale + bias, self.top)
            cosines = cosines.gather(1, slots)
        scales = scale.expand(slots.shape[0], -1).gather(1, slots)
        return keys.distances(queries, slots, cosines) * scales, slots

    def _read(self, weights: Tensor, slots: Tensor) -> Tensor:
        """The weighted sums of values. The graph holds copies, which a write cannot spoil."""
        if self._gathers:
            picks = Picks(self.values, slots, self.sparse, lambda values: values.to(weights.dtype))
            return picks.sum(weights)
        dense = weights.new_zeros(weights.shape[0], self.slots).scatter_add(1, slots, weights)
        return dense @ snapshot(self.values).to(weights.dtype)

    def _is_learning(self) -> bool:
        """Whether this pass trains the layer, in a graph that may change buffers."""
        is_transformed = (
            torch.compiler.is_exporting()
            or torch.jit.is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        )
        is_trainable = any(table.requires_grad for table in self._tables())
        return self.training and is_trainable and not is_transformed

    def _tables(self) -> list[Tensor]:
        """The parameters that hold the slots: the values, and each head's keys."""
        return [self.values, *(keys.table for keys in self.keys)]

    def _checked_examples(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """`keys` and `values` as rows, on the layer's device and in its working dtype."""
        is_own = all(isinstance(table, nn.Parameter) for table in self._tables())
        if self.values.is_meta or is_sharded(self) or not is_own:
            raise ValueError(
                "this MemoryLayer cannot be written in place, as it is on the meta device or "
                "sharded, or torch prunes or parametrizes it"
            )
        check_last_size("keys", keys, self.in_features)
        expected = (*keys.shape[:-1], self.out_features)
        if values.shape != expected:
            raise ValueError(
                f"values must have shape {expected}, got {tuple(values.shape)}; pass labels as "
                "their one_hot"
            )
        device, dtype = self.values.device, self._working_dtype(keys)
        for name, tensor in (("keys", keys), ("values", values.to(self.values.dtype))):
            if not tensor.isfinite().all():
                raise ValueError(f"{name} must be finite in {tensor.dtype}, got NaN or infinity")
        return (
            keys.reshape(-1, self.in_features).to(device, dtype),
            values.reshape(-1, self.out_features).to(device, dtype),
        )

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        if name == "log_beta":
            values.fill_(math.log(self._initial_beta))
        else:
            super()._reset_parameter(name, values)


def _is_recomputed() -> bool:
    """Whether this forward pass runs inside a backward pass, as a checkpoint's second one does."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
