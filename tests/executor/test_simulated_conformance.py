"""The simulated devices are conforming backends."""

import pytest

from tests.support import run_python, write_plugin

PLUGIN = """
    from core.plugin import Backend, hookimpl

    @hookimpl
    def core_backend():
        return Backend(name="strict", api=1, worker="core.testing.simulated:{worker}")
"""


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("worker", "context"), [("static_worker", 2048), ("dynamic_worker", 2**17)]
)
def test_the_simulated_device_passes_conformance(worker, context, costly, tmp_path):
    spared = costly if worker == "static_worker" else ()
    write_plugin(tmp_path, "strict", PLUGIN.format(worker=worker))
    result = run_python(
        *("-m", "core", "conformance", "strict", f"--max-context={context}"),
        *(f"--skip={text}" for text in spared),
        path=[tmp_path],
        cwd=tmp_path,
        env={"OMP_NUM_THREADS": "1"},
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
