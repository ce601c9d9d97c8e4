"""Compiled CPU loops. Their modules import numba, so they are loaded on first use."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(
    __name__,
    [
        "convolution",
        "layers",
        "lookup",
        "matching",
        "planes",
        "records",
        "tiles",
        "widening",
        "winners",
    ],
)

# A row of a tile, which holds one value for each of many rows of a batch. Its sums take 8 of AVX2's
# 16 registers, which is also enough to keep two multiply-add units of latency 4 busy.
TILE_BYTES = 256
