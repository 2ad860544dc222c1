"""Finding a vendor's GPUs, and giving each rank its own."""

import importlib.metadata
import importlib.util
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from core.plugin import Rank
from core_gpu_kernels import detection
from core_gpu_kernels.placement import device_index

NAMES = ("cuda", "rocm", "xpu")
VERSION_FILE = """
__version__ = '2.13.0'
cuda: Optional[str] = {cuda!r}
git_version = 'cf30153c'
hip: Optional[str] = {hip!r}
xpu: Optional[str] = {xpu!r}
"""


def backend(name):
    return importlib.import_module(f"core_plugin_{name}").core_backend()


@pytest.mark.parametrize(
    ("versions", "build"),
    [
        ({}, "the CPU"),
        ({"cuda": "13.0"}, "CUDA"),
        ({"hip": "7.1.25424"}, "ROCm"),
        ({"hip": "7.1.25424", "cuda": "12.8"}, "ROCm"),
        ({"xpu": "20250301"}, "XPU"),
    ],
)
def test_the_build_of_torch_is_read_from_its_file(versions, build):
    text = VERSION_FILE.format(**dict.fromkeys(detection.BUILDS) | versions)
    assert detection.build_in(text) == build


def test_the_detected_build_is_that_of_the_installed_torch():
    builds = [build for name, build in detection.BUILDS.items() if getattr(torch.version, name)]
    assert detection.torch_build() == [*builds, "the CPU"][0]


def test_without_the_driver_nothing_heavy_is_imported_and_nothing_printed():
    script = f"""if True:
        import importlib, json, sys
        from core_gpu_kernels import detection
        detection.glob.glob = lambda pattern: []
        reasons = {{}}
        for name in {NAMES}:
            plugin = importlib.import_module("core_plugin_" + name)
            detection.torch_build = lambda: plugin.DETECTOR.build
            reasons[name] = plugin.core_backend().probe()
        print(json.dumps([reasons, list(sys.modules)]))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr == ""
    reasons, modules = json.loads(done.stdout)
    assert not {"torch", "triton"} & set(modules)
    files = {"cuda": "/dev/nvidiactl", "rocm": "/dev/kfd", "xpu": "/dev/dri/renderD*"}
    assert all(f"there is no {files[name]};" in reasons[name] for name in NAMES)


@pytest.mark.parametrize(("build", "usable"), [("CUDA", "cuda"), ("ROCm", "rocm"), ("XPU", "xpu")])
def test_only_the_plugin_for_the_build_of_torch_is_usable(monkeypatch, build, usable):
    monkeypatch.setattr(detection, "torch_build", lambda: build)
    monkeypatch.setattr(detection.glob, "glob", lambda pattern: [pattern])
    for api in torch.cuda, torch.xpu:
        monkeypatch.setattr(api, "device_count", lambda: 3)
    for name in set(NAMES) - {usable}:
        assert f"torch is built for {build}; install its" in backend(name).probe()
    assert (backend(usable).probe(), backend(usable).device_count()) == (None, 3)

    for api in torch.cuda, torch.xpu:
        monkeypatch.setattr(api, "device_count", lambda: 0)
    assert re.search("finds no GPU.*(VISIBLE_DEVICES|AFFINITY_MASK)", backend(usable).probe())
    monkeypatch.setattr(detection.importlib.util, "find_spec", lambda name: None)
    assert "Triton is missing" in backend(usable).probe()


@pytest.fixture
def bare(monkeypatch):
    for name in "NCCL_SOCKET_IFNAME", "CCL_ATL_TRANSPORT", "ZE_AFFINITY_MASK":
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


ALLOTTED = Rank(index=0, size=3, local_index=0, local_size=3, devices=("10", "2", "5"))


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("cuda", {"CUDA_VISIBLE_DEVICES": "2,5,10"}),
        ("rocm", {"CUDA_VISIBLE_DEVICES": "2,5,10", "HIP_VISIBLE_DEVICES": "2,5,10"}),
        ("xpu", {"ONEAPI_DEVICE_SELECTOR": "level_zero:2,5,10"}),
    ],
)
def test_a_rank_sees_what_a_cluster_allotted_and_otherwise_what_the_user_set(bare, name, variables):
    allotted, local = map(backend(name).environment, (ALLOTTED, replace(ALLOTTED, devices=())))
    assert allotted == local | variables and not variables.keys() & local.keys()
    assert backend(name).ray_resource == "GPU"


def test_each_rank_takes_its_own_among_the_visible_devices():
    assert [device_index(replace(ALLOTTED, local_index=i)) for i in range(3)] == [2, 0, 1]
    assert device_index(Rank(local_index=5, local_size=8)) == 5


def test_the_affinity_mask_is_widened_if_ray_has_narrowed_it(bare):
    bare.setenv("ZE_AFFINITY_MASK", "10")
    variables = backend("xpu").environment(ALLOTTED)
    assert variables["ZE_AFFINITY_MASK"] == "2,5,10" and "ONEAPI_DEVICE_SELECTOR" not in variables


def test_oneccl_is_told_who_shares_the_host(bare):
    rank = Rank(index=2, size=3, hosts=("192.0.2.1", "192.0.2.2", "192.0.2.2"))
    wanted = {"CCL_ATL_TRANSPORT": "ofi", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert backend("xpu").environment(rank) == wanted


@pytest.mark.parametrize("name", ["cuda", "rocm"])
def test_ranks_on_one_host_keep_to_loopback_unless_the_user_chooses(bare, name):
    environment = backend(name).environment
    assert environment(Rank(size=2)) == {"NCCL_SOCKET_IFNAME": "lo"}
    assert environment(Rank(size=2, hosts=("192.0.2.1", "192.0.2.2"))) == {}
    bare.setenv("NCCL_SOCKET_IFNAME", "eth1")
    assert environment(Rank(size=2)) == {}


@pytest.mark.parametrize("name", [*(f"core-plugin-{name}" for name in NAMES), "core-gpu-kernels"])
def test_installing_replaces_neither_torch_nor_triton(name):
    """Every torch that core supports meets this bound, so pip keeps the vendor's."""
    needs = set(importlib.metadata.requires(name)) - {"torch>=2.1"}
    assert {re.match(r"[\w-]+", each)[0] for each in needs} <= {"numpy", "core-gpu-kernels"}


@pytest.mark.parametrize(("name", "kind"), [("cuda", "Cuda"), ("rocm", "Cuda"), ("xpu", "Xpu")])
def test_the_properties_that_a_plugin_reads_are_torchs(name, kind):
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    known = re.findall(
        r"(\w+):", stubs.split(f"class _{kind}DeviceProperties:")[1].split("\n\n")[0]
    )
    source = Path(importlib.import_module(f"core_plugin_{name}").__file__).with_name("parts.py")
    text = source.read_text()
    if kind == "Cuda":
        text += Path(importlib.util.find_spec("core_gpu_kernels.torch_cuda").origin).read_text()
    read = set(re.findall(r'found(?:\.|, ")(\w+)', text))
    assert len(read) > 3 and read <= set(known)
