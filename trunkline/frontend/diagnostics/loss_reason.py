"""Decides why previously cached tokens were recomputed, from the facts that the engine reports."""

from trunkline.protocol.cache_control import CacheReport, MissReason


def determine_loss_reason(report: CacheReport) -> MissReason | None:
    """Return the reason for `report.lost_tokens`, or `None` if no tokens were lost."""
    if not report.lost_tokens:
        return None
    facts = report.loss_facts
    reason: MissReason
    if facts.restore_failure:
        # The offload tiers are searched after the device, so their outcome is the final one.
        reason = facts.restore_failure
    elif facts.removal_cause:
        # An evicted block may have stayed in an offload tier until it expired.
        reason = "expired" if facts.removal_cause == "evicted" and facts.is_past_max_age else facts.removal_cause
    else:
        # The blocks are cached, but the sliding window or recurrent state at their end is not.
        reason = "evicted" if facts.had_state else "no_state"
    return "expired" if reason == "evicted" and facts.has_expired_lease else reason
