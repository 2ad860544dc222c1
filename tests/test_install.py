"""Core as users get it: installed outside the checkout, from wheels or from a git URL."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, SMOLLM

pytestmark = pytest.mark.slow

PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))


def run(*command, cwd, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "."], [*who, "commit", "-m", "Snapshot"]:
        run("git", *command, cwd=copy)
    return copy


def site_packages(folder):
    (packages,) = folder.glob("venv/lib/python3.*/site-packages")
    return packages


def pip(folder, *arguments, **variables):
    return run(folder / "venv/bin/python", "-m", "pip", *arguments, cwd=folder, **variables)


def environment(folder, *requirements):
    """A new environment that borrows this one's libraries, but not its core or its plugins."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv", cwd=folder)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for path in Path(metadata.distribution("torch").locate_file("")).iterdir():
        if not re.match(r"_*(editable\w*_)?core(\b|_)", path.name):
            (borrowed / path.name).symlink_to(path)
    (site_packages(folder) / "borrowed.pth").write_text(f"{borrowed}\n")
    pip(folder, "install", *requirements)
    return folder


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """Of core and of every plugin, each by way of its source distribution."""
    folder = tmp_path_factory.mktemp("dist")
    for project in ".", *(f"plugins/{name}" for name in PLUGINS):
        # `from_git` is the one to fetch the build tools afresh.
        options = "--no-isolation", "--outdir", folder
        run(sys.executable, "-m", "build", *options, repository / project, cwd=folder)
    return sorted(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheels(wheels, tmp_path_factory):
    return environment(tmp_path_factory.mktemp("wheels"), "--no-index", *wheels)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    url = f"git+{repository.as_uri()}"
    plugins = [f"{url}#subdirectory=plugins/{name}" for name in PLUGINS]
    return environment(tmp_path_factory.mktemp("git"), url, *plugins)


def installed(folder):
    return list(metadata.distributions(path=[str(site_packages(folder))]))


def test_one_wheel_of_each_serves_every_python(wheels):
    assert len(wheels) == 1 + len(PLUGINS)
    for wheel in wheels:
        platform = "linux" if wheel.name.startswith("core_plugin_cpu") else "any"
        assert f"-py3-none-{platform}" in wheel.name


def test_every_distribution_carries_its_licence(from_wheels):
    distributions = installed(from_wheels)
    assert len(distributions) == 1 + len(PLUGINS)
    for each in distributions:
        assert each.metadata["License-Expression"] == "Apache-2.0"
        assert each.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()


def test_a_git_url_gives_every_distribution(from_git):
    assert len(installed(from_git)) == 1 + len(PLUGINS)


def test_wheels_hold_every_module_and_say_that_they_are_typed(from_wheels, repository):
    for name in PLUGINS:
        (source,) = repository.glob(f"plugins/{name}/src/*")
        for path in source / "py.typed", *source.rglob("*.py"):
            assert (site_packages(from_wheels) / path.relative_to(source.parent)).exists()


def test_no_wheel_asks_for_triton_or_for_more_of_torch_than_a_lower_bound(from_wheels):
    asked = [
        (distribution.name, str(requirement))
        for distribution in installed(from_wheels)
        for requirement in map(Requirement, distribution.requires or [])
        if re.search("torch|triton", requirement.name, re.IGNORECASE)
    ]
    assert dict(asked)["core"] == 'torch>=2.1; extra == "torch"'
    assert [wanted for name, wanted in asked if name != "core"] == ["torch>=2.1"] * len(PLUGINS)


@pytest.mark.parametrize("version", ["2.1.0+vendor", "2.7.0a0+git1234567"])
def test_installing_leaves_a_vendors_torch_and_triton_alone(from_wheels, wheels, tmp_path, version):
    for name, own in ("torch", version), ("triton", "0.1+vendor"):
        (folder := tmp_path / f"{name}-{own}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {own}\n")
    # Without an index, pip fails if it wants anything but what is there.
    said = pip(from_wheels, "install", "--dry-run", "--no-index", *wheels, PYTHONPATH=str(tmp_path))
    assert re.search(rf"already satisfied: torch\W.*\({re.escape(version)}\)", said)


ASK_FOR_EACH_DEVICE = """
import json, sys
from core import LLM
from core.errors import BackendError

errors = {}
for device in sys.argv[2:]:
    try:
        LLM(sys.argv[1], device=device)
    except BackendError as error:
        errors[device] = str(error)
print(json.dumps(errors))
"""
# For a GPU, the build of torch or else the driver's files, as this machine's torch has it.
MISSING = {
    "cuda": "its CUDA build|no /dev/nvidia",
    "rocm": "its ROCm build|no /dev/kfd",
    "xpu": "its XPU build|no /dev/dri",
    "hpu": "no Gaudi card",
    "neuron": "no /dev/neuron",
}


def test_a_device_without_its_hardware_says_what_is_missing(from_wheels):
    devices = {
        name
        for distribution in installed(from_wheels)
        for name in distribution.entry_points.select(group="core.backends").names
    }
    assert devices == set(PLUGINS) - {"gpu-kernels"}
    devices.remove("cpu")
    command = from_wheels / "venv/bin/python", "-c", ASK_FOR_EACH_DEVICE, SMOLLM, *devices
    errors = json.loads(run(*command, cwd=from_wheels))
    assert set(errors) == devices
    for device, error in errors.items():
        assert re.search(f"The {device} plugin .* cannot run here: .*({MISSING[device]})", error)


@pytest.mark.parametrize("installation", ["from_wheels", "from_git"])
def test_the_readmes_example_runs(request, installation):
    folder = request.getfixturevalue(installation)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (folder / "example.py").write_text(f"{example}\nimport core; print(core.__file__)")
    text = run(folder / "venv/bin/python", "example.py", cwd=folder)
    assert "Paris" in text
    assert str(folder / "venv") in text.splitlines()[-1]


def test_doctor_sees_a_checkout_shadow_an_installed_core(from_wheels, repository):
    found = json.loads(run(from_wheels / "venv/bin/core", "doctor", "--json", cwd=repository))
    assert [shadow["found"] for shadow in found["shadows"]] == [str(repository / "core")]


def test_a_generated_plugin_installs_conforms_and_generates(from_git):
    tools = from_git / "venv/bin"
    run(tools / "core", "new-plugin", "acme", cwd=from_git)
    pip(from_git, "install", "./core-plugin-acme")
    try:
        some = "-k", "generator or rms_norm"  # Its parts are the defaults, which others test.
        said = run(tools / "python", "-m", "pytest", *some, cwd=from_git / "core-plugin-acme")
        assert " passed" in said
        flags = ["--device", "acme", "--temperature", "0", "--max-tokens", "3"]
        text = run(tools / "core", "generate", SMOLLM, "A B C D E F G H", *flags, cwd=from_git)
        assert text == "A B C D E F G H I J K\n"
    finally:
        pip(from_git, "uninstall", "-y", "core-plugin-acme")
