"""Matplotlib figures of fooling runs: see docs/results.md."""

from .reporting.plot import curves, gallery, heat_map, objective, progress, success

__all__ = ["curves", "gallery", "heat_map", "objective", "progress", "success"]
