import os
import subprocess
import sys


def test_triton_kernels_compile_cleanly_for_ampere_and_hopper(pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "bench.compile_check", "--quick"]
    result = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(word in result.stdout for word in ("sm_80", "sm_90", "attention", "write_kv", " 0 with problems"))
