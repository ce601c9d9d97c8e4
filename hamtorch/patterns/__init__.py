"""Patterns: their levels, their dtypes and the damage done to them."""

import lazy_loader

# `hamtorch.damage` is looked up here, before anything has imported it.
__getattr__ = lazy_loader.attach(__name__, ["damage"])[0]
