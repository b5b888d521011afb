"""Converts each API's reasoning settings to chat template variables."""

from trunkline.server.apis.schemas import JsonObject

# The largest token budget of each effort level. A larger budget is "high".
_MAX_BUDGET_BY_EFFORT = {"none": 0, "low": 1024, "medium": 8192}


def convert_budget_to_effort(token_budget: int) -> str:
    """Return the effort level for `token_budget`. Chat templates accept a level, but no number of tokens."""
    return next((effort for effort, maximum in _MAX_BUDGET_BY_EFFORT.items() if token_budget <= maximum), "high")


def get_reasoning_template_kwargs(effort: str | None) -> JsonObject:
    """Map `effort` to the chat template variables `enable_thinking` and `reasoning_effort`."""
    if effort is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"enable_thinking": True, "reasoning_effort": effort}
