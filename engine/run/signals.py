"""Hold Ctrl-C and SIGTERM back until the search is at a point where it can stop."""

import signal
import threading
from typing import Any, Self


class HeldSignals:
    def __init__(self, numbers: list[signal.Signals]) -> None:
        # Python gives signals to the main thread only. One that the host program ignores stays ignored.
        main = threading.current_thread() is threading.main_thread()
        self._numbers = [n for n in numbers if main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
        self._before: dict[signal.Signals, Any] = {}
        self.caught: int | None = None

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._catch) for number in self._numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _catch(self, number: int, _: object) -> None:
        if self.caught == number == signal.SIGINT:  # a second Ctrl-C does not wait, say for a hung model
            raise KeyboardInterrupt
        self.caught = number
