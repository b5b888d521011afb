"""Which steps are captured and replayed. A stand-in for the capture runs on the CPU, and kernels are only recorded."""

import pytest

from testing.random_models import make_greedy_params, make_random_prompt
from testing.speculation import fix_step_costs
from tests.engine_helpers import make_tiny_engine
from trunkline.kernels.triton.ops import TritonOps
from trunkline.worker import cuda_graphs


class Recorder:
    def __init__(self):
        self.capture_count = self.replay_count = self.eager_launch_count = 0
        self.tiles = set()
        self._is_replaying = False

    def capture_graph(self, run, memory_pool):
        def replay_graph():
            self.replay_count, self._is_replaying = self.replay_count + 1, True
            run()
            self._is_replaying = False

        self.capture_count += 1
        return replay_graph

    def record_launch(self, launch):
        if "VOCAB" in launch.constants:
            launch.arguments[-1].zero_()
        elif "TILE" in launch.constants:
            self.tiles.add(launch.constants["TILE"])
            self.eager_launch_count += not self._is_replaying


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(cuda_graphs, "_create_memory_pool", lambda device: "pool")
    monkeypatch.setattr(cuda_graphs, "capture_graph", recorder.capture_graph)
    monkeypatch.setattr(TritonOps, "submit_launch", lambda ops, launch: recorder.record_launch(launch))
    return recorder


@pytest.fixture
def engine(tiny_model, recorder):
    options = {"graphs": True, "max_num_seqs": 16, "max_num_batched_tokens": 512, "speculative_method": "none"}
    return make_tiny_engine(tiny_model[0], kernels="triton", **options)


def test_decoding_replays_graphs_from_startup_and_launches_no_empty_tile(engine, recorder):
    recorder.__init__()
    for count in (1, 3, 16):
        engine.generate([[token] for token in range(count)], make_greedy_params(4), cache_salt=str(count))
    assert (recorder.capture_count, recorder.eager_launch_count, recorder.tiles) == (0, 0, {16})
    assert recorder.replay_count == 12


def test_a_turn_of_more_rows_than_sequences_is_captured_once_and_then_replayed(engine, recorder):
    history = make_random_prompt(320)
    engine.generate(history + make_random_prompt(1, seed=9), make_greedy_params(1))
    recorder.__init__()
    engine.generate(history + make_random_prompt(128, seed=1), make_greedy_params(1))
    assert (recorder.capture_count, recorder.replay_count) == (1, 0)
    recorder.__init__()
    [result] = engine.generate(history + make_random_prompt(123, seed=2), make_greedy_params(1))
    assert result.cached_tokens >= len(history)
    assert (recorder.capture_count, recorder.replay_count, recorder.eager_launch_count) == (0, 1, 0)


def test_the_least_recently_used_graphs_are_dropped(engine, recorder, monkeypatch):
    replays = engine.core.runner._graph_runner._replays
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", limit := len(replays))
    for length in (40, 100, 200, 400):
        engine.generate(make_random_prompt(length, seed=length), make_greedy_params(2))
    recorder.__init__()
    engine.generate([1], make_greedy_params(2))
    assert len(replays) == limit and (recorder.capture_count, recorder.replay_count) == (0, 2)


def test_steps_with_drafts_replay_graphs_even_with_more_rows_than_sequences(tiny_model, recorder):
    engine = fix_step_costs(make_tiny_engine(tiny_model[0], kernels="triton", graphs=True, max_num_seqs=1))
    # The recorder samples only zeros, so every draft is accepted.
    engine.generate([0] * 30, make_greedy_params(100))
    recorder.__init__()
    engine.generate([0] * 30, make_greedy_params(100), cache_salt="second")
    assert (recorder.capture_count, recorder.eager_launch_count) == (0, 0)
    assert recorder.replay_count < 10
