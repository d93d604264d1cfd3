"""The WordNet collections of ImageNet's classes: see docs/transfer.md."""

from .models.hierarchy import Collection, classes, collection, collections, distance, lowest_common_ancestor

__all__ = ["Collection", "classes", "collection", "collections", "distance", "lowest_common_ancestor"]
