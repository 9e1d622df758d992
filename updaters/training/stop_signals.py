"""Notes the signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Set
from typing import Any

from updaters.config.fields import as_list
from updaters.errors import ConfigError, brief


class StopRequest:
    """Handles these signals by setting `pending`, until it is closed."""

    def __init__(self, signals: Any) -> None:
        self.pending = False
        self.signals = [
            _signal_of(x) for x in as_list([*signals] if isinstance(signals, Set) else signals)
        ]
        if self.signals and threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "stop_on: Python sets signal handlers only on the main thread. Make the store there."
            )
        self._earlier = {number: signal.signal(number, self._note) for number in set(self.signals)}

    def _note(self, number: int, frame: Any) -> None:
        again, self.pending = self.pending, True
        earlier = self._earlier.get(signal.Signals(number))
        # The program's own handler still runs. Python's, which raises, runs on a second Ctrl-C.
        if callable(earlier) and (again or earlier is not signal.default_int_handler):
            earlier(number, frame)

    def clear(self) -> None:
        self.pending = False

    def close(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, earlier in self._earlier.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _signal_of(given: Any) -> signal.Signals:
    try:
        found = signal.Signals[given.upper()] if isinstance(given, str) else signal.Signals(given)
        if found.name not in ("SIGKILL", "SIGSTOP"):
            return found
    except (KeyError, ValueError):
        pass
    raise ConfigError(
        f"stop_on: expected signals that can be caught, such as signal.SIGTERM, got {brief(given)}."
    )
