"""What the build makes of each machine: CUDA or not, which nvcc, which cards, and when it stops."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from build_support.cuda import choose_cuda_build, cuda_requirements
from build_support.system import BuildError, job_options
from build_support.torch_root import find_torch
from support.machine import bare_machine

ROOT = Path(__file__).parents[2]
TOOLKIT = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]"
ALL_CARDS = "75-real;80-real;86-real;90a-real;100-real;120-real;120-virtual"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    return bare_machine(tmp_path, monkeypatch)


def assert_refused(*phrases):
    with pytest.raises(BuildError) as caught:
        choose_cuda_build()
    for phrase in (*phrases, "TORCH_CDIST_SAFE_CUDA=0"):
        assert phrase in str(caught.value)


def assert_cpu_only():
    assert (cuda_requirements(fetches_torch=False), choose_cuda_build()) == ([], None)


def test_no_gpu_and_no_nvcc(machine):
    assert_cpu_only()


def test_no_gpu_and_an_old_nvcc(machine):
    machine.add_nvcc("11.8")
    assert_cpu_only()


def test_only_cards_that_are_too_old(machine):
    machine.add_cards("6.1", "7.0", driver="12.4")
    machine.add_nvcc("12.4")
    assert_cpu_only()


def test_the_switch_for_a_cpu_build(machine, monkeypatch):
    machine.add_cards("8.6")
    monkeypatch.setenv("TORCH_CDIST_SAFE_CUDA", "0")
    assert_cpu_only()


@pytest.mark.parametrize("label", ["CUDA Version", "CUDA UMD Version"])
def test_a_gpu_and_only_pip(machine, label):
    machine.add_cards("8.9", "6.1", "8.9", driver="13.1", label=label)
    assert cuda_requirements(fetches_torch=False) == [f"{TOOLKIT}>=13,<13.2"]
    assert cuda_requirements(fetches_torch=True) == [f"{TOOLKIT}==13.*"]
    nvcc = machine.add_pypi_nvcc()
    build = choose_cuda_build()
    assert (build.nvcc.path, build.cmake_architectures) == (nvcc, "89-real")
    assert cuda_requirements(fetches_torch=False) == []


def test_cuda_is_required_where_no_gpu_is_visible(machine, monkeypatch):
    monkeypatch.setenv("TORCH_CDIST_SAFE_CUDA", "1")
    assert cuda_requirements(fetches_torch=False) == [f"{TOOLKIT}==13.*"]
    assert_refused("were asked for", f'pip install "{TOOLKIT}==13.*"')


def test_a_gpu_where_nothing_was_fetched(machine):
    machine.add_cards("8.6")
    assert_refused("has a GPU", f'pip install "{TOOLKIT}==13.*"')


def test_a_driver_for_cuda_12_cannot_use_pypi(machine):
    machine.add_cards("8.6", driver="12.4")
    assert cuda_requirements(fetches_torch=False) == []
    assert_refused("only CUDA 12.4", "580", "cuda-version=12.4")


def test_a_driver_for_cuda_11_is_told_only_to_update(machine):
    machine.add_cards("8.6", driver="11.8")
    with pytest.raises(BuildError, match="Update the driver") as caught:
        choose_cuda_build()
    assert "conda" not in str(caught.value)


def test_a_driver_too_old_to_name_its_cards(machine, monkeypatch):
    machine.add_cards('Field "compute_cap" is not a valid field to query.', driver="11.4")
    assert_refused("only CUDA 11.4", "Update the driver")
    machine.add_nvcc("13.0")
    assert_refused("only CUDA 11.4")
    monkeypatch.setenv("TORCH_CDIST_SAFE_CUDA", "0")
    assert_cpu_only()


def test_an_nvcc_that_is_too_new_for_the_driver(machine):
    machine.add_cards("8.6", driver="12.4")
    assert_refused(f"{machine.add_nvcc('13.0')} is CUDA 13.0, but the driver supports only CUDA 12.4")
    # A newer minor version is no obstacle.
    usable = machine.add_nvcc("12.9", machine.root / "usr/local/cuda/bin")
    assert choose_cuda_build().nvcc.path == usable


@pytest.mark.parametrize(("card", "version", "fault"), [("8.6", "11.8", "need 12.0"), ("12.0", "12.4", "needs 12.8")])
def test_an_nvcc_that_is_too_old_gives_way_to_pypi(machine, card, version, fault):
    machine.add_cards(card)
    machine.add_nvcc(version)
    assert_refused(fault)
    assert cuda_requirements(fetches_torch=False) == [f"{TOOLKIT}>=13,<13.1"]
    nvcc = machine.add_pypi_nvcc()
    assert choose_cuda_build().nvcc.path == nvcc


def test_order_of_the_places_for_nvcc(machine, monkeypatch):
    assert machine.add_pypi_nvcc() == choose_cuda_build().nvcc.path
    assert machine.add_nvcc("12.9", machine.root / "usr/local/cuda/bin") == choose_cuda_build().nvcc.path
    assert machine.add_nvcc("12.9") == choose_cuda_build().nvcc.path
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "home"))
    assert machine.add_nvcc("12.9", machine.root / "home/bin") == choose_cuda_build().nvcc.path
    monkeypatch.setenv("CUDACXX", str(machine.root / "named/nvcc"))
    assert machine.add_nvcc("12.9", machine.root / "named") == choose_cuda_build().nvcc.path


def test_a_named_nvcc_is_never_replaced(machine, monkeypatch):
    machine.add_cards("8.6")
    monkeypatch.setenv("CUDACXX", str(machine.add_nvcc("11.8", machine.root / "named")))
    assert cuda_requirements(fetches_torch=False) == []
    machine.add_nvcc("13.0")
    assert_refused("is CUDA 11.8", "Unset CUDACXX")


@pytest.mark.parametrize(
    ("version", "cards", "expected"),
    [
        ("13.0", (), ALL_CARDS),
        ("12.9", (), ALL_CARDS),
        ("12.4", (), "75-real;80-real;86-real;90a-real;90-virtual"),
        ("12.4", ("8.7",), "87-real"),
        ("13.0", ("12.0", "9.0"), "90a-real;120-real"),
        ("13.0", ("10.7",), "103-real;103-virtual"),
    ],
)
def test_targets_without_a_list(machine, version, cards, expected):
    machine.add_cards(*cards)
    machine.add_nvcc(version)
    assert choose_cuda_build().cmake_architectures == expected


def test_all_cards_on_arm_include_the_jetsons(machine, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    machine.add_nvcc("13.0")
    assert set(choose_cuda_build().cmake_architectures.split(";")) == {*ALL_CARDS.split(";"), "87-real", "110-real"}


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("All", ALL_CARDS),
        ("Ampere+Tegra", "87-real"),
        ("Ampere;Ampere+Tegra", "80-real;86-real;86-virtual;87-real"),
        ("Pascal Volta+Tegra Hopper", "90a-real;90-virtual"),
        ("Blackwell+Tegra", "110-real"),
        ("6.1 7.0+PTX;9.0a; 12.0f+PTX;9.0", "90a-real;120-real;120-virtual"),
    ],
)
def test_targets_of_a_list(machine, monkeypatch, arch_list, expected):
    machine.add_cards("7.5")
    machine.add_nvcc("13.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    assert choose_cuda_build().cmake_architectures == expected


def test_a_listed_card_that_nvcc_does_not_know(machine, monkeypatch):
    machine.add_nvcc("12.4")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6;12.0")
    assert_refused("does not know 12.0", "leave only the cards that you need")


def test_a_list_that_is_meant_for_other_packages_does_not_stop_a_cpu_build(machine, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1;Common")
    assert_cpu_only()


@pytest.mark.parametrize(
    ("name", "value", "reader"),
    [
        ("TORCH_CDIST_SAFE_CUDA", "yes", choose_cuda_build),
        ("TORCH_CUDA_ARCH_LIST", "sm_86", choose_cuda_build),
        ("TORCH_CUDA_ARCH_LIST", "6.1;7.0", choose_cuda_build),
        ("CUDACXX", "no-such-nvcc", choose_cuda_build),
        ("TORCH_CDIST_SAFE_TORCH", "no-such-torch", find_torch),
        ("MAX_JOBS", "0", job_options),
        ("MAX_JOBS", "many", job_options),
    ],
)
def test_a_bad_variable_is_named_with_its_value(machine, monkeypatch, name, value, reader):
    machine.add_nvcc("13.0")
    monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=f"{name} .*{re.escape(repr(value))}"):
        reader()


@pytest.mark.parametrize("packages", ["lib/python3.12/site-packages", "Lib/site-packages", "bin/Lib/site-packages"])
def test_torch_is_found_through_path_if_it_is_new_enough(machine, packages):
    headers = machine.root / packages / "torch/include/torch/csrc/stable"
    headers.mkdir(parents=True)
    assert find_torch() is None
    (headers / "device.h").touch()
    assert find_torch().samefile(machine.root / packages / "torch")


def test_a_refusal_fails_the_build_without_a_traceback(machine, monkeypatch):
    machine.add_cards("8.6", driver="12.4")
    monkeypatch.setenv("CUDACXX", str(machine.add_nvcc("13.0")))
    command = [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"]
    for name in ("setup.py", "build_support"):
        (machine.root / name).symlink_to(ROOT / name)
    (machine.root / "setup.cfg").write_text("[options]\npy_modules =\npackages = build_support\n")
    result = subprocess.run(command, cwd=machine.root, capture_output=True, text=True)
    assert result.returncode == 1
    assert "the driver supports only CUDA 12.4" in result.stderr and "Traceback" not in result.stderr
