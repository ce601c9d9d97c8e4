"""Pictures of memories and their results. Each function returns a matplotlib figure."""

import lazy_loader

# The public names are listed in __init__.pyi. matplotlib loads only when one of them is used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
