import re

import pytest
from support import TESTS, launch, python


@pytest.mark.parametrize("start", [python, lambda script: launch(2, script)], ids=["one", "two"])
def test_the_tutorial_moves_every_collective_and_prints_a_speed_up(tmp_path, start):
    page = (TESTS.parent / "docs" / "tutorial.md").read_text()
    script = tmp_path / "tutorial.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    output = start(script).stdout
    assert "32 of 32 collectives run on our kernels" in output
    assert re.search(r"speed-up: \d+\.\d\dx \(", output)
