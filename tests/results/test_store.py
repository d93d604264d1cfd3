import pytest
import torch

import engine
from engine.store import read_store, write_store


@pytest.mark.parametrize("length", [4, 4000])
def test_a_file_that_is_replaced_while_it_is_opened_is_read_whole(length, tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.safetensors"
    write_store(path, "checkpoint", {"steps": torch.zeros(length)}, {"turn": 0})
    from_file = torch.UntypedStorage.from_file

    def after_another_write(*arguments, **options):
        monkeypatch.undo()
        write_store(path, "checkpoint", {"steps": torch.ones(40)}, {"turn": 1})
        return from_file(*arguments, **options)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", after_another_write)
    tensors, notes = read_store(path, "checkpoint")
    assert tensors["steps"].tolist() == [1] * 40
    assert notes == {"turn": 1}


def test_a_damaged_file_that_stays_as_it_is_is_refused(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    write_store(path, "checkpoint", {"steps": torch.zeros(4)}, {})
    path.write_bytes(path.read_bytes()[:-1] + b"1")
    with pytest.raises(engine.SpoofError, match="checksum"):
        read_store(path, "checkpoint")
