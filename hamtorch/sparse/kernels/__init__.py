"""Compiled CPU loops. Importing this package imports numba, so do it only where one is needed."""

import numba
import torch

# numba may share torch's OpenMP runtime, and starting its threads resets the count for both.
_threads = torch.get_num_threads()
numba.get_num_threads()
torch.set_num_threads(_threads)
