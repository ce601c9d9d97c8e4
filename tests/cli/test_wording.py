import pytest

from hamtorch.cli.wording import with_options

OPTIONS = {"--hidden", "--no-hidden", "--fan-in", "--shape", "--label-column", "--noise"}


@pytest.mark.parametrize(
    ("python", "command"),
    [
        ("use hidden=True, not hidden=False.", "use --hidden, not --no-hidden."),
        ("try fan_in=64, or noise=0.1.", "try --fan-in 64, or --noise 0.1."),
        ("fan_in must be whole; raise fan_in=", "--fan-in must be whole; raise --fan-in"),
        ('give shape=(5, 7) or label_column="last"', "give --shape 5x7 or --label-column last"),
        ("the noise in a hidden shape; generator=g", None),
        ("runs/fan_in=3/a.csv, fan_in.csv: 'noise=1' is not a number", None),
        ("noise=2.csv: the file is empty", None),
    ],
)
def test_arguments_become_options_and_nothing_else_does(python, command):
    assert with_options(python, OPTIONS, ["store", "noise=2.csv"]) == (command or python)
