"""Runs Qwen3's embedding models and rerankers in the engine, so that inputs share the KV of their common prefix."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trunkline.config.engine_options import EngineOptions
from trunkline.engine.factory import start_engine
from trunkline.engine.pooling.checkpoint import find_input_template, list_modules, serialize_tokenizer
from trunkline.engine.pooling.sizing import DECODER_BATCH_TOKENS, select_decoder_options
from trunkline.errors import StartupError
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.safetensors_file import list_stored_tensors
from trunkline.models.loader.weight_specs import LM_HEAD
from trunkline.protocol.cache_control import CacheControl, Scope
from trunkline.protocol.pooling import InputTemplate, PoolingInfo, PoolingItem, PoolingOutput, PoolingTask
from trunkline.protocol.request import Request, SamplingParams
from trunkline.scheduler.sequence import ScheduledChunk
from trunkline.worker.backend_selection import select_device

_PARAMS = SamplingParams(max_tokens=1, temperature=0, ignore_eos=True)
# The text around the instruction, query and document with which Qwen3's rerankers were trained.
_RERANK_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_RERANK_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def _adapt_embedding_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """An embedding model may be saved without an LM head. The engine needs one, but its logits are not used."""
    if checkpoint.gguf:
        return checkpoint
    has_head = any(
        tensor.name == LM_HEAD for path in checkpoint.fetch_weight_files() for tensor in list_stored_tensors(path)
    )
    overrides: dict[str, Any] = {} if has_head else {"tie_word_embeddings": True}
    return replace(checkpoint, config_overrides=overrides | {"architectures": ["Qwen3ForCausalLM"]})


class DecoderRunner:
    def __init__(self, task: PoolingTask, checkpoint: Checkpoint, options: EngineOptions) -> None:
        if (tokenizer := checkpoint.load_tokenizer()) is None:
            raise StartupError(f"{checkpoint.name} has no tokenizer.")
        self._answer_tokens: list[int] = []
        if task == "embed":
            checkpoint, template = _adapt_embedding_checkpoint(checkpoint), find_input_template(tokenizer, ["a"])
        else:
            texts = [_RERANK_PREFIX, _RERANK_SUFFIX, "yes", "no"]
            prefix, suffix, *answers = tokenizer(texts, add_special_tokens=False).input_ids
            template, self._answer_tokens = InputTemplate(prefix, [], suffix), [tokens[0] for tokens in answers]
        device_type = select_device(options.device).type
        self._core = start_engine(
            select_decoder_options(checkpoint, options, device_type), checkpoint, load_tokenizer=False
        )
        # PyTorch's idle threads spin, which would take cores from the kernels' thread pool.
        torch.set_num_threads(1)
        self._core.runner.output_hook = self._record_outputs
        self._sequence_ids = itertools.count()
        self._outputs: dict[int, Tensor] = {}
        settings = checkpoint.read_json("config_sentence_transformers.json") if task == "embed" else {}
        self.info = PoolingInfo(
            self._core.info.max_model_len - 1,
            self._core.info.vocab_size,
            self._core.runner.decoder.config.hidden_size if task == "embed" else 1,
            DECODER_BATCH_TOKENS[device_type],
            serialize_tokenizer(tokenizer),
            template,
            is_decoder=True,
            is_normalized=task == "embed" and (bool(checkpoint.gguf) or "Normalize" in list_modules(checkpoint)),
            prompts=settings.get("prompts") or {},
            default_prompt_name=settings.get("default_prompt_name"),
        )

    def _record_outputs(self, chunks: list[ScheduledChunk], hidden_states: Tensor, logits: Tensor) -> None:
        """Keep the output of each chunk's last token. A sequence's last chunk overwrites those of its others."""
        if self._answer_tokens:
            outputs = logits[:, self._answer_tokens].float().softmax(1)[:, :1]
        else:
            outputs = hidden_states.float()
        outputs = torch.nn.functional.normalize(outputs) if self.info.is_normalized else outputs.clone()
        self._outputs.update(zip((chunk.sequence_id for chunk in chunks), outputs.cpu(), strict=True))

    def run_batch(self, items: list[PoolingItem]) -> PoolingOutput:
        core, cached_tokens = self._core, dict.fromkeys(itertools.islice(self._sequence_ids, len(items)), 0)
        for sequence_id, (pooling_input, namespace, is_cacheable) in zip(cached_tokens, items, strict=True):
            params = core.info.resolve_params(pooling_input.tokens, _PARAMS, "input")
            cache_control = CacheControl(store_tokens=math.inf if is_cacheable else 0)
            core.add_request(Request(sequence_id, pooling_input.tokens, params, namespace, cache_control))
        while core.has_work:
            for output in core.step():
                if output.cache_report:
                    cached_tokens[output.sequence_id] = output.cache_report.cached_tokens
                if output.finish_reason == "error":
                    self._outputs[output.sequence_id].fill_(math.nan)
        values = np.stack([self._outputs.pop(sequence_id).numpy() for sequence_id in cached_tokens])
        return PoolingOutput(values, list(cached_tokens.values()))

    def flush_cache(self, scope: Scope) -> None:
        self._core.flush_cache(scope)
        while self._core.has_work:
            self._core.step()
