"""Schemathesis fuzzing against the server's OpenAPI schema."""

import os
from collections import Counter
from contextlib import suppress

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from schemathesis.core.control import SkipTest

from tests.server.harness import KEYS, MODEL, run_server, wait_until

EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLES", "4"))


@pytest.fixture(scope="module")
def server(model_directory):
    with run_server(model_directory, max_model_len=192) as server:
        yield server
        wait_until(server.is_idle)


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_request_causes_a_server_error(server, mode):
    operations = [result.ok() for result in schemathesis.openapi.from_dict(server.app.openapi()).get_all_operations()]
    assert len(operations) > 25
    request_counts = Counter()
    for operation in operations:

        @settings(
            max_examples=EXAMPLE_COUNT,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send_case(case):
            # With any other model name, the request would be rejected before most fields are processed.
            for part in (case.body, case.path_parameters):
                if isinstance(part, dict) and "model" in part:
                    part["model"] = MODEL
            case.call_and_validate(
                base_url=server.url, headers={"x-api-key": KEYS[0]}, checks=[not_a_server_error], timeout=120
            )
            request_counts[case.operation.label] += 1

        # Some routes have no invalid case. The assertion below fails if any other route is skipped.
        with suppress(Unsatisfiable, SkipTest):
            send_case()
    # A route with a body always has invalid cases.
    is_positive = mode == schemathesis.GenerationMode.POSITIVE
    expected_labels = {operation.label for operation in operations if is_positive or len(operation.body)}
    assert len(expected_labels) > 10
    assert expected_labels - request_counts.keys() == set()
