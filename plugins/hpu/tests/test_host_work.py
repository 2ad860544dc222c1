import pytest


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["hpu", "neuron"])
def test_the_measurement_of_host_work(plugin, monkeypatch):
    from benchmarks import static_host_work

    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "")  # Or the plugin would set it for good.
    workload = static_host_work.WORKLOAD._replace(requests=2, output_tokens=6)
    _, stages = static_host_work.measure(plugin, workload)
    assert stages == 8  # Resolve, widen, tally, edit, greedy, weigh, shortlist and pick.
