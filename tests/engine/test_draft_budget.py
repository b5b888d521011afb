"""The budget on simulated devices, whose step times it knows only by measurement."""

import random

import pytest

from trunkline.engine.speculation.budget import select_draft_lengths
from trunkline.engine.speculation.step_cost import StepCostModel

DEVICES = {
    "idle": lambda rows: 1 + rows / 1000,
    "roofline": lambda rows: max(1, rows / 6),
    "saturated": lambda rows: rows,
}


def simulate_speedup(model, get_seconds, sequence_count, acceptance, max_length=15, step_count=600):
    """Return the expected speedup over plain steps, when times have noise and occasional pauses."""
    probabilities = [[acceptance**length for length in range(1, max_length + 1)]] * sequence_count
    tokens = seconds = 0
    for _ in range(step_count):
        costs = model.estimate_costs(sequence_count, 0, max_length * sequence_count)
        lengths = select_draft_lengths(probabilities, costs)
        step_seconds = get_seconds(sequence_count + sum(lengths))
        noise = 20 if random.random() < 0.02 else random.uniform(0.97, 1.03)
        model.record_step(sequence_count, 0, sum(lengths), step_seconds * noise)
        tokens += sequence_count + sum(sum(probabilities[0][:length]) for length in lengths)
        seconds += step_seconds
    return tokens / seconds / (sequence_count / get_seconds(sequence_count))


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sequence_count", [1, 4, 24])
def test_the_budget_is_never_slower_and_nears_the_best_fixed_length(device_type, device, sequence_count):
    get_seconds = DEVICES[device]
    for acceptance in (0.1, 0.6, 0.95):
        model = StepCostModel(device_type, overlap=False)
        simulate_speedup(model, get_seconds, sequence_count, acceptance, step_count=200)
        best_speedup = max(
            sum(acceptance**index for index in range(length + 1))
            * get_seconds(sequence_count)
            / get_seconds(sequence_count * (length + 1))
            for length in range(16)
        )
        speedup = simulate_speedup(model, get_seconds, sequence_count, acceptance)
        assert speedup > max(0.97, 0.75 * best_speedup), (acceptance, speedup, best_speedup)


def test_drafts_return_after_a_period_of_slow_measurements():
    model = StepCostModel("cpu", overlap=False)
    simulate_speedup(model, DEVICES["saturated"], 1, 0.7)
    assert simulate_speedup(model, DEVICES["idle"], 1, 0.7, step_count=2000) > 1.5
