import os
import subprocess
import sys

from jaxvessel.fundus.demo import sample_photograph

_SEGMENT = """
import sys
from jaxvessel import segment_archive
from jaxvessel_kernels.disk_cache import is_cached

segment_archive([sys.argv[1]], sys.argv[2])
print(is_cached("enlarge"), "flax" in sys.modules)
"""


def test_a_run_in_int8_caches_its_kernels_and_does_without_flax(tmp_path):
    command = [sys.executable, "-c", _SEGMENT, sample_photograph(), tmp_path / "out"]
    assert subprocess.check_output(command, text=True).split() == ["True", "False"]


def test_the_child_compiles_what_a_run_would(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-m", "jaxvessel.fundus.warm_up"], env=env, check=True)

    def compiled():
        modules = "enlarge", "deflate_runs", "integer.cpu", "contrast.cpu"
        return [sorted(tmp_path.rglob(f"{module}-*.kernel")) for module in modules]

    ahead = compiled()
    command = [sys.executable, "-c", _SEGMENT, sample_photograph(), tmp_path / "out"]
    subprocess.run(command, env=env, check=True)
    assert all(ahead) and compiled() == ahead
