"""Lark terminals for the string keywords of a schema, for strings that are not JSON and so have no escapes."""

import re
from typing import Any

from trunkline.frontend.grammars.rule_builder import format_regex

# In a merged schema, this key lists the patterns that apply in addition to `pattern`.
MERGED_PATTERNS_KEY = "x-trunkline-patterns"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_HOUR_AND_MINUTE})"
_DURATION_DATE = "(#Y(#M(#D)?)?|#M(#D)?|#D)".replace("#", "[0-9]+")
_DURATION_TIME = "(T(#H(#M(#S)?)?|#M(#S)?|#S))".replace("#", "[0-9]+")
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "([1-9]?[0-9]|1[0-9]{2}|2[0-4][0-9]|25[0-5])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_CHARACTER = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"


def _build_ipv6_regex() -> str:
    alternatives = []
    # The address ends with a group or with an IPv4 address, which replaces two groups.
    for suffix, group_count in ((_GROUP, 7), (_IPV4, 6)):
        alternatives.append(f"({_GROUP}:){{{group_count}}}{suffix}")
        for count in range(group_count):
            prefix = f"({_GROUP}:){{{count}}}" if count else ":"
            alternatives.append(f"{prefix}:({_GROUP}:){{0,{group_count - 1 - count}}}{suffix}")
    return "|".join([*alternatives, f"(({_GROUP}:){{1,7}}|:):"])


_IPV6 = _build_ipv6_regex()
# JSON Schema defines `format` as an annotation, so any other value constrains nothing.
FORMAT_REGEXES = {
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "time": _TIME,
    "date": _DATE,
    "duration": f"P({_DURATION_DATE}{_DURATION_TIME}?|{_DURATION_TIME}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[({_IPV6})\])?{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?",
}
_PATTERN_ELEMENT = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)
# These classes are ASCII in JSON Schema and Unicode in Lark.
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}


def format_pattern(pattern: str) -> str:
    """Return a regex literal for `pattern`, each of whose alternatives matches anywhere unless it is anchored."""
    pattern = re.sub(r"\\.", lambda match: _ASCII_CLASSES.get(match[0], match[0]), pattern)
    alternatives: list[list[str]] = [[]]
    depth = 0
    for element in _PATTERN_ELEMENT.findall(pattern):
        depth += (element == "(") - (element == ")")
        if element == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(element)
    for elements in alternatives:
        elements[:] = elements[1:] if elements[:1] == ["^"] else ["(?s:.*)", *elements]
        elements[:] = elements[:-1] if elements[-1:] == ["$"] else [*elements, "(?s:.*)"]
    return format_regex("|".join(f"(?:{''.join(elements)})" for elements in alternatives))


def list_string_constraints(schema: dict[str, Any]) -> list[str]:
    """Return the regex literals that a string of the normalized `schema` must all match."""
    constraints = []
    if "minLength" in schema or "maxLength" in schema:
        constraints.append(format_regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
    if "format" in schema:
        constraints.append(format_regex(FORMAT_REGEXES[schema["format"]]))
    patterns = [schema.get("pattern"), *schema.get(MERGED_PATTERNS_KEY, ())]
    return constraints + [format_pattern(pattern) for pattern in patterns if pattern]
