"""What a model's headers say about it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from engines.spec import Task


class Format(StrEnum):
    GGUF = "gguf"
    SAFETENSORS = "safetensors"
    AWQ = "awq"
    GPTQ = "gptq"
    FP8 = "fp8"
    EXL2 = "exl2"
    EXL3 = "exl3"


class Recurrence(StrEnum):
    MAMBA = "mamba"
    DELTA_NET = "delta_net"
    KDA = "kda"
    CONVOLUTION = "convolution"


class Cache(NamedTuple):
    """One layer's KV cache or recurrent state. Sizes count elements, not bytes."""

    heads: int = 0
    key_size: int = 0
    value_size: int = 0
    """Zero under MLA, which stores one latent vector for both keys and values."""
    window: int | None = None
    """The most tokens that it looks back, if it does not see them all."""
    state_size: int = 0
    """A recurrent layer's state, which does not grow with the context."""
    conv_size: int = 0
    """The part of `state_size` that is a convolution's last few inputs."""
    recurrence: Recurrence | None = None
    index_size: int = 0
    """Under sparse attention, a further key by which an indexer picks the tokens to look at."""
    compression: int = 0
    """Beside its window, it keeps one entry for every so many tokens of the whole context."""


@dataclass(frozen=True)
class Layer:
    weights_bytes: int
    expert_bytes: int = 0
    """The part of `weights_bytes` in routed experts."""
    cache: Cache = field(default_factory=Cache)


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    identity: str
    """Changes whenever the weights do."""
    format: Format
    precision: str
    """For display: "Q4_K_M", "bfloat16", "4.0 bpw"."""
    architecture: str
    task: Task
    trained_context: int
    weights_bytes: int
    """The model's own tensors: not those of a draft, a projector or an adapter."""
    parameters: int = 0
    """For display. An estimate if they are packed in quantised safetensors."""
    vision: bool = False
    vision_bytes: int = 0
    """The part of `weights_bytes` in encoders of images and sound, and in their connectors."""
    vision_problem: str | None = None
    """Why this variant cannot see, although the model or its folder suggests that it could."""
    chat_template: str | None = None
    infill: bool = False
    """Its vocabulary has the tokens for filling in the middle."""
    sampling: Mapping[str, int | float] = field(default_factory=dict)
    """The publisher's sampling defaults, under the API's names: `temperature`, `top_k`, ..."""
    pooling: str | None = None
    """How token vectors become one result: "mean", "cls", "last" or "rank"."""

    layers: tuple[Layer, ...] = field(default=(), repr=False)
    unknown: tuple[str, ...] = ()
    """What the headers say about the cache that was not understood. If any, it is a bound."""
    fp8_cache: bool = False
    """The weights come with scales for a cache in FP8, and ask for one."""
    float32_state: bool = True
    """False if its publisher lets recurrent state be kept at the precision of the weights."""
    mtp_layers: int = 0
    """Layers in its multi-token prediction (MTP) head, if the weights hold one.

    Their weights are counted with the rest, and their cache is not.
    """
    embedding_bytes: int = 0
    """The token table, which llama.cpp and ExLlama leave in RAM."""
    tied: bool = False
    """The token table is the output head too, so a GPU needs a copy of it."""
    width: int = 0
    heads: int = 0
    feed_forward: int = 0
    """The widest feed-forward activation of one token."""
    vocabulary: int = 0
    expert_width: int = 0
    """The feed-forward width of one routed expert."""
    active_experts: float = 1.0
    """The share of the routed experts that one token uses."""
    layer_bits: float = 16
    """Bits per weight in the layers of safetensors."""
    float_bits: int = 16
    """Bits per weight in their tensors that are not quantised."""
    converted: bool = False
    """True if this describes the GGUF file that conversion will make, of `weights_bytes`."""

    draft: "ModelInfo | None" = None
    projector_bytes: int = 0
    own_projector: str = ""
    """The identity of one that was found. It is not in `identity`, so profiles outlast it."""
    lora_bytes: int = 0
    lora_rank: int = 0
    """The highest among the adapters, or zero if they do not say."""

    @cached_property
    def caches(self) -> Mapping[Cache, int]:
        """How many layers have each kind of cache. Most models have one kind."""
        return Counter(layer.cache for layer in self.layers)

    @cached_property
    def layer_bytes(self) -> int:
        return sum(layer.weights_bytes for layer in self.layers)

    @property
    def output_bytes(self) -> int:
        """What a GPU holds beside the layers: the output head and the final norm."""
        rest = self.weights_bytes - self.layer_bytes
        return rest if self.tied else rest - self.embedding_bytes

    @property
    def loaded_bytes(self) -> int:
        """All the weights that the variant loads."""
        draft_bytes = self.draft.weights_bytes if self.draft else 0
        return self.weights_bytes + draft_bytes + self.projector_bytes + self.lora_bytes
