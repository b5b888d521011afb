"""The finished responses of each namespace, from which its later requests draft."""

import math
from array import array
from collections import Counter, OrderedDict, deque
from itertools import islice
from typing import NamedTuple

from trunkline.engine.speculation.token_index import MAX_INDEXED_TOKENS, SEPARATOR, TokenIndex
from trunkline.protocol.cache_control import Namespace, Scope

MAX_CORPUS_TOKENS = 1 << 20
# A namespace's hash table and objects take about as much memory as this many tokens.
_NAMESPACE_OVERHEAD_TOKENS = 256


class _Response(NamedTuple):
    start: int
    end: int
    deadline: float


class _History:
    """One namespace's responses in one array, each followed by `SEPARATOR`."""

    def __init__(self) -> None:
        self.index = TokenIndex(array("i"))
        self.responses: deque[_Response] = deque()
        self.next_deadline = math.inf

    def append_response(self, tokens: array, deadline: float) -> None:
        all_tokens = self.index.tokens
        self.responses.append(_Response(len(all_tokens), len(all_tokens) + len(tokens), deadline))
        all_tokens += tokens
        all_tokens.append(SEPARATOR)
        self.next_deadline = min(self.next_deadline, deadline)

    def erase_expired(self, now: float) -> None:
        for start, end, deadline in self.responses:
            if deadline <= now:
                self.index.tokens[start:end] = array("i", [SEPARATOR]) * (end - start)
        self.responses = deque(response for response in self.responses if response.deadline > now)
        self.next_deadline = min((response.deadline for response in self.responses), default=math.inf)


class ResponseCorpus:
    """When it is full, the tenant with the most tokens loses its oldest, so no tenant displaces a smaller one."""

    def __init__(self, max_tokens: int = MAX_CORPUS_TOKENS, max_namespace_tokens: int = MAX_INDEXED_TOKENS) -> None:
        self._max_tokens, self._max_namespace_tokens = max_tokens, max_namespace_tokens
        self._histories: dict[str, OrderedDict[Namespace, _History]] = {}
        """Each tenant's namespaces, least recently written first."""
        self.token_counts = Counter[str]()
        """The tokens that each tenant is charged for."""
        self._next_deadline = math.inf

    def get_index(self, namespace: Namespace) -> TokenIndex | None:
        histories = self._histories.get(namespace.tenant)
        return histories[namespace].index if histories and namespace in histories else None

    def add_response(self, namespace: Namespace, tokens: array, deadline: float) -> None:
        self._append_response(namespace, tokens[: self._max_namespace_tokens // 2 - 1], deadline)
        self._histories[namespace.tenant].move_to_end(namespace)
        if len(self._histories[namespace.tenant][namespace].index.tokens) > self._max_namespace_tokens:
            self._drop_older_half(namespace)
        while self.token_counts.total() > self._max_tokens:
            [(largest_tenant, _)] = self.token_counts.most_common(1)
            oldest_namespace, *other_namespaces = islice(self._histories[largest_tenant], 2)
            if other_namespaces:
                self._remove_namespace(oldest_namespace)
            else:
                self._drop_older_half(oldest_namespace)

    def flush_responses(self, scope: Scope) -> None:
        for namespace, _ in self._list_histories():
            if scope.includes_namespace(namespace):
                self._remove_namespace(namespace)

    def expire_responses(self, now: float) -> None:
        if now < self._next_deadline:
            return
        for namespace, history in self._list_histories():
            if history.next_deadline <= now:
                history.erase_expired(now)
                if not history.responses:
                    self._remove_namespace(namespace)
        self._next_deadline = min((history.next_deadline for _, history in self._list_histories()), default=math.inf)

    def _list_histories(self) -> list[tuple[Namespace, _History]]:
        return [item for histories in self._histories.values() for item in histories.items()]

    def _append_response(self, namespace: Namespace, tokens: array, deadline: float) -> None:
        histories = self._histories.setdefault(namespace.tenant, OrderedDict())
        if namespace not in histories:
            histories[namespace] = _History()
            self.token_counts[namespace.tenant] += _NAMESPACE_OVERHEAD_TOKENS
        histories[namespace].append_response(tokens, deadline)
        self.token_counts[namespace.tenant] += len(tokens) + 1
        self._next_deadline = min(self._next_deadline, deadline)

    def _drop_older_half(self, namespace: Namespace) -> None:
        history = self._histories[namespace.tenant][namespace]
        tokens = history.index.tokens[:]
        self._remove_namespace(namespace)
        for start, end, deadline in history.responses:
            if 2 * start >= len(tokens):
                self._append_response(namespace, tokens[start:end], deadline)

    def _remove_namespace(self, namespace: Namespace) -> None:
        tokens = self._histories[namespace.tenant].pop(namespace).index.tokens
        self.token_counts[namespace.tenant] -= len(tokens) + _NAMESPACE_OVERHEAD_TOKENS
        # A running sequence may still refer to the index, and must find nothing in it.
        del tokens[:]
        if not self._histories[namespace.tenant]:
            del self._histories[namespace.tenant], self.token_counts[namespace.tenant]
