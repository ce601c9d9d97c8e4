import signal
import time
from contextlib import suppress

import pytest

from hamtorch.cli import signals


def test_a_swallowed_signal_comes_again(monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_TO_STOP", 0.2)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(signals.Stopped) as stopped, signals.stopping_on_signals():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        for _ in range(1000):
            time.sleep(0.01)
    assert stopped.value.args == (signal.SIGTERM,)
    assert signal.getsignal(signal.SIGTERM) is before
