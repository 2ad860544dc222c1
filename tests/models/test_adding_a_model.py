"""The manual's examples of a model and of an op, each as a plugin that is installed."""

import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("title", ["adding-a-model", "adding-an-op"])
def test_the_example_gives_what_transformers_gives(title, tmp_path, monkeypatch):
    page = (ROOT / f"docs/{title}.md").read_text()
    model, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    group, name, module = re.search(r'entry-points\."(.*)"\]\n(\w+) = "(\w+)"', page).groups()
    info = tmp_path / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    (tmp_path / f"{module}.py").write_text(model)
    monkeypatch.syspath_prepend(tmp_path)
    assert "assert" in test and len(model.splitlines()) < 100
    exec(test, {})
