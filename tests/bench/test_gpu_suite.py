import json
import os
import subprocess
import sys

from bench.gpu import HEADLINE_STAGES, STAGES
from bench.plots import draw_report

WEB_STACK = ("fastapi", "starlette", "pydantic", "uvicorn", "aiohttp", "openai", "matplotlib", "llguidance")


def test_the_small_gpu_suite_passes_without_the_web_stack(tmp_path, pytestconfig):
    # A module entered as None cannot be imported, in this process or those that it starts.
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({WEB_STACK}))\n")
    output = tmp_path / "gate.json"
    command = [
        sys.executable,
        "-m",
        "bench.gpu",
        "--small",
        "--stages",
        "all",
        "--timeout-scale",
        "4",
        "--output",
        output,
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(output.read_text())
    assert [row["stage"] for row in report["stages"]] == list(STAGES)
    assert all(report[name] for name in ("device", "kernels", "engine", "targets", "tiers", "steps", "peer", "host"))
    assert draw_report(output).stat().st_size > 0


def test_the_headline_stages_come_first_and_time_out_within_five_minutes():
    assert tuple(STAGES)[: len(HEADLINE_STAGES)] == HEADLINE_STAGES
    assert sum(STAGES[stage].timeout for stage in HEADLINE_STAGES) <= 300
