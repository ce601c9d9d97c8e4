"""What `store` is asked, and the stages that train a network, which `compare` runs too."""

import lazy_loader

# `hamtorch.stages` is looked up here, before anything has imported it.
__getattr__ = lazy_loader.attach(__name__, ["stages"])[0]
