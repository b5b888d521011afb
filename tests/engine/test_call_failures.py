"""An exception on a background thread fails the call that started the work, and the engine continues."""

from unittest.mock import Mock

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.engine_helpers import make_tiny_engine
from tests.offload.test_lease_durability import add_request, run_requests
from trunkline.offload.tier import OffloadTier
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.worker.sampling.grammar import GrammarCompiler

CALLS = {
    "compile_grammar": (GrammarCompiler, "_get_or_compile_matcher", ('start: "a"', Namespace())),
    "flush_cache": (OffloadTier, "flush_blocks", (Scope("other"),)),
}


def make_tokenizer_json():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


@pytest.mark.parametrize("call", CALLS)
def test_background_exception_fails_only_its_call(tiny_model, monkeypatch, call):
    core, error = make_tiny_engine(tiny_model[0]).core, RuntimeError("injected")
    core.load_tokenizer(make_tokenizer_json())
    owner, method, arguments = CALLS[call]
    add_request(core, seconds=None)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, Mock(side_effect=error))
        failed = getattr(core, call)(*arguments)
        outputs = run_requests(core)
    assert failed.exception(timeout=0) is error
    assert [output.finish_reason for output in outputs] == [None, None, None, "length"]

    retried = getattr(core, call)(*arguments)
    run_requests(core)
    assert retried.exception(timeout=0) is None
