"""Kept connections as lists, their rounding, and the engines that run them."""

import lazy_loader

# This module imports numba, so it is loaded on first use.
__getattr__, _, _ = lazy_loader.attach(__name__, ["cpu_engines"])
