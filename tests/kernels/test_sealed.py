import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxvessel_kernels


def test_kernels_load_where_nothing_but_the_temporary_folder_can_be_written(tmp_path):
    # Permissions do not bind root, so the folders are mounted read-only instead.
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("needs root, for a mount namespace")
    (home := tmp_path / "home").mkdir()
    seal = 'for d in "$1" "$2"; do mount --bind -o ro "$d" "$d"; done; shift 2; exec "$@"'
    folders = [home, Path(jaxvessel_kernels.__file__).parent]
    python = [sys.executable, "-c", "import jaxvessel_kernels.enlarge"]
    environment = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": tmp_path}
    command = ["unshare", "-m", "sh", "-ec", seal, "seal", *folders, *python]
    subprocess.run(command, env=environment, check=True)
    assert list(tmp_path.iterdir()) == [home]
