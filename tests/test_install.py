"""What `make install` asks for can be had together with the published wheels' own requirements.

uv resolves it against the configured index. It fetches the wheels' metadata, and installs nothing.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from support import ROOT

pytestmark = pytest.mark.install

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
LINUX = "x86_64-manylinux_2_35"


def requirements_of(extras):
    found = []
    for line in (line for extra in extras for line in EXTRAS[extra]):
        requirement = Requirement(line)
        found += requirements_of(requirement.extras) if requirement.name == PROJECT["name"] else [line]
    return found


def asked_by_make(folder, extras="dev", gpu=False):
    """The requirements of the Makefile's own pip command, on a machine with or without nvidia-smi."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    if gpu:
        (folder / "nvidia-smi").touch(mode=0o755)
    command = [shutil.which("make"), "--dry-run", "install", f"EXTRAS={extras}"]
    recipe = subprocess.check_output(command, cwd=folder, env={"PATH": str(folder)}, text=True)
    torch, project = re.search(r"pip install --quiet (.+) -e (.+)", recipe).groups()
    return [*shlex.split(torch), *PROJECT["dependencies"], *requirements_of(project.strip('".[]').split(","))]


def resolve(requirements, *options):
    """The chosen versions, by name."""
    pytest.importorskip("uv")
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-header", "--no-annotate"]
    command += ["--python-platform", LINUX, "--only-binary", ":all:", *options]
    done = subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)
    if done.returncode:
        raise LookupError(" ".join(done.stderr.split()))
    return dict(line.split("==") for line in done.stdout.splitlines())


@pytest.mark.parametrize("gpu", [False, True], ids=["no nvidia-smi", "nvidia-smi"])
@pytest.mark.parametrize("extras", [*EXTRAS, "vllm,liger", "dev,vllm"])
def test_every_install_resolves_with_the_cuda_wheel(tmp_path, extras, gpu):
    chosen = resolve(asked_by_make(tmp_path, extras, gpu))
    assert any(name.startswith("nvidia-") for name in chosen)
    assert (chosen["torch"] == "2.13.0") == (not gpu and "vllm" not in extras)


def test_the_default_install_resolves_with_the_installed_wheel(tmp_path):
    """That is the CPU build where the tests have one. Not every index carries it, so its own metadata is read."""
    asked = asked_by_make(tmp_path)
    for requirement in map(Requirement, asked):
        assert requirement.name != "torch" or metadata.version("torch") in requirement.specifier
    needs = [line for line in metadata.requires("torch") if "extra ==" not in line]
    (tmp_path / "excluded.txt").write_text("torch")
    chosen = resolve(asked + needs, "--excludes", str(tmp_path / "excluded.txt"))
    assert "triton" in chosen and "torch" not in chosen


def test_installing_the_test_tools_after_vllm_keeps_its_torch(tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/vllm").touch()
    assert resolve(asked_by_make(tmp_path) + EXTRAS["vllm"])["torch"] != "2.13.0"


@pytest.mark.parametrize(
    ("extras", "bound", "reason"),
    [("dev", "triton>=3.8", r"depends on triton.*==3\.7\.1"), ("vllm", "torch==2.13.0", r"depends on torch==2\.14")],
)
def test_a_bound_that_a_wheel_contradicts_is_caught(tmp_path, extras, bound, reason):
    with pytest.raises(LookupError, match=reason):
        resolve([*asked_by_make(tmp_path, extras), bound])
