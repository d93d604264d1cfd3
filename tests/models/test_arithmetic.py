"""torch's switches for TF32 are global, so each case has a process of its own."""

import subprocess
import sys

PROGRAM = """
import torch
from engine.models.modes import arithmetic

torch.autocast = lambda *_, **__: torch.no_grad()  # it warns where there is no GPU
backends = torch.backends
used = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)

def precisions():
    return [switch.fp32_precision for switch in (backends, backends.cudnn, backends.mkldnn.conv, *used)]

for wider in (backends, backends.cudnn):
    wider.fp32_precision = "tf32"
    before = precisions()
    for tf32 in (False, True):
        with arithmetic(torch.device("cuda", 0), tf32):
            torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2, 2),))
            assert [switch.fp32_precision == "tf32" for switch in used] == [tf32] * 3, precisions()
        assert precisions() == before, (before, precisions())
    wider.fp32_precision = "none"
    assert backends.cuda.matmul.fp32_precision == "none"  # it still inherits
"""


def test_a_global_choice_of_tf32_stays_outside_the_scope_even_after_an_export():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
