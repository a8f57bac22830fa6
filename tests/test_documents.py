"""The Python in the manual runs as it is written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["tutorial", pytest.param("python", marks=pytest.mark.slow)])
def test_the_blocks_of_a_page_make_a_program(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
    assert blocks
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    (tmp_path / "page.py").write_text("\n".join(blocks))
    subprocess.run([sys.executable, tmp_path / "page.py"], cwd=ROOT, check=True)
