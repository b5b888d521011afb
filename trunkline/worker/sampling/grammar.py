"""Constrained decoding with llguidance. Grammars compile on worker threads, never during a step."""

import hashlib
import re
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from trunkline.protocol.cache_control import Namespace
from trunkline.protocol.grammar import get_prefill
from trunkline.worker.sampling.grammar_matcher import GrammarMatcher

# The server starts no more than this, and submits a request as soon as its grammar is compiled. The grammar is
# therefore still cached when the request arrives.
MAX_CONCURRENT_COMPILATIONS = 8
_MAX_CACHED_GRAMMARS = 64
_MAX_ERROR_CHARACTERS = 300
# Each optional property of an object adds about four parser items.
_MAX_ITEMS_IN_ROW = 10_000
# The compiler recurses through a schema's references, and a stack overflow would terminate the process.
_STACK_BYTES = 512 << 20


@lru_cache(1)
def compute_grammar_key(grammar: str, namespace: Namespace) -> bytes:
    """Hash `grammar`. Every sequence of a request looks up the same one, which may have a million characters."""
    return hashlib.sha256(f"{namespace!a}{grammar!a}".encode()).digest()


def _get_error_message(matcher: Any) -> str:
    """Return the error without its source location and listing, which refer to a grammar that the client never saw."""
    text = re.sub(r"\Aat \d+\(\d+\): |\n +\d* +\|.*|\n<non-verbose/>", "", matcher.get_error())
    if "doesn't satisfy the grammar" in text:
        return "the prefilled assistant message does not match the format."
    return " ".join(text.split())[:_MAX_ERROR_CHARACTERS]


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, end_tokens: frozenset[int]) -> None:
        import llguidance  # Imported lazily, because only the server depends on it.

        self._matcher_class = llguidance.LLMatcher
        self._limits = llguidance.LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
        self._tokenizer = llguidance.LLTokenizer(tokenizer_json, None, sorted(end_tokens) or None)
        self.end_tokens = frozenset(self._tokenizer.eos_tokens)
        self._compiled: OrderedDict[bytes, Any] = OrderedDict()
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(MAX_CONCURRENT_COMPILATIONS, "trunkline-grammar")

    def compile_async(self, grammar: str, namespace: Namespace) -> Future[str]:
        """Compile `grammar` on a worker thread. The future yields the error message, or an empty string on success."""
        previous_stack_size = threading.stack_size(_STACK_BYTES)
        try:
            return self._executor.submit(lambda: _get_error_message(self._get_or_compile_matcher(grammar, namespace)))
        finally:
            threading.stack_size(previous_stack_size)

    def create_matcher(self, grammar: str, namespace: Namespace) -> GrammarMatcher:
        return GrammarMatcher(self._get_or_compile_matcher(grammar, namespace), self._tokenizer.vocab_size)

    def _get_or_compile_matcher(self, grammar: str, namespace: Namespace) -> Any:
        """Return the matcher of `grammar`, cached per `namespace` to prevent a timing leak between tenants."""
        key = compute_grammar_key(grammar, namespace)
        matcher = self._compiled.get(key)
        if matcher is None:
            matcher = self._matcher_class(self._tokenizer, grammar, log_level=0, limits=self._limits)
            if prefill := get_prefill(grammar):
                matcher.consume_tokens(self._tokenizer.greedy_tokenize(prefill))
            # Some errors surface only when the first bitmask is computed.
            matcher.compute_bitmask()
        with self._lock:
            self._compiled[key] = matcher
            self._compiled.move_to_end(key)
            if len(self._compiled) > _MAX_CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        return matcher
