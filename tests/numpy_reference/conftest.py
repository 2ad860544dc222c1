import sys

import pytest

from core import cli


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """The device of a plugin that `core new-plugin --no-torch` has written, as if installed."""
    folder = tmp_path_factory.mktemp("plugin")
    assert not cli.main(["new-plugin", "arrays", "--no-torch", "--folder", str(folder)])
    (info := folder / "src/core_plugin_arrays-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: core-plugin-arrays\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[core.backends]\narrays = core_plugin_arrays\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "src")
        yield "arrays"
    for name in [name for name in sys.modules if name.startswith("core_plugin_arrays")]:
        del sys.modules[name]
