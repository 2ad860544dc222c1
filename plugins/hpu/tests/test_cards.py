"""Detection, and the card that each rank gets. None of it needs torch or Intel's software."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from core import LLM
from core.plugin import Rank
from core_plugin_hpu import cards, core_backend

BACKEND = core_backend()


@pytest.fixture(autouse=True)
def on_the_host(host, monkeypatch):
    monkeypatch.setattr(cards, "ROOT", host)
    monkeypatch.delenv(cards.VISIBLE, raising=False)


@pytest.fixture
def software(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("standin"))


def test_each_missing_thing_is_named(host):
    assert "habana_frameworks" in BACKEND.probe() and "/dev/accel" not in BACKEND.probe()
    shutil.rmtree(host)
    with pytest.raises(Exception, match=r"no Gaudi card under /dev/accel.*no habana_frameworks"):
        LLM("never/opened", device="hpu")


def test_only_this_containers_gaudis_count(host, software):
    assert (BACKEND.probe(), BACKEND.device_count()) == (None, 3)
    (host / "dev/accel/accel0").unlink()
    (host / "sys/class/accel/accel1/device/device_type").unlink()  # Another vendor's.
    assert (BACKEND.probe(), BACKEND.device_count()) == (None, 1)
    (host / "dev/accel/accel2").unlink()
    assert "no Gaudi card" in BACKEND.probe() and "habana_frameworks" not in BACKEND.probe()


@pytest.mark.parametrize("listed", ["0", "2,2", "all", "2,"])
def test_a_bad_list_of_modules_is_refused(listed, software, monkeypatch):
    monkeypatch.setenv(cards.VISIBLE, listed)
    assert f"{listed!r}" in BACKEND.probe() and "out of 2,3,4" in BACKEND.probe()


@pytest.mark.parametrize(
    ("listed", "allotted", "expected"),
    [
        ("", (), ["2", "3"]),
        ("4, 2", (), ["4", "2"]),
        ("", ("3", "4"), ["3", "4"]),
        ("", ("2", "0"), ["4", "2"]),
    ],
)
def test_each_rank_gets_a_module_of_its_own(listed, allotted, expected, monkeypatch):
    monkeypatch.setenv(cards.VISIBLE, listed)
    monkeypatch.setenv("HLS_MODULE_ID", "7")
    replicas = [Rank(local_index=i, local_size=2, devices=allotted) for i in range(2)]
    assert [BACKEND.environment(rank)["HLS_MODULE_ID"] for rank in replicas] == expected


def test_a_lone_rank_takes_any_card_and_one_too_many_is_refused():
    assert BACKEND.environment(Rank()) == {}
    with pytest.raises(ValueError, match="4 ranks need a Gaudi card each, but this host offers 3"):
        BACKEND.environment(Rank(local_index=3, local_size=4))


@pytest.mark.parametrize(
    ("variables", "module"),
    [({}, None), ({cards.VISIBLE: "3,2"}, "3"), ({cards.VISIBLE: "3,2", cards.MODULE: "2"}, "2")],
)
def test_a_lone_rank_keeps_to_the_listed_modules(variables, module, monkeypatch):
    monkeypatch.setattr(os, "environ", environment := dict(variables))
    cards.confine()
    assert environment.get("HLS_MODULE_ID") == module


def bridge_variables(environment, before=""):
    """As the worker's package leaves them, having loaded neither torch nor the bridge."""
    source = r"""
import os, sys, core_plugin_hpu
assert core_plugin_hpu.core_backend().probe() is None
import core_plugin_hpu.runtime
assert not {"torch", "habana_frameworks"} & set(sys.modules)
print(*(f"{k}={v}" for k, v in os.environ.items() if k.startswith("PT_HPU")), sep="\n")
"""
    command = [sys.executable, "-c", before + source]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return dict(line.split("=") for line in result.stdout.split()), result.stderr


def test_compile_mode_and_a_recipe_cache_are_the_defaults(gaudi, tmp_path):
    variables, errors = bridge_variables(gaudi | {"CORE_CACHE_DIR": str(tmp_path)})
    assert not errors
    assert variables["PT_HPU_LAZY_MODE"] == "0"
    assert variables["PT_HPU_RECIPE_CACHE_CONFIG"] == f"{tmp_path}/hpu,False,8192"


def test_the_users_variables_win(gaudi):
    own = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_RECIPE_CACHE_CONFIG": "/recipes,True,1"}
    variables, _ = bridge_variables(gaudi | own)
    assert variables.items() >= (own | {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}).items()
    assert "use 0 for torch.compile" in bridge_variables(gaudi | {"PT_HPU_LAZY_MODE": "yes"})[1]


def test_a_loaded_bridge_keeps_its_mode_and_an_unusable_cache_warns(gaudi, tmp_path):
    loaded = "import sys; sys.modules['habana_frameworks.torch'] = sys"
    variables, errors = bridge_variables(gaudi | {"CORE_CACHE_DIR": f"{tmp_path}/a,b"}, loaded)
    assert variables == {} and "set CORE_CACHE_DIR" in errors
