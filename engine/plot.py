"""Matplotlib figures of fooling runs: see docs/reports.md."""

from .results.plot import curves, gallery, heat_map, progress

__all__ = ["curves", "gallery", "heat_map", "progress"]
