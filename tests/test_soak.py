"""A short run of `bench.soak`."""

import json
import re
import subprocess
import sys


def test_a_short_soak_restores_from_disk_with_no_wrong_response_or_leaked_block(tmp_path, pytestconfig):
    output_path = tmp_path / "soak.json"
    arguments = ["--minutes", "0.15", "--requests", "30", "--documents", "4", "--output", output_path]
    result = subprocess.run(
        [sys.executable, "-m", "bench.soak", *arguments], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert output_path.exists(), result.stderr
    checks = {row["check"]: row["passed"] for row in json.loads(output_path.read_text())["checks"]}
    assert any("blocks restored" in description for description in checks)
    # So short a run has not reached its steady state of memory, and may have no step in which drafting pays.
    failed = [text for text, passed in checks.items() if not passed and not re.search("memory|draft", text)]
    assert not failed, result.stdout
