"""A SPOOF run on photographs as text and pictures. Those that needed no attack are counted apart."""

from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

from ..models.labels import printable
from ..pixels import cast_values
from .summary import Columns, class_title, rows_of, search_summary
from .table import Percent, Row


class Photographs(NamedTuple):
    columns: Columns
    clean: Tensor
    changed: Tensor
    labels: list[str]
    config: dict[str, Any]

    @property
    def aim(self) -> str:
        return "label" if self.config.get("untargeted") else "target"

    def rows(self) -> list[Row]:
        rows = []
        for name, row in zip(self.config["photographs"], rows_of(self.columns), strict=True):
            own = row.pop("target")
            rows.append({self.aim: own, "name": self.labels[own], **row, "photograph": name})
        return rows

    def metrics(self) -> Row:
        """The medians are of the photographs that were fooled."""
        columns = self.columns
        attacked = ~columns["needed_no_attack"] & ~columns["no_signal"]
        fooled = attacked & columns["success"]

        def median(name: str) -> int | None:
            return round(float(columns[name][fooled].double().quantile(0.5))) if fooled.any() else None

        return {
            "attacked": int(attacked.sum()),
            "fooled": int(fooled.sum()),
            "success": Percent(fooled.sum() / attacked.sum()) if attacked.any() else None,
            "median queries to success": median("first_success"),
            "median pixels changed": median("pixels"),
            "needed no attack": int(columns["needed_no_attack"].sum()),
            "no signal": int((columns["no_signal"] & ~columns["needed_no_attack"]).sum()),
        }

    def headline(self) -> str:
        found = self.metrics()
        text = f"fooled {found['fooled']:,} of {found['attacked']:,} photographs"
        if found["fooled"]:
            text += (
                f" ({found['success']:.1%}), those in a median of {found['median queries to success']:,} queries, "
                f"with {found['median pixels changed']:,} pixels changed"
            )
        if found["needed no attack"]:
            text += f"; {found['needed no attack']:,} more were {self._already}"
        return text

    def summary(self, most_rows: int) -> str:
        table = [
            [
                printable(row["photograph"])[-40:],
                class_title(self.labels, row[self.aim]),
                f"{row['confidence']:.2%}",
                self._outcome(row),
                f"{row['first_success']:,}" if row["first_success"] >= 0 else "never",
                f"{row['pixels']:,}",
            ]
            for row in self.rows()[:most_rows]
        ]
        headers = ("photograph", self.aim, "its confidence", "outcome", "queries to success", "pixels")
        text = tabulate(
            table, headers, disable_numparse=True, colalign=("left", "left", "right", "left", "right", "right")
        )
        return search_summary(text, self.headline(), self.columns, self.config, most_rows)

    def tiles(self, count: int) -> list[dict[str, Any]]:
        tiles = []
        for clean, changed, row in zip(self.clean, self.changed[:count], self.rows(), strict=False):
            cost = f"{row['pixels']:,} pixels, {row['queries']:,} queries{', screened' if row['screened'] else ''}"
            tiles.append({
                "image": torch.cat([cast_values(image, torch.uint8) for image in (clean, changed)], 2),
                "is_pair": True,
                "success": row["success"],
                "caption": f"{self.aim} {class_title(self.labels, row[self.aim])}: {cost}\n{self._outcome(row)}",
            })  # fmt: skip
        return tiles

    @property
    def _already(self) -> str:
        return "already misclassified" if self.config.get("untargeted") else "already at their targets"

    def _outcome(self, row: Row) -> str:
        if row["needed_no_attack"]:
            return self._already.replace("their targets", "its target")
        if row["success"]:
            return f"fooled: {class_title(self.labels, row['predicted'])}"
        return "no signal" if row["no_signal"] else "not fooled"
