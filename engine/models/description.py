"""A model's record, as text."""

from collections.abc import Sequence
from typing import Any

from .labels import printable


def summarise_model(model: dict[str, Any]) -> str:
    def numbers(values: Sequence[float]) -> str:
        return ", ".join(f"{value:.4g}" for value in values)

    weights = f"weights {model['weights_sha256'][:12]}" if model["weights_sha256"] else "weights not visible"
    scaling = f"mean ({numbers(model['mean'])}), std ({numbers(model['std'])})" if model["mean"] else "not normalised"
    shape = "×".join(map(str, model["input_shape"]))
    return f"{printable(model['name'])} ({weights}): {model['classes']:,} classes, input {shape}, {scaling}"


def summarise_retraining(record: dict[str, Any]) -> str:
    return (
        f"Trained {record['trained']} on {record['natural_images']:,} natural and "
        f"{record['fooling_images']:,} fooling images, for {record['epochs']} epochs.\n"
        f"Natural accuracy {record['accuracy_before']:.2%} before and {record['accuracy_after']:.2%} after, "
        f"on {record['validation_images']:,} held-out images.\n"
        f"It catches {record['recall']:.1%} of {record['held_out_images']:,} held-out fooling images."
    )
