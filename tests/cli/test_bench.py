"""The arithmetic of `core bench`."""

from core.cli import bench
from core.plugin import Profile, Usage


def test_one_disturbed_round_moves_neither_a_rate_nor_a_limit():
    def figures(*slowdowns):
        profiles = [Profile(40 / n, (Usage("linear", 3 * n, 60, 600, 400 / n),)) for n in slowdowns]
        return bench._utilisation(profiles, [4 * n for n in slowdowns], by_op=True)

    calm = figures(1)
    assert figures(1, 8, 1) == figures(0.5, 1, 1) == calm
    assert [(op["name"], op["seconds"], op["read_rate"]) for op in calm.pop("ops")] == [
        ("linear", 3, 20),
        ("outside the worker", 1, 0),
    ]
    assert calm == {"read_rate": 15, "read_limit": 40, "multiply_rate": 150, "multiply_limit": 400}
