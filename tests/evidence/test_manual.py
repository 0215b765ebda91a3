import re
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_examples_of_the_evidence_page_run():
    page = (Path(__file__).parents[2] / "docs" / "evidence.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["sd"] == pytest.approx(2, rel=0.2)
    assert abs(names["found"].value + 0.096574) < 4 * names["found"].error
