"""A grammar can carry the text that the prompt has already supplied, in a Lark comment on its first line."""

import json

_PREFILL_COMMENT = "// prefill: "


def attach_prefill(grammar: str, prefill: str) -> str:
    return f"{_PREFILL_COMMENT}{json.dumps(prefill)}\n{grammar}" if prefill else grammar


def get_prefill(grammar: str) -> str:
    if not grammar.startswith(_PREFILL_COMMENT):
        return ""
    return json.loads(grammar[len(_PREFILL_COMMENT) : grammar.index("\n")])
