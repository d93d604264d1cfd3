"""Natural images for retraining and transfer: folders, MNIST's files, and torch Datasets."""

from .classes import check_agreement
from .sources import Batch, Photos, PhotoSource, open_photos

__all__ = ["Batch", "PhotoSource", "Photos", "check_agreement", "open_photos"]
