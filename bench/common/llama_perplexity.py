"""Runs llama.cpp's `llama-perplexity`, which scores the second half of each window of a text."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.common.report import Row

_LABELS = {"kl": r"Mean\s+KLD", "top_1": "Same top p", "perplexity": r"Mean PPL\(Q\)"}


def compare_with_base(
    command: str, text: str, window_tokens: int, window_count: int, variants: list[list[str]]
) -> Iterator[Row]:
    """Yield the divergence from the logits of `command` for each list of further arguments in `variants`."""
    with tempfile.TemporaryDirectory() as directory:
        (source := Path(directory, "text")).write_text(text, encoding="utf-8")
        settings = f"-c {window_tokens} --chunks {window_count} -fa on --no-escape -f {source}"
        arguments = shlex.split(f"{command} {settings} --kl-divergence-base {directory}/base")
        subprocess.run(arguments, check=True, capture_output=True)
        for variant in variants:
            log = subprocess.check_output(
                [*arguments, "--kl-divergence", *variant], stderr=subprocess.STDOUT, text=True
            )
            row = {key: float(re.findall(rf"{label}\s*:\s*([-\d.]+)", log)[-1]) for key, label in _LABELS.items()}
            yield row | {"top_1": row["top_1"] / 100}
