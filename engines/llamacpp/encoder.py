"""The parts of an embedding or reranking model that llama.cpp gets wrong, which run here instead.

Its WordPiece tokenizer mangles Hangul, and in older builds lowercases for a cased model. It gives
a query and its document the same token type. It has no place for sentence-transformers' Dense
layers. So llama-server gets token ids and returns the pooled vector, and the rest is done here,
from keys that `convert_child.py` adds to the GGUF.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from engines.base import Loaded
from engines.command_line import CommandLine
from engines.errors import ContextOverflow, Fault
from engines.headers.gguf import read_header
from engines.http import EngineServer, plain
from engines.http.stream import TokenCounts
from engines.llamacpp.instance import LlamaCppInstance
from engines.messages import Embeddings, Generation, Ranking, Tokenization, Usage
from engines.spec import Task

Matrix: TypeAlias = NDArray[np.float32]

_ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
}
_SEPARATOR = "tokenizer.ggml.add_sep_token"
_CONTROL, _ADDED = 3, 4  # llama.cpp's token types
_WORD_START = "\u2581"  # llama.cpp marks the first piece of a word, where BERT marks the others.
_SLICE_CHARACTERS = 2**17
_LONGEST_WORD = 100  # As in BERT's own tokenizer, a longer one is a single unknown token.


class WordPiece:
    """BERT's tokenizer, rebuilt from a GGUF's vocabulary. A quoted `[SEP]` stays text."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        def setting(name: str, default: Any = None) -> Any:
            return metadata.get(f"tokenizer.ggml.{name}", default)

        # The default ids are llama.cpp's, and so is the spelling.
        self._first = setting("cls_token_id", setting("bos_token_id", 101))
        self._separator = setting("seperator_token_id", 102)
        self._document_offset = metadata.get("gearshift.document_offset", 0)
        tokens = setting("tokens")[: self._document_offset or None]
        vocabulary, added = {}, []
        for number, (token, kind) in enumerate(zip(tokens, setting("token_type"), strict=False)):
            if kind != _CONTROL:
                piece = token[1:] if token.startswith(_WORD_START) else f"##{token}"
                vocabulary[piece] = number
                added += [piece] if kind == _ADDED else []
        vocabulary["[UNK]"] = setting("unknown_token_id", 100)

        tokenizer = Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=_LONGEST_WORD))
        tokenizer.normalizer = normalizers.BertNormalizer(
            # Older files do not say, but only a cased vocabulary has capitals.
            lowercase=setting("normalizer.lowercase", "A" not in vocabulary),
            strip_accents=setting("normalizer.strip_accents"),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.add_tokens(added)
        self._tokenizer = tokenizer.compile()

    def text(self, text: str) -> list[int]:
        """Words are tokenised apart, so a long text is cut between them: a call holds the GIL."""
        ids, start = [self._first], 0
        while start < len(text):
            end = start + _SLICE_CHARACTERS
            end = max(end, text.find(" ", end, end + _SLICE_CHARACTERS))
            ids += self._tokenizer.encode(text[start:end]).ids
            start = end
        ids.append(self._separator)
        return ids

    def document(self, text: str) -> list[int]:
        """What follows a query: ids in the second copy of the vocabulary, if there is one."""
        return [token + self._document_offset for token in self.text(text)[1:]]


@dataclass(frozen=True)
class Dense:
    weight: Matrix
    bias: Matrix
    activation: Callable[[Matrix], Matrix]


@dataclass(frozen=True)
class Encoder:
    task: Task
    tokenizer: WordPiece | None
    """`None` if llama.cpp's own is right for this model."""
    head: Sequence[Dense]
    """The layers that follow pooling, unless llama.cpp applies them: a classifier or projection."""
    architecture: str
    lacks_separator: bool
    """Older GGUFs of XLM-RoBERTa do not say that two separators part a query from its document."""

    @classmethod
    def read(cls, gguf: Path, task: Task) -> Self:
        """Blocks."""
        with gguf.open("rb") as file:
            keep = ("tokenizer.ggml.token", "gearshift.")
            metadata = read_header(file, gguf.stat().st_size, keep).metadata
        head: list[Dense] = []
        while f"{(key := f'gearshift.{task}.{len(head)}')}.weight" in metadata:
            weight, bias = np.array(metadata[f"{key}.weight"]), np.array(metadata[f"{key}.bias"])
            activation = _ACTIVATIONS[metadata[f"{key}.activation"]]
            head.append(Dense(weight.reshape(len(bias), -1), bias, activation))
        architecture, kind = metadata["general.architecture"], metadata.get("tokenizer.ggml.model")
        takes_ids = head or task is Task.EMBEDDING  # llama-server's own reranking takes only text.
        return cls(
            task=task,
            tokenizer=WordPiece(metadata) if kind == "bert" and takes_ids else None,
            head=head,
            architecture=architecture,
            lacks_separator=(architecture, kind) == ("bert", "t5") and _SEPARATOR not in metadata,
        )

    def add_flags(self, line: CommandLine) -> None:
        if self.task is Task.EMBEDDING:  # If a mapped file were overwritten, vectors would change.
            line.prefer("--load-mode", "none") or line.prefer("--no-mmap")
        elif self.head:  # Coming after --reranking, this leaves the classifier to `head`.
            line.repeat("--pooling", "cls")
        elif self.lacks_separator:
            line.repeat("--override-kv", f"{_SEPARATOR}=bool:true")

    def around(self, server: EngineServer, model: str, loaded: Loaded) -> "EncoderInstance":
        return EncoderInstance(server, model, loaded, self)

    def project(self, pooled: Sequence[Sequence[float]]) -> Matrix:
        values = np.array(pooled, np.float32)
        for layer in self.head:
            values = layer.activation(values @ layer.weight.T + layer.bias)
        return values


class _Pooled(Struct):
    index: int
    embedding: list[float]


class _PooledReply(Struct):
    data: list[_Pooled]
    usage: TokenCounts


class EncoderInstance(LlamaCppInstance):
    """A llama-server that embeds or reranks. Its `Encoder` works in threads."""

    def __init__(self, server: EngineServer, model: str, loaded: Loaded, encoder: Encoder) -> None:
        super().__init__(server, model, loaded)
        self._encoder = encoder
        self._scores_are_logits = not encoder.architecture.startswith("qwen3")  # It has a softmax.

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        def tokenise(each: str | list[int]) -> str | list[int]:
            tokenizer = self._encoder.tokenizer
            return (
                self._fitting(tokenizer.text(each)) if tokenizer and isinstance(each, str) else each
            )

        def finish(pooled: list[list[float]]) -> list[list[float]]:
            vectors = self._encoder.project(pooled)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            return list((vectors / np.where(lengths, lengths, 1)).tolist())

        pooled, usage = await self._pool(await asyncio.to_thread(list, map(tokenise, inputs)))
        return Embeddings(await asyncio.to_thread(finish, pooled), usage)

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        if (tokenizer := self._encoder.tokenizer) is None:
            return await super().rerank(query, documents)

        def tokenise() -> list[list[int]]:
            asked = tokenizer.text(query)
            return [self._fitting(asked + tokenizer.document(each)) for each in documents]

        pooled, usage = await self._pool(await asyncio.to_thread(tokenise))
        logits = (await asyncio.to_thread(self._encoder.project, pooled))[:, 0].astype(float)
        return Ranking(((1 + np.tanh(logits / 2)) / 2).tolist(), usage)  # the sigmoid

    async def count_tokens(self, request: Generation) -> int | None:
        prompt, tokenizer = plain(request.body.get("prompt")), self._encoder.tokenizer
        if tokenizer and isinstance(prompt, str):
            return len(await asyncio.to_thread(tokenizer.text, prompt))
        return await super().count_tokens(request)

    async def _ids(self, asked: Tokenization) -> list[int]:
        if (tokenizer := self._encoder.tokenizer) is None:
            return await super()._ids(asked)
        ids = await asyncio.to_thread(tokenizer.text, asked.request.body["prompt"])
        return ids if asked.add_special else ids[1:-1]

    async def control_tokens(self) -> list[str]:
        """`WordPiece` takes no text for one."""
        return [] if self._encoder.tokenizer else await super().control_tokens()

    def _fitting(self, tokens: list[int]) -> list[int]:
        """Refuse at the first input that is too long, so that a batch's ids stay few."""
        if (context := self.loaded.context) and len(tokens) > context:
            raise ContextOverflow("An input is longer than the context.", len(tokens), context)
        return tokens

    async def _pool(self, inputs: Sequence[str | list[int]]) -> tuple[list[list[float]], Usage]:
        body = {"model": self.model, "input": inputs, "embd_normalize": -1}  # -1 means not at all
        reply = await self.client.call("embeddings", body, _PooledReply)
        if len(reply.data) != len(inputs):
            raise Fault(f"The engine embedded {len(reply.data)} of {len(inputs)} inputs.")
        in_order = sorted(reply.data, key=lambda pooled: pooled.index)
        return [pooled.embedding for pooled in in_order], reply.usage.as_usage()
