"""The torch modules: layers, thresholds and memories."""

# These two announce themselves on import, to `Layer.compact` and to torch's attention.
from hamtorch.nn import attention as attention
from hamtorch.nn import compact as compact
