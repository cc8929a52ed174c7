"""A machine with a GPU often has no package index, so the suite must run there with what it has."""

import subprocess
import sys
from pathlib import Path

from support.packages import OPTIONAL_MODULES

WITHOUT_THEM = f"""
import os, sys, pytest
os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "test_kmeans and cpu"]))
"""


def test_every_file_loads_without_them_and_an_example_skips():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THEM], cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " skipped" in done.stdout and " passed" not in done.stdout
