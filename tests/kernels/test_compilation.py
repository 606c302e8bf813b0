import json
import os
import re
import subprocess
import sys

import pytest
from needs import ROOT, missing

from lora_spectra import kernels

# The kilobytes of shared memory that one block may have.
CARDS = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.mark.parametrize("capability", CARDS)
def test_every_kernel_compiles_and_fits(capability):
    if not kernels.HAS_TRITON:
        missing("Triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests/support/ahead_of_time.py", str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    source = "".join(path.read_text("utf-8") for path in (ROOT / "kernels/fused").glob("*.py"))
    assert {name for name, _, _ in compiled} == set(re.findall(r"def (\w+_kernel)\(", source))
    assert [row for row in compiled if row[1] > 1024 * CARDS[capability] or not row[2]] == []
