"""What the build asks of the machine that it runs on."""

import os
import site
import subprocess
import sys
import sysconfig
from pathlib import Path


class BuildError(Exception):
    """The build cannot go on. The message tells the user what to do."""


def output_of(*command: str) -> str:
    """Empty if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def package_folders() -> list[Path]:
    """Those of the build, then the user's own, which build isolation hides from imports but leaves readable."""
    own = [sysconfig.get_path("platlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders = [Path(folder) for folder in (*sys.path, *own)]
    # uv and build run this in an environment of their own, where only PATH still leads to the user's.
    for programs in map(Path, os.get_exec_path()):
        folders += programs.parent.glob("lib/python3*/site-packages")
        folders += [root / "Lib/site-packages" for root in (programs.parent, programs)]  # a venv and conda, on Windows
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]


def job_options() -> list[str]:
    """For `cmake --build`. Left alone, Ninja counts the cores that this process may use."""
    wanted = os.environ.get("MAX_JOBS")
    if wanted and not (wanted.isdecimal() and int(wanted) > 0):
        raise BuildError(f"MAX_JOBS must be a positive integer, but is {wanted!r}.")
    return ["--parallel", wanted] if wanted else []
