"""The processes that share a run, on `torch.distributed`. They exchange tensors, never pickles."""

import contextlib
import datetime
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor

from ..errors import SpoofError
from ..models.modes import CPU, resolve_device
from .checkpoint import differences

Message = dict[str, Tensor]


class Workers:
    """This process alone, unless `distributed`."""

    def __init__(self, distributed: bool = False, device: torch.device = CPU) -> None:
        if distributed and not dist.is_initialized():
            raise SpoofError("distributed=True needs torch.distributed.init_process_group to be called first")
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.leads = self.rank == 0
        self._device = device if distributed and dist.get_backend() == "nccl" else CPU

    def share_of(self, rows: Tensor) -> Tensor:
        return rows[self.rank :: self.count]

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every worker's tensor. All must have one shape."""
        if self.count == 1:
            return [tensor]
        own = tensor.to(self._device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(parts, own)
        return [part.to(tensor.device) for part in parts]

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else any(self.gather(torch.tensor(int(flag), device="cpu")))

    def require_same_job(self, settings: dict[str, Any]) -> None:
        found = differences(self.share({}, settings)[1], settings)
        if self.any(bool(found)):
            raise SpoofError(f"the workers were started with different jobs: {found[0] if found else 'see the others'}")

    def exchange(self, message: Message) -> list[Message]:
        """Every worker's message. Shapes may differ."""
        if self.count == 1:
            return [message]
        data = _as_tensor(save({name: tensor.cpu().clone() for name, tensor in message.items()}))
        sizes = [int(size) for size in self.gather(torch.tensor(len(data), device="cpu"))]
        parts = self.gather(torch.nn.functional.pad(data, (0, max(sizes) - len(data))))
        return [load(part[:size].numpy().tobytes()) for part, size in zip(parts, sizes, strict=True)]

    def share(self, message: Message, notes: Any) -> tuple[Message, Any]:
        """The first worker's tensors and JSON notes, for all."""
        if self.count == 1:
            return message, notes
        data = _as_tensor(save({**message, "notes": _as_tensor(json.dumps(notes).encode())})).to(self._device)
        size = int(self.gather(torch.tensor(len(data), device="cpu"))[0])
        data = data if self.leads else data.new_empty(size)
        dist.broadcast(data, 0)
        shared = load(data.cpu().numpy().tobytes())
        return shared, json.loads(shared.pop("notes").numpy().tobytes())


@contextlib.contextmanager
def launched(device: str | None) -> Iterator[Workers]:
    """Join the other workers, if torchrun started several."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Workers()
        return
    on_gpu = torch.cuda.is_available() if device is None else device.startswith("cuda")
    if on_gpu:
        local = int(os.environ["LOCAL_RANK"])
        if local >= torch.cuda.device_count() or ":" in (device or ""):
            raise SpoofError("each worker takes the GPU of its local rank: start one a GPU, and name none")
        torch.cuda.set_device(local)
    # One worker may retrain, or run CW, for hours while the others wait. torchrun ends them all if one dies.
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=datetime.timedelta(days=7))
    yield Workers(True, resolve_device(device))
    # Not after an error, when these could wait for a worker that is gone.
    dist.barrier()  # a worker that exits straight after an exchange can abort, and end the first as it saves
    dist.destroy_process_group()


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
