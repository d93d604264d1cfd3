"""The back ends for each purpose. Each is declared beside its evaluator."""

import torch

from ..integers import ceil_div
from ..models.classifier import Classifier
from .backend import Backend, Table
from .choose import choose
from .delta.backend import DELTA
from .delta.sifting import SIFTED
from .dense import COMPILE, EAGER, ONNX
from .job import Job
from .placed import PlacedModel
from .protocol import EditEvaluator, ImageEvaluator, PlainModel
from .rescoring import RESCORED, with_rescoring
from .runtimes import DTYPES
from .screen.groups import GROUPS

REFERENCE = Backend(
    "reference",
    build=lambda job, precision: PlainModel(job.plain_logits),
    automatic=lambda job, precision: False,
)

EDITS: Table[PlainModel | EditEvaluator] = Table(
    "SPOOF", (REFERENCE, *map(with_rescoring, (EAGER, DELTA, ONNX, COMPILE))), (*DTYPES, "fp8", *RESCORED, SIFTED)
)
GROUPED = Table("the grouped search", (GROUPS,), ("fp32", "tf32", "fp16"))
IMAGES = Table("MAP-Elites, which changes whole images", (EAGER, ONNX, COMPILE), tuple(DTYPES))


def image_scorer(classifier: Classifier, device: torch.device, expected: int, batch_size: int | None) -> ImageEvaluator:
    """The fastest in fp32 for about `expected` images. Use it inside `isolated()` and `evaluating(model)`."""
    model = PlacedModel(classifier, device)
    rows = min(max(expected, 1), batch_size or model.usual_batch())
    job = Job(model, rows, ceil_div(expected, rows), batch_size, speculation=1, whole_images=True)
    return choose(IMAGES, job, "auto", "fp32").evaluator
