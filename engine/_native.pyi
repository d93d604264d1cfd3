from typing import Any

# Only the launchers in kernels/ and the delta executor call this module; the bindings check every buffer.
def __getattr__(name: str) -> Any: ...
