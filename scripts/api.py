"""`make api`: the reference pages, from the docstrings."""

import sys
from pathlib import Path

import pdoc
import pdoc.render

import engine

if __name__ == "__main__":
    vars(engine).update({name: getattr(engine, name) for name in engine.__all__})  # pdoc sees only what is loaded
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(engine.__name__, output_directory=Path(sys.argv[1]))
