import itertools
import json

import pytest

from core import cli
from core.testing.verify import verification
from tests.support import write_plugin

NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def _cheaply(one_torch_thread, monkeypatch):
    """Collecting the garbage of a whole test session takes longer than verifying a tiny model."""
    monkeypatch.setattr(verification, "return_to_system", lambda: None)


@pytest.fixture
def verify(tmp_path, monkeypatch):
    """Runs the command on a device, or on a new plugin of the given parts. Returns the report."""

    def run(model, *flags, device=None, **parts):
        if device is None:
            device = f"verified{next(NUMBERS)}"
            named = {k: v if ":" in v else f"tests.verify.faulty:{v}" for k, v in parts.items()}
            source = f"""
                from core.plugin import Backend, hookimpl

                @hookimpl
                def core_backend():
                    return Backend(name={device!r}, api=1, **{named!r})
            """
            write_plugin(tmp_path / device, device, source)
            monkeypatch.syspath_prepend(tmp_path / device)
        path = tmp_path / "report.json"
        status = cli.main(["verify", str(model), "--device", device, "--report", str(path), *flags])
        report = json.loads(path.read_text())
        assert status == (0 if report["passed"] else 1)
        return report

    return run
