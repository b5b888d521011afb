"""Renders conversations in the test templates, and in each `*.jinja` file of `$TRUNKLINE_TEST_TEMPLATE_DIRECTORY`."""

import json
import os
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.chat_templates import RESTRICTED_TEMPLATES, TEMPLATES
from trunkline.frontend.chat.renderer import ChatOptions, ChatRenderer, ChatTemplateParams
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper

TEMPLATE_SOURCES = TEMPLATES | RESTRICTED_TEMPLATES
if directory := os.environ.get("TRUNKLINE_TEST_TEMPLATE_DIRECTORY"):
    TEMPLATE_SOURCES |= {path.name: path.read_text("utf-8") for path in sorted(Path(directory).glob("*.jinja"))}
# Schemas as zod, the MCP SDK, pydantic and the Gemini SDK export them, each with valid arguments.
EXPORTED_SCHEMAS = json.loads(Path(__file__).with_name("exported_schemas.json").read_text("utf-8"))
_CONTROL_TOKEN = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]')


class TemplateHarness:
    """A renderer whose tokenizer has a token for each byte and for each control token in the template."""

    def __init__(self, source):
        self.control_tokens = sorted({"<s>", "</s>", *_CONTROL_TOKEN.findall(source)})
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(self.control_tokens)
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
        )
        self.wrapper = TokenizerWrapper(self.tokenizer)
        self.renderer = ChatRenderer(self.wrapper, ChatOptions(source))

    def encode(self, conversation, **params):
        tools = [{"type": "function", "function": json.loads(item.text)} for item in conversation.tools]
        return self.renderer.encode(
            conversation.to_messages(), None, tools, template_params=ChatTemplateParams(**params)
        )

    def render(self, conversation, **params):
        return self.tokenizer.decode(self.encode(conversation, **params))

    def list_control_tokens(self, conversation, **params):
        added_tokens = self.tokenizer.added_tokens_decoder
        return [added_tokens[token].content for token in self.encode(conversation, **params) if token in added_tokens]


@cache
def get_harness(name):
    return TemplateHarness(TEMPLATE_SOURCES[name])
