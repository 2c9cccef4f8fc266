"""What weights are, from their headers alone. All of it blocks, and raises `BadWeights`."""

from dataclasses import replace

from engines.errors import BadWeights
from engines.headers import files, folder_shape, gguf_shape
from engines.headers.fields import Damaged, Fields
from engines.shape import Format, Shape
from engines.spec import Spec
from engines.weights import Weights, locate

_Q8_0_BITS = 8.5

# Variants share weights, and each is drawn more than once. A shape is a few kilobytes.
_known: dict[str, Shape] = {}


def inspect(spec: Spec, *, as_gguf: bool = False) -> Shape:
    """Everything that a variant loads: its model, draft, projector and adapters."""

    def model(source: str) -> Shape:
        shape = read_shape(locate(source))
        return converted(shape) if as_gguf else shape

    if spec.weights is None:
        raise BadWeights("There are no weights to read. Name them with `weights`.")
    shape = model(spec.weights)
    draft = model(spec.draft) if spec.draft else None
    projectors = [locate(spec.mmproj, projector=True)] if spec.mmproj else []
    adapters = [locate(source) for source in spec.lora.values()]
    parts: list[Shape | Weights | None] = [shape, draft, *projectors, *adapters]
    return replace(
        shape,
        identity="+".join(part.identity for part in parts if part),
        task=spec.task or shape.task,
        vision=shape.vision or bool(projectors),
        draft=draft,
        projector_bytes=sum(map(files.tensor_bytes, projectors)),
        lora_bytes=sum(map(files.tensor_bytes, adapters)),
        lora_rank=max(map(_lora_rank, adapters), default=0),
    )


def read_shape(weights: Weights) -> Shape:
    if weights.identity not in _known:
        _known[weights.identity] = _read_shape(weights)
    return _known[weights.identity]


def _read_shape(weights: Weights) -> Shape:
    try:
        if weights.is_gguf:
            return gguf_shape.shape_of(weights.identity, files.gguf_headers(weights))
        if "config.json" not in weights.files:
            raise Damaged("it is an adapter, not a model; name it under `lora`, beside its model")
        documents = files.documents(weights, folder_shape.DOCUMENTS)
        return folder_shape.shape_of(weights.identity, documents, files.safetensors_of(weights))
    except Damaged as error:
        raise BadWeights(f"{weights.source} cannot be used: {error}.") from None


def converted(shape: Shape) -> Shape:
    """The q8_0 GGUF that conversion will make of these weights."""
    if shape.format is Format.GGUF:
        return shape
    if shape.format in (Format.AWQ, Format.EXL2, Format.EXL3):
        raise BadWeights(
            f"llama.cpp cannot read or convert {shape.format.upper()} weights. Use a GGUF of the "
            "model, or its 16-bit original."
        )
    in_layers, elsewhere = _Q8_0_BITS / shape.layer_bits, _Q8_0_BITS / shape.float_bits
    layers = tuple(
        replace(
            layer,
            weights_bytes=int(layer.weights_bytes * in_layers),
            expert_bytes=int(layer.expert_bytes * in_layers),
        )
        for layer in shape.layers
    )
    rest_bytes = int((shape.weights_bytes - shape.layer_bytes) * elsewhere)
    return replace(
        shape,
        format=Format.GGUF,
        precision="Q8_0",
        converted=True,
        vision=False,
        layers=layers,
        weights_bytes=sum(layer.weights_bytes for layer in layers) + rest_bytes,
        embedding_bytes=int(shape.embedding_bytes * elsewhere),
    )


def _lora_rank(adapter: Weights) -> int:
    config = Fields(files.documents(adapter, ["adapter_config.json"]))
    return int(config.section("adapter_config.json").number("r") or 0)
