"""What weights are, from their headers alone. All of it blocks, and raises `BadWeights`."""

from dataclasses import replace
from pathlib import Path

from engines.errors import BadSpec, BadWeights
from engines.headers import files, folder_info, gguf_info
from engines.headers.fields import Damaged, Fields
from engines.model_info import Format, ModelInfo
from engines.spec import Spec, Task
from engines.weights import Weights, locate
from engines.weights.quantisations import USUAL, bits_of

# Variants share weights, and each is inspected more than once. An entry is a few kilobytes.
known: dict[str, ModelInfo] = {}


def inspect(spec: Spec, *, as_gguf: bool = False) -> ModelInfo:
    """Everything that a variant loads: its model, template, draft, projector and adapters."""

    def model(source: str) -> ModelInfo:
        info = read_model_info(locate(source))
        return converted(info) if as_gguf else info

    if spec.weights is None:
        raise BadWeights("There are no weights to read. Name them with `weights`.")
    info = model(spec.weights)
    draft = model(spec.draft) if spec.draft else None
    projectors = (
        [locate(spec.mmproj, projector=True)] if spec.mmproj and spec.mmproj != "off" else []
    )
    adapters = [locate(source) for source in spec.lora.values()]
    parts: list[ModelInfo | Weights | None] = [info, draft, *projectors, *adapters]
    return replace(
        info,
        identity="+".join(part.identity for part in parts if part),
        task=spec.task or info.task,
        vision=info.vision or bool(projectors),
        chat_template=_read_template(spec.chat_template)
        if spec.chat_template
        else info.chat_template,
        draft=draft,
        projector_bytes=sum(map(files.tensor_bytes, projectors)),
        lora_bytes=sum(map(files.tensor_bytes, adapters)),
        lora_rank=max(map(_lora_rank, adapters), default=0),
    )


def read_model_info(weights: Weights) -> ModelInfo:
    """Safetensors that are to be quantised are described as the GGUF that they will be."""
    if (info := known.get(weights.identity)) is None:
        info = known[weights.identity] = _read_model_info(weights)
    if quantisation := weights.quantise:
        return replace(converted(info, quantisation), identity=f"{info.identity}:{quantisation}")
    return info


def _read_model_info(weights: Weights) -> ModelInfo:
    try:
        if weights.is_gguf:
            return gguf_info.info_of(weights.identity, files.gguf_headers(weights))
        if "config.json" not in weights.files:
            raise Damaged("it is an adapter, not a model; name it under `lora`, beside its model")
        documents = files.documents(weights, folder_info.DOCUMENTS)
        info = folder_info.info_of(weights.identity, documents, files.safetensors_of(weights))
        return replace(info, infill=info.task is Task.CHAT and files.has_infill_tokens(weights))
    except Damaged as error:
        raise BadWeights(f"{weights.source} cannot be used: {error}.") from None


def converted(info: ModelInfo, quantisation: str = USUAL) -> ModelInfo:
    """The GGUF that conversion will make of these weights, without their projector."""
    if info.format is Format.GGUF:
        return info
    if info.format in (Format.AWQ, Format.EXL2, Format.EXL3):
        raise BadWeights(
            f"llama.cpp cannot read or convert {info.format.upper()} weights. Use a GGUF of the "
            "model, or its 16-bit original."
        )
    # These are small, and at q8_0 their scores are off by up to 0.02, enough to swap two documents.
    is_reranker = info.pooling == "rank" and info.architecture in ("bert", "distilbert")
    precision = "F16" if is_reranker and quantisation == USUAL else quantisation
    layer_bits, other_bits = bits_of(precision, info.width)
    in_layers, elsewhere = layer_bits / info.layer_bits, other_bits / info.float_bits
    layers = tuple(
        replace(
            layer,
            weights_bytes=int(layer.weights_bytes * in_layers),
            expert_bytes=int(layer.expert_bytes * in_layers),
        )
        for layer in info.layers
    )
    # BERT's has a second copy of its token table, for the document's token type.
    copy_bytes = info.embedding_bytes if is_reranker and info.architecture == "bert" else 0
    text_bytes = info.weights_bytes - info.vision_bytes + copy_bytes
    rest_bytes = int((text_bytes - info.layer_bytes) * elsewhere)
    return replace(
        info,
        format=Format.GGUF,
        precision=precision,
        converted=True,
        vision=False,
        vision_bytes=0,
        vocabulary=info.vocabulary * (2 if copy_bytes else 1),
        layers=layers,
        weights_bytes=sum(layer.weights_bytes for layer in layers) + rest_bytes,
        embedding_bytes=int((info.embedding_bytes + copy_bytes) * elsewhere),
    )


def _lora_rank(adapter: Weights) -> int:
    config = Fields(files.documents(adapter, ["adapter_config.json"]))
    return int(config.section("adapter_config.json").number("r") or 0)


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise BadSpec(f"`chat_template` cannot be read as UTF-8 text: {error}") from None
