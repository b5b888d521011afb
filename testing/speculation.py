"""Makes speculation deterministic, and supplies drafts of a known quality."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any
from unittest.mock import patch

import numpy as np

from testing.random_models import VOCAB_SIZE
from trunkline import Engine
from trunkline.api import Result
from trunkline.engine.speculation.step_cost import StepCostModel


class FixedCostModel(StepCostModel):
    """Up to `free_rows` draft rows are almost free and more are prohibitive, regardless of any measured time."""

    def __init__(self, free_rows: int = 1024) -> None:
        super().__init__("cpu", overlap=False)
        self._free_rows = free_rows

    def estimate_costs(self, sequence_count: int, context_tokens: int, max_draft_rows: int) -> np.ndarray:
        draft_rows = np.arange(1, max_draft_rows + 1)
        return 1 + np.where(draft_rows <= self._free_rows, 0.002, 1) * draft_rows

    def record_step(self, sequence_count: int, context_tokens: int, draft_rows: int, seconds: float | None) -> None:
        pass


def fix_step_costs(engine: Engine) -> Engine:
    assert engine.core.speculator
    engine.core.speculator.cost_model = FixedCostModel()
    return engine


def generate_with_predictions(
    engine: Engine, expected: list[Result], params: Any, error_rates: Sequence[float] = (0, 0.15, 0.4)
) -> list[Result]:
    """Run the prompts of `expected` with their outputs as predictions, in which `error_rates` of tokens are wrong."""
    rng, add_request = random.Random(0), engine.core.add_request
    predictions = (
        [rng.randrange(VOCAB_SIZE) if rng.random() < error_rate else token for token in result.token_ids]
        for result, error_rate in zip(expected, cycle(error_rates))
    )
    with patch.object(
        engine.core, "add_request", lambda request: add_request(replace(request, prediction=next(predictions)))
    ):
        return engine.generate([result.prompt_token_ids for result in expected], params)


def count_draft_tokens(engine: Engine) -> tuple[int, int]:
    """Return the numbers of accepted and of rejected draft tokens."""
    stats = engine.cache_stats()["speculation"]
    return stats["accepted_tokens"], stats["draft_tokens"] - stats["accepted_tokens"]
