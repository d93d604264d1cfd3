import os

import torch

# Triton reads this when a kernel is defined, so it must be set before the package is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import hypothesis
import pytest
import stand_in
import stand_in.cupy

import engine
from engine.models.loading import DownloadError

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpu", "stand_in_cards"} & set(item.fixturenames) or "[triton" in item.name:
            item.add_marker("gpu")


@pytest.fixture
def stand_in_cards():
    """Two stand-in devices, whose state this gives."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    with stand_in.cards() as machine:
        yield machine


@pytest.fixture
def gpu(request):
    """The first GPU, or a stand-in for it."""
    if not torch.cuda.is_available():
        request.getfixturevalue("stand_in_cards")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cuda", "cuda:1"])
def any_gpu(request, gpu):
    """A device as a user names it: the current one, and another."""
    if request.param == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    return request.param


@pytest.fixture
def cupy(gpu, monkeypatch, tmp_path):
    if torch.cuda.get_device_name() == "stand-in":
        return stand_in.cupy.install(monkeypatch, tmp_path)
    return pytest.importorskip("cupy")


@pytest.fixture(params=["native", "triton"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "triton" else torch.device("cpu")


@pytest.fixture(autouse=True)
def own_tuning_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SPOOF_CACHE", str(tmp_path_factory.getbasetemp() / "tuning"))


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
