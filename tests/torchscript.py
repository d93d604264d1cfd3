"""torch 2.16 no longer exports these, but users of earlier versions have their modules and files."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["freeze", "script", "trace"]
