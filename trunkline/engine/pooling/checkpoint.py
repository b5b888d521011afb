"""Reads the sentence-transformers files of a checkpoint, which decide whether it runs in the engine."""

import json
from typing import Any

from trunkline.errors import StartupError
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.protocol.pooling import InputTemplate, PoolingTask

_SETTINGS_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_GGUF_LAST_TOKEN_POOLING = 3


def load_pooling_checkpoint(name: str) -> Checkpoint:
    return Checkpoint.from_pretrained(name, files=_SETTINGS_FILES)


def list_modules(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the directory of each sentence-transformers module, by its class name."""
    path = checkpoint.directory / "modules.json"
    if checkpoint.gguf or not path.is_file():
        return {}
    try:
        return {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(path.read_bytes())}
    except (ValueError, TypeError, KeyError) as error:
        raise StartupError(f"{path} is not a valid list of modules: {error!r}") from error


def runs_in_engine(task: PoolingTask, checkpoint: Checkpoint) -> bool:
    """Return whether the model is a causal Qwen3 whose output depends only on its last token's hidden state."""
    if checkpoint.gguf:
        if task != "embed" or checkpoint.gguf.metadata.get("qwen3.pooling_type") != _GGUF_LAST_TOKEN_POOLING:
            raise StartupError(f"{checkpoint.name} is a GGUF file, and only Qwen3's embedding models load from one.")
        return True
    config, modules = checkpoint.config, list_modules(checkpoint)
    if config.get("model_type") != "qwen3" or config.get("is_causal") is False or config.get("auto_map"):
        return False
    if task == "rerank":
        return config.get("architectures") == ["Qwen3ForCausalLM"]
    if not modules or not modules.keys() <= {"Transformer", "Pooling", "Normalize"}:
        return False
    pooling = checkpoint.read_json(f"{modules.get('Pooling')}/config.json")
    modes = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
    return pooling.get("pooling_mode") == "lasttoken" or modes == ["pooling_mode_lasttoken"]


def serialize_tokenizer(tokenizer: Any) -> str:
    return json.dumps(json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None})


def find_input_template(tokenizer: Any, texts: list[str]) -> InputTemplate:
    """Return the special tokens that `tokenizer` adds to `texts`, which is one text or a pair."""
    encoding = tokenizer(*texts)
    parts: tuple[list[int], list[int], list[int]] = [], [], []
    part = parts[0]
    for token, text_index in zip(encoding.input_ids, encoding.sequence_ids(), strict=True):
        if text_index is None:
            part.append(token)
        else:
            part = parts[2 if text_index == len(texts) - 1 else 1]
    return InputTemplate(*parts)
