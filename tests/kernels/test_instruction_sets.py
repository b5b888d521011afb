import os
import subprocess
import sys

import pytest

from trunkline.kernels.cpu.target import HAS_AVX512


@pytest.mark.skipif(not HAS_AVX512, reason="without AVX-512, the other tests already cover the narrower vector width")
def test_cpu_kernels_pass_when_compiled_for_avx2(pytestconfig):
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels/test_against_reference.py", "-k", "cpu"]
    result = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout
