"""What a transfer study knows so far of each photograph: a few numbers, and never its pixels."""

import hashlib
import zlib

import numpy as np
import torch
from torch import Tensor

from ...display.landings import EVENT_COLUMNS
from ...errors import SpoofError
from ...photos import Batch, Photos

PENDING = -2  # in `fooled_at`
_READ_AT_ONCE = 64
_FIELDS = ("judged", "kept", "label", "checksum", "fooled_at", "last_said")


class PhotoRecords:
    """Rows are in a random order that depends only on the seed and each name, so a prefix is a fair sample."""

    def __init__(self, photos: Photos, seed: int, classes: int, attacks: int, models: int) -> None:
        if photos.count is None:
            raise SpoofError(
                "a transfer study reads each photograph several times, so it cannot take an IterableDataset"
            )
        self.photos, self._classes = photos, classes
        count = photos.count
        draws = torch.tensor(np.fromiter((_hash(seed, photos.name(i)) for i in range(count)), np.int64, count))
        self._draws, self._order = draws.sort(stable=True)
        self._keys = torch.tensor([_hash(photos.name(i)) for i in self._order.tolist()], device="cpu")
        self.judged, self.kept = torch.zeros((2, count), dtype=torch.bool, device="cpu")
        self.label, self.checksum = torch.zeros((2, count), dtype=torch.int64, device="cpu")
        self.fooled_at = torch.full((count, attacks, models), PENDING, dtype=torch.int32, device="cpu")
        # By photograph, attack, source and victim: the class of the attack's last image.
        self.last_said = torch.full((count, attacks, models, models), PENDING, dtype=torch.int32, device="cpu")
        self._events = [np.empty((0, len(EVENT_COLUMNS)), np.int32)]

    def name(self, row: int) -> str:
        return self.photos.name(int(self._order[row]))

    def read(self, rows: Tensor) -> tuple[Batch, Tensor]:
        """With their checksums. One that was judged must not have changed."""
        batch, sums = self._read(rows)
        if len(changed := rows[self.judged[rows] & (sums != self.checksum[rows])]):
            raise SpoofError(
                f"photograph {self.name(int(changed[0]))} is not as it was when first read: "
                "a Dataset must have no random transform"
            )
        return batch, sums

    def _read(self, rows: Tensor) -> tuple[Batch, Tensor]:
        batch = self.photos.read(self._order[rows].tolist())
        pairs = zip(batch.images, batch.labels.tolist(), strict=True)
        sums = [zlib.crc32(image.numpy().tobytes(), label + 1) for image, label in pairs]
        return batch, torch.tensor(sums, device="cpu")

    def targets(self, rows: Tensor | slice) -> Tensor:
        """Drawn evenly from the natural classes other than the label."""
        return torch.remainder(self.label[rows] + 1 + self._draws[rows] % (self._classes - 1), self._classes)

    def seeds(self, rows: Tensor) -> list[int]:
        return self._draws[rows].tolist()

    def enter(self, news: dict[str, Tensor]) -> None:
        """Verdicts on clean photographs, or the outcome of an attack."""
        if "kept" in news:
            self.judged[news["rows"]] = True
            for name in ("kept", "label", "checksum"):
                getattr(self, name)[news["rows"]] = news[name]
        elif "events" in news:
            attack, source = news["cell"].tolist()
            self.fooled_at[news["rows"], attack, source] = news["fooled_at"]
            self.last_said[news["rows"], attack, source] = news["last_said"]
            self._events.append(news["events"].numpy().copy())

    def state(self) -> dict[str, Tensor]:
        self._events = [np.concatenate(self._events)]
        state = {name: getattr(self, name) for name in _FIELDS}
        return state | {"keys": self._keys, "events": torch.from_numpy(self._events[0])}

    def restore(self, state: dict[str, Tensor], may_drop_most: bool) -> None:
        """Photographs may have been added, mended or removed since. Those that are as they were keep their work."""
        _, before, now = map(torch.from_numpy, np.intersect1d(state["keys"], self._keys, return_indices=True))
        before, now = before[state["judged"][before]], now[state["judged"][before]]
        sums = [self._read(rows)[1] for rows in now.split(_READ_AT_ONCE) if len(rows)]
        same = torch.cat([now[:0], *sums]) == state["checksum"][before]
        before, now = before[same], now[same]
        attacked = (state["fooled_at"] != PENDING).flatten(1).any(1)
        if 2 * attacked[before].sum() < attacked.sum() and not may_drop_most:
            raise SpoofError("the checkpoint is from other photographs: choose another folder, or ask to overwrite it")
        for name in state.keys() & _FIELDS:  # 0.2.0 kept no last iterate
            getattr(self, name)[now] = state[name][before]
        moved = torch.full_like(state["keys"], -1).index_copy_(0, before, now)
        events = state["events"].clone()
        events[:, 0] = moved[events[:, 0]]
        self._events = [events[events[:, 0] >= 0].numpy()]

    def first(self, count: int) -> dict[str, Tensor]:
        """The records of the first `count` rows."""
        events = self.state()["events"].numpy()
        events = events[events[:, 0] < count]
        records = {name: getattr(self, name)[:count].clone() for name in ("kept", "label", "fooled_at", "last_said")}
        ordered = torch.from_numpy(events[np.lexsort(events.T[3::-1])])
        return records | {"target": self.targets(slice(count)), "events": ordered}


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()) >> 1
