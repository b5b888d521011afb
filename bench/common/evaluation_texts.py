"""Prose, code and chat texts for the KV quality benchmark, held out from the calibration and the self-check."""

import inspect
import random
import tarfile
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

from trunkline import Engine, SamplingParams

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SUBJECTS = [
    "a vegetable garden",
    "a bicycle chain",
    "a job interview",
    "the water cycle",
    "compound interest",
    "a trip to Japan",
    "binary search",
    "sleeping better",
    "the Roman Empire",
    "a birthday party",
    "black holes",
    "learning the piano",
    "a slow laptop",
    "house cats",
    "vaccines",
    "a cover letter",
    "chess openings",
    "solar panels",
    "moving house",
    "a marathon",
]
_QUESTIONS = ("Tell me about {}.", "What do people get wrong about {}?", "Write a short story about {}.")
_NAMES = [
    "walrus",
    "falcon",
    "badger",
    "lantern",
    "violin",
    "glacier",
    "pepper",
    "saddle",
    "marble",
    "cactus",
    "compass",
    "otter",
    "velvet",
    "anchor",
    "biscuit",
    "meadow",
    "trumpet",
    "lobster",
    "pillow",
    "canyon",
    "ribbon",
    "parrot",
    "hammer",
    "orchid",
    "turtle",
    "blanket",
    "comet",
    "dolphin",
    "ladder",
    "mango",
    "castle",
    "rabbit",
    "thunder",
    "kettle",
    "spider",
]
_SUFFIXES = [
    "river",
    "candle",
    "window",
    "garden",
    "silver",
    "forest",
    "button",
    "engine",
    "basket",
    "mirror",
    "pocket",
    "bridge",
    "shadow",
    "winter",
    "coffee",
    "planet",
    "rocket",
    "doctor",
    "island",
    "market",
    "paper",
    "stone",
    "tiger",
    "cloud",
    "apple",
    "chair",
    "piano",
    "lemon",
    "sugar",
    "horse",
    "glass",
    "grass",
    "storm",
    "wheel",
    "eagle",
]


def load_written_texts() -> dict[str, str]:
    """Return parts of Python's reference manual and of its `tarfile` module."""
    code = inspect.getsource(tarfile)
    return {"prose": topics["types"] + topics["specialnames"], "code": code[code.index("class TarInfo") :]}


def load_held_out_texts() -> dict[str, str]:
    """Return the written texts, and a small model's answers to fixed questions."""
    questions = [question.format(subject) for subject in _SUBJECTS for question in _QUESTIONS]
    conversations = [[{"role": "user", "content": question}] for question in questions]
    answers = Engine(_CHAT_MODEL).chat(conversations, SamplingParams(220, temperature=0.8, seed=0))
    turns = [
        f"User: {question}\nAssistant: {answer.text}\n" for question, answer in zip(questions, answers, strict=True)
    ]
    return load_written_texts() | {"chat": "".join(turns)}


@dataclass(frozen=True)
class Needle:
    depth: float
    prompt: list[int]
    """The tokens of the sentence that precede `answer`."""
    answer: list[int]


def insert_needles(text: str, tokenizer: Any, length: int, seed: str) -> tuple[list[int], list[Needle]]:
    """Return `length` tokens: the start of `text`, with one needle per name inserted at equal intervals."""
    rng, filler = random.Random(seed), tokenizer.encode(text, verbose=False)
    assert len(filler) >= length
    tokens: list[int] = []
    needles = []
    # No name or suffix occurs in two needles, so each prompt has exactly one answer.
    for index, (name, suffix) in enumerate(zip(rng.sample(_NAMES, len(_NAMES)), _SUFFIXES, strict=True), 1):
        prompt = tokenizer.encode(f"\nThe {name} password is {name}_{suffix}")
        answer = tokenizer.encode(str(rng.randrange(100, 1000)))
        needles.append(Needle(len(tokens) / length, prompt, answer))
        tokens += prompt + answer + tokenizer.encode(".\n")
        filler_length = length * index // len(_NAMES) - len(tokens)
        tokens, filler = tokens + filler[:filler_length], filler[filler_length:]
    return tokens, needles
