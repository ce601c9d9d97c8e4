"""The library's errors name Python arguments. A command's user needs its options instead."""

import re
from collections.abc import Collection, Sequence

# name=, name=value, or a bare name that could be nothing but an argument, such as fan_in.
_ARGUMENT = re.compile(
    r"""(?<![\w./\\'"-])(?:
        (?P<name>[a-z][a-z_]*)=(?P<value>"[^"]*"|\(\d+(?:,\ \d+)*,?\)|[\w-]+(?:[.,:]\d+)*)?
        |(?P<bare>[a-z]+(?:_[a-z]+)+)(?![\w/\\]|\.\w)
    )""",
    re.VERBOSE,
)


def with_options(message: str, options: Collection[str], typed: Sequence[str] = ()) -> str:
    """`message` with each argument that is one of `options` spelled as that option.

    What the user `typed`, such as a file's name, stays as it is.

    Example:
        >>> with_options("pass hidden=True, or raise fan_in=", {"--hidden", "--fan-in"})
        'pass --hidden, or raise --fan-in'
    """

    def spell(match: re.Match[str]) -> str:
        name = (match["name"] or match["bare"]).replace("_", "-")
        value = match["value"]
        if f"--{name}" not in options or any(
            word.startswith(match[0]) and message.startswith(word, match.start()) for word in typed
        ):
            return match[0]
        if value in (None, "True"):
            return f"--{name}"
        if value in ("False", "None"):
            return f"--no-{name}" if f"--no-{name}" in options else f"no --{name}"
        if value.startswith("("):
            value = "x".join(re.findall(r"\d+", value))
        return f"--{name} " + value.strip('"')

    return _ARGUMENT.sub(spell, message)
