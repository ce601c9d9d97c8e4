"""Compiled CPU loops. Their modules import numba, so import one only where it is needed."""

# A row of a tile, which holds one value for each of many rows of a batch. Its sums take 8 of AVX2's
# 16 registers, which is also enough to keep two multiply-add units of latency 4 busy.
TILE_BYTES = 256
