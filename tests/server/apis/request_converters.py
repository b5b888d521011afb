"""Converts a minimal request of each API, with extra fields, without a server."""

import asyncio

from trunkline.server.apis.anthropic.schemas import MessagesRequest
from trunkline.server.apis.gemini import generate_content, interactions
from trunkline.server.apis.openai.chat_completions import ChatCompletionRequest
from trunkline.server.apis.openai.completions import CompletionRequest
from trunkline.server.apis.openai.responses import ResponseRequest

USER_MESSAGE = {"role": "user", "content": "Hi"}


class InlineContext:
    async def convert_input(self, convert, *arguments):
        return convert(*arguments)


def convert_messages(**fields):
    return MessagesRequest.model_validate({"messages": [USER_MESSAGE]} | fields).to_chat_params()


def convert_responses(**fields):
    return ResponseRequest.model_validate({"input": "Hi"} | fields).to_chat_params([], [])[0]


def convert_gemini(**fields):
    body = generate_content.GenerateContentRequest.model_validate({"contents": [{"parts": [{"text": "Hi"}]}]} | fields)
    return asyncio.run(generate_content._parse_request(InlineContext(), body))


def convert_interaction(**fields):
    body = interactions.InteractionRequest.model_validate({"input": "Hi"} | fields)
    return asyncio.run(interactions._parse_request(InlineContext(), body))


def convert_chat_sampling(**fields):
    return ChatCompletionRequest.model_validate({"messages": [USER_MESSAGE]} | fields).to_sampling_params()


def convert_completion_sampling(**fields):
    return CompletionRequest.model_validate({"prompt": "Hi"} | fields).to_sampling_params()
