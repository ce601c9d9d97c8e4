"""Progress bars on stderr."""

import sys

from tqdm import tqdm

from hamtorch.support.processes import is_main


def progress_bar(total: int, label: str, unit: str, show: bool | None) -> tqdm:
    """Return a bar to use in a `with` block. Only the main process draws it.

    With `show=None`, it appears only on a terminal and only once the work has taken 2 seconds.
    """
    # Under pythonw there is no stderr.
    can_draw = sys.stderr is not None and is_main()
    on_terminal = can_draw and sys.stderr.isatty()
    return tqdm(
        total=total,
        desc=label,
        unit=unit,
        leave=False,
        delay=2 if show is None else 0,
        mininterval=0.1 if on_terminal else 2,
        disable=not ((on_terminal if show is None else show) and can_draw),
    )
