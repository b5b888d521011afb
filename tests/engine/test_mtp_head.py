"""The MTP head's drafts equal those of a plain implementation that uses transformers' layer and no cache."""

import pytest
import torch

from testing.mtp_reference import save_model_with_head
from testing.random_models import make_greedy_params, make_random_prompt, save_family
from testing.speculation import count_draft_tokens, fix_step_costs, generate_with_predictions
from tests.engine_helpers import assert_engine_idle, assert_matches_oracle, make_poisoned_engine, make_tiny_engine
from trunkline.errors import StartupError

PROMPTS = [make_random_prompt(81, seed) for seed in range(2)]


def record_head_drafts(engine):
    """Return a list that receives the tokens before each of the head's drafts, the draft, and its last logits."""
    runner, drafts = engine.core.runner, []
    draft_tokens = runner.mtp_drafter.draft_tokens

    def draft_and_record(chunks, lengths):
        results = draft_tokens(chunks, lengths)
        for row, (chunk, draft) in enumerate(zip(chunks, results, strict=True)):
            logits = runner._logits[row].clone() if len(draft) == lengths[0] else None
            drafts.append((engine.core.scheduler.running[chunk.sequence_id].tokens.tolist(), draft, logits))
        return results

    runner.mtp_drafter.draft_tokens = draft_and_record
    return drafts


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("qwen3_5", {"max_num_batched_tokens": 48}, 1e-3),
        ("qwen3_5_moe", {"overlap": True, "graphs": True}, 1e-3),
        ("qwen3_5", {"kv_cache_type": "q8"}, 0.15),
    ],
    ids=str,
)
def test_drafts_match_the_reference_after_cache_hits_and_rejections(tmp_path, family, options, tolerance):
    model, head = save_model_with_head(tmp_path, family)
    params = make_greedy_params(40)
    expected = make_tiny_engine(tmp_path, speculative_method="none").generate(PROMPTS, params)
    engine = fix_step_costs(make_poisoned_engine(tmp_path, speculative_method="mtp", **options))
    drafts = record_head_drafts(engine)
    engine.generate(PROMPTS, make_greedy_params(1))
    results = generate_with_predictions(engine, expected, params, [0.15, 1])
    assert all(result.cached_tokens == 64 for result in results) and min(count_draft_tokens(engine)) > 10
    assert_engine_idle(engine)
    for result in results if "kv_cache_type" not in options else ():
        assert_matches_oracle(model, result)

    assert {len(draft) for _, draft, _ in drafts} == {1, 2, 3} and len(drafts) > 30
    for tokens, draft, last_logits in drafts[::3]:
        logits = head.compute_draft_logits(model, tokens, draft)
        assert (logits.amax(1) - logits[range(len(draft)), draft]).max() <= tolerance
        if last_logits is not None:
            torch.testing.assert_close(last_logits, logits[-1], atol=tolerance, rtol=0)


def test_blocks_restored_from_disk_hold_verified_state_and_the_heads_kv(tmp_path):
    model, head = save_model_with_head(tmp_path, "qwen3_5")
    options = {"speculative_method": "mtp", "cache_dir": str(tmp_path / "cache")}
    first_engine = fix_step_costs(make_poisoned_engine(tmp_path, **options))
    [turn] = first_engine.generate(PROMPTS[0], make_greedy_params(20))
    assert count_draft_tokens(first_engine)[1] > 20
    first_engine.core.offload_manager.drain_queues()

    engine = fix_step_costs(make_poisoned_engine(tmp_path, **options))
    drafts = record_head_drafts(engine)
    [result] = engine.generate(turn.prompt_token_ids + turn.token_ids, make_greedy_params(6))
    assert (result.cached_tokens, result.cache.tier) == (96, "disk")
    assert_matches_oracle(model, result)
    tokens, draft, logits = drafts[0]
    torch.testing.assert_close(logits, head.compute_draft_logits(model, tokens, draft)[-1], atol=1e-3, rtol=0)


def test_accepted_head_drafts_save_steps_and_change_no_output(tmp_path):
    # With three tokens, even a random head is often right.
    model, _ = save_model_with_head(tmp_path, "qwen3_5", vocab_size=3, pad_token_id=None)
    engine = fix_step_costs(make_poisoned_engine(tmp_path, speculative_method="mtp"))
    drafts = record_head_drafts(engine)
    [result] = engine.generate([0, 1, 2, 2, 1], make_greedy_params(60))
    assert_matches_oracle(model, result)
    all_tokens = result.prompt_token_ids + result.token_ids
    accepted_lengths = {len(tokens) for tokens, draft, _ in drafts if all_tokens[len(tokens)] == draft[0]}
    assert len(accepted_lengths) >= 3
    assert not any(len(tokens) - 1 in accepted_lengths for tokens, _, _ in drafts)


def test_a_checkpoint_without_a_head_is_rejected(tiny_model, tmp_path):
    with pytest.raises(StartupError, match="its model_type is llama"):
        make_tiny_engine(tiny_model[0], speculative_method="mtp")
    save_family(tmp_path, "qwen3_5", mtp_num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"missing mtp\."):
        make_tiny_engine(tmp_path, speculative_method="mtp")
