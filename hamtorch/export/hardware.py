"""What a hardware designer asks first."""

from typing import Any

from hamtorch.export.folding import circuit_of
from hamtorch.nn.base import Memory


def hardware_facts(memory: Memory) -> dict[str, Any]:
    """The fan-in and fan-out, symmetry, widths and total bits of `memory`, as JSON values.

    Raises:
        UnsupportedFormatError: If its kind has no circuit, or one without a `hardware_cost`.
    """
    cost = circuit_of(memory).hardware_cost()
    fan_outs = cost.positions_read.long().bincount(minlength=memory.size)
    return {
        "mean_fan_in": float(cost.fan_ins.double().mean()),
        "fan_out": int(fan_outs.max()),
        "mean_fan_out": len(cost.positions_read) / memory.size,
        "symmetric": cost.symmetric,
        "weight_bits": cost.weight_bits,
        "accumulator_bits": cost.accumulator_bits,
        "bits_by_part": cost.bits_by_part,
        "total_bits": sum(cost.bits_by_part.values()),
    }
