"""Compiled CPU loops. Their modules import numba, so import one only where it is needed."""
