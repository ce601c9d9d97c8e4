"""The torch modules: layers, thresholds and memories."""

# These two register themselves on import, with `Layer` and with torch's attention.
from hamtorch.nn import attention as attention
from hamtorch.nn import compact as compact
