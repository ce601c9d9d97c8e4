"""Where the pickles of format 2 look for `Wiring`."""

from hamtorch.sparse.wiring import Wiring as Wiring
