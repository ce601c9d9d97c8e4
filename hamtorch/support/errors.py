"""The error with which storing refuses."""

from collections.abc import Sequence


class StorageError(ValueError):
    """Raised by `store` and `add` when a memory would not recall some of its patterns.

    Args:
        message: What failed, and what to change.
        patterns: The indices of the patterns that failed. They are kept as `patterns`.

    Example:
        >>> import hamtorch as ham
        >>> try:
        ...     ham.store([[0, 1], [0, 1]], targets=[3, 7], hidden=True)
        ... except ham.StorageError as error:
        ...     print(error.patterns)
        (1,)
    """

    def __init__(self, message: str, patterns: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.patterns = tuple(patterns)
