"""The library's logger, and quiet from other libraries'."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

logger = logging.getLogger("engine")


@contextlib.contextmanager
def suppressed_logs() -> Iterator[None]:
    """torch's exporters and compiler warn and log freely, about things that our user cannot change."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
