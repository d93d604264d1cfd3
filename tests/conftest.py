import os

import torch

# Triton reads this when a kernel is defined, so it must be set before the package is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import hypothesis
import pytest

import engine
from engine.kernels import dispatch
from engine.models.loading import DownloadError

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "triton_device" in item.fixturenames or "[triton" in item.name:
            item.add_marker("triton")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def triton_device(monkeypatch):
    """Where the Triton kernels run: on the GPU, or else on CPU tensors in Triton's interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr(dispatch, "TRITON_DEVICES", {"cpu"})
    return torch.device("cpu")


@pytest.fixture(params=["native", "triton"])
def device(request):
    return request.getfixturevalue("triton_device") if request.param == "triton" else torch.device("cpu")


@pytest.fixture(scope="session")
def lenet():
    return engine.Classifier("lenet")


@pytest.fixture(scope="session")
def pretrained():
    def load(name):
        try:
            return engine.Classifier(name)
        except DownloadError as error:
            pytest.skip(str(error))

    return load


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
