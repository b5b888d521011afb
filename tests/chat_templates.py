"""Minimal chat templates that render tool calls and reasoning in the formats of the model families."""

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"


def _make_chatml_template(tool_calls, reasoning="", generation_prefix=""):
    return (
        "{% if tools %}<|im_start|>system\n" + _TOOLS + "<|im_end|>\n{% endif %}"
        "{% set last = namespace(user=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + reasoning + "{{ m.content }}"
        "{% if m.tool_calls %}" + tool_calls + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + generation_prefix + "{% endif %}"
    )


def _for_each_tool_call(body):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + body + "{% endfor %}"


_NEWLINE = "{{ '\\n' if m.content or not loop.first }}"
_HERMES = _for_each_tool_call(_NEWLINE + "<tool_call>\n{{ f | tojson }}\n</tool_call>")
_CHECK_ROLES_ALTERNATE = (
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Roles must alternate') }}{% endif %}"
)
_CHECK_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('Ids have nine characters') }}{% endif %}"

TEMPLATES = {
    "hermes": _make_chatml_template(_HERMES),
    # Reasoning before the last user message is dropped.
    "thinking": _make_chatml_template(
        _HERMES,
        "{% if m.reasoning_content and loop.index > last.user %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}",
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "llama": _make_chatml_template(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
        + _for_each_tool_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "mistral list": _make_chatml_template(
        "[TOOL_CALLS][" + _for_each_tool_call(_CHECK_SHORT_ID + "{{ f | tojson }}{{ ', ' if not loop.last }}") + "]",
        _CHECK_ROLES_ALTERNATE,
    ),
    "mistral": _make_chatml_template(
        _for_each_tool_call(_CHECK_SHORT_ID + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        _CHECK_ROLES_ALTERNATE,
    ),
    "qwen xml": _make_chatml_template(
        _for_each_tool_call(
            _NEWLINE + "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        )
    ),
}


def _raise_if(condition, reason):
    return "{% if " + condition + " %}{{ raise_exception('" + reason + "') }}{% endif %}"


_SPLIT_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
)
# Tool calls and tool results are not counted.
_CHECK_ALTERNATION = (
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}"
    + _raise_if("m.role != loop.cycle('user', 'assistant')", "Roles must alternate")
    + "{% endfor %}"
)
_ALTERNATING_TURNS = (
    "{% for m in turns %}"
    + _raise_if("m.role != loop.cycle('user', 'assistant')", "Roles must alternate")
    + "<start_of_turn>{{ m.role }}\n{{ system if loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)

# Each has the restrictions of one family's published template.
RESTRICTED_TEMPLATES = {
    "gemma 2": "{% set turns = messages %}" + _ALTERNATING_TURNS,
    "gemma 3": _SPLIT_SYSTEM + _ALTERNATING_TURNS,
    # Only a final user message has the system prompt, the tools move, and the text beside a tool call is dropped.
    "mistral nemo": _SPLIT_SYSTEM
    + _CHECK_ALTERNATION
    + "{% set users = turns | selectattr('role', 'eq', 'user') | list %}{% for m in turns %}{% if m.role == 'user' %}"
    "{% if tools and m == users[-1] %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "[INST]{{ system if loop.last }}{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS]["
    + _for_each_tool_call(_CHECK_SHORT_ID + "{{ dict(f, id=c.id) | tojson }}{{ ', ' if not loop.last }}")
    + "]</s>{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    # An empty response is rejected, and reasoning is read only from content blocks.
    "ministral": _SPLIT_SYSTEM
    + _CHECK_ALTERNATION
    + "{{ system }}"
    + _TOOLS
    + "{% for m in turns %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]{% else %}"
    + _raise_if("not m.content and not m.tool_calls", "Empty response")
    + "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
    "{{ b.text if b.type == 'text' else '[THINK]' + b.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
    + _for_each_tool_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
    + "</s>{% endif %}{% endfor %}",
    # With tools, the first message is the user's whatever its role. The text beside a tool call is dropped.
    "llama 3": _SPLIT_SYSTEM
    + "{{ system }}<|eot_id|>"
    + _raise_if("tools and not turns", "No message for the tools")
    + "{% for m in turns %}{% if tools and loop.first %}<|header|>user\n"
    + _TOOLS
    + "{{ m.content }}{% else %}<|header|>{{ m.role }}\n{{ m.content if not m.tool_calls }}"
    + _raise_if("m.tool_calls | length > 1", "One call at a time")
    + _for_each_tool_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    + "{% endif %}<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|header|>assistant\n{% endif %}",
    "qwen 3.5": _raise_if("not messages | selectattr('role', 'eq', 'user') | list", "No user message")
    + "{% for m in messages %}"
    + _CHECK_ROLES_ALTERNATE
    + "{% endfor %}"
    + TEMPLATES["qwen xml"],
    # Schemas are rendered in part, and a result takes the name of the last tool call.
    "gpt-oss": _SPLIT_SYSTEM + "{% macro show(p) %}{% if p.type == 'string' and p.enum %}{{ p.enum | join(' or ') }}"
    "{% elif p.type == 'object' and p.properties %}({% for k, v in p.properties.items() %}{{ k }}: {{ show(v) }};"
    "{% endfor %}){% else %}{{ p.type or 'any' }}{% endif %}{% endmacro %}"
    "<|start|>system<|message|>Be useful.<|end|>{% if system or tools %}<|start|>developer<|message|>{{ system }}"
    "{% for t in tools or [] %}{% set f = t.function %} // {{ f.description + ' ' + f.name }}"
    "{% for k, p in f.parameters.properties.items() %} // {{ p.description }} "
    "{{ k }}{{ '?' if k not in f.parameters.required }}: {{ show(p) }}"
    "{% if p.default is defined %}{{ ' = ' + (p.default if p.enum else p.default | tojson) }}{% endif %}"
    "{% endfor %}{% endfor %}<|end|>{% endif %}{% set last = namespace(name=none) %}"
    "{% for m in turns %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
    + _raise_if("m.content and m.thinking", "Both text and reasoning")
    + "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}"
    "<|end|>{% endif %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}{% set last.name = none %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% elif m.role == 'tool' %}"
    + _raise_if("last.name is none", "No tool call")
    + "<|start|>functions.{{ last.name }}<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    # Results are inside the model's turn, before its text. Properties that are named like keywords are skipped.
    "gemma 4": "{% macro show(s) %}{% for k, p in s.properties | dictsort if k not in ('type', 'description') %}"
    "{{ k }}:({{ p.description }},{{ p.type | upper }}{{ show(p) if p.properties }}){% endfor %}"
    "{{ s.required }}{% endmacro %}"
    "{% for t in tools or [] %}<|tool>{{ t.function.name }} {{ t.function.description }} "
    "{{ show(t.function.parameters) }}<tool|>{% endfor %}{% set last = namespace(role=none, is_open=false) %}"
    "{% for m in messages %}{% if m.role != 'tool' %}"
    "{% if not m.role == last.role == 'assistant' %}<|turn>{{ m.role }}\n{% endif %}"
    "{% set last.role = m.role %}{% set last.is_open = m.tool_calls %}"
    "{% if m.tool_calls and m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    + _for_each_tool_call("<|tool_call>call:{{ f.name }}{{ f.arguments | tojson }}<tool_call|>")
    + "{% set scan = namespace(is_active=m.tool_calls) %}{% for r in messages[loop.index:] if scan.is_active %}"
    "{% if r.role == 'tool' %}<|tool_response>{{ r.name }} {{ r.content }}<tool_response|>"
    "{% else %}{% set scan.is_active = false %}{% endif %}{% endfor %}"
    "{{ m.content }}{% if m.content or not m.tool_calls %}<turn|>\n{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and not last.is_open %}<|turn>assistant\n{% endif %}",
}
