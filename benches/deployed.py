"""ResNet-50 behind the usual defences, and zero-shot CLIP: `spoof run benches/deployed.py:median`."""

from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import center_crop, gaussian_blur

from engine import Classifier

NETWORK = "timm/resnet50.tv_in1k"


class Defended(nn.Module):
    def __init__(self, defence: Callable[[Tensor], Tensor], network: Classifier) -> None:
        super().__init__()
        self.defence, self.network = defence, network.model
        self.mean, self.std = network.mean, network.std

    def forward(self, images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        logits: Tensor = self.network((self.defence(images) - mean) / std)
        return logits


def _behind(name: str, defence: Callable[[Tensor], Tensor], side: int = 224) -> Classifier:
    return Classifier(Defended(defence, Classifier(NETWORK)).eval(), (3, side, side), name=f"ResNet-50, {name}")


def plain() -> Classifier:
    return _behind("plain", lambda x: x)


def bit_depth() -> Classifier:
    return _behind("bit depth", lambda x: (31 * x).round() / 31)


def threshold() -> Classifier:
    return _behind("threshold", lambda x: x.where(x > 0.1, 0))


def flips() -> Classifier:
    return _behind("flip and channel order", lambda x: x.flip(3)[:, [2, 1, 0]])


def crop() -> Classifier:
    return _behind("crop", lambda x: center_crop(x, [224, 224]), side=228)


def reflect() -> Classifier:
    return _behind("reflect", lambda x: F.pad((255 * x).round().flip(3) / 255, [4] * 4, "reflect"), side=216)


def replicate() -> Classifier:
    return _behind("replicate", lambda x: F.pad(x, [4] * 4, "replicate"), side=216)


def resize() -> Classifier:
    return _behind("resize", lambda x: F.interpolate(x, 224, mode="bilinear", antialias=True), side=256)


def blur() -> Classifier:
    return _behind("blur", lambda x: gaussian_blur(x, [3, 3]))


def median() -> Classifier:
    def filtered(x: Tensor) -> Tensor:
        return F.pad(x, [1] * 4, "reflect").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4).values

    return _behind("median", filtered)


def patch() -> Classifier:
    photo = torch.rand(3, 224, 224, generator=torch.Generator().manual_seed(0))
    mask = F.pad(torch.ones(1, 216, 216), [4] * 4)
    return _behind("mask and photograph", lambda x: mask.to(x) * x + ((1 - mask) * photo).to(x))


class ZeroShot(nn.Module):
    """Random directions stand for the classes' text embeddings."""

    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.texts = nn.Buffer(F.normalize(torch.randn(1000, width, generator=torch.Generator().manual_seed(0))))

    def forward(self, images: Tensor) -> Tensor:
        return 100 * F.normalize(self.encoder(images)) @ self.texts.T


def clip() -> Classifier:
    encoder = timm.create_model(
        "vit_base_patch16_clip_quickgelu_224.openai",
        pretrained=True,
        pretrained_cfg_overlay={"hf_hub_filename": "open_clip_model.safetensors"},
    )
    mean, std = (encoder.pretrained_cfg[name] for name in ("mean", "std"))
    return Classifier(ZeroShot(encoder, encoder.num_classes).eval(), (3, 224, 224), mean, std, name="CLIP ViT-B/16")
