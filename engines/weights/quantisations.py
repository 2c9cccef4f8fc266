"""The GGUF quantisations that can be made of safetensors, and how large each comes out."""

from typing import NamedTuple

USUAL = "Q8_0"
"""What a conversion makes unasked."""
# The finer types work on rows of this many weights. llama.cpp gives other rows a larger type.
BLOCK = 256


class Bits(NamedTuple):
    """Bits a weight."""

    in_layers: float
    in_odd_layers: float
    """Where the width is no multiple of `BLOCK`."""


# Each is a mix of ggml's types, averaged over the layers of an 8B Llama. Those of under 3 bits
# that need an importance matrix are left out.
QUANTISATIONS = {
    "Q2_K": Bits(2.95, 4.6),
    "Q3_K_S": Bits(3.44, 4.5),
    "Q3_K_M": Bits(3.85, 4.95),
    "Q3_K_L": Bits(4.19, 5.2),
    "IQ4_XS": Bits(4.3, 4.6),
    "Q4_0": Bits(4.5, 4.5),
    "Q4_K_S": Bits(4.55, 5.55),
    "Q4_K_M": Bits(4.8, 5.95),
    "Q5_0": Bits(5.5, 5.5),
    "Q5_K_S": Bits(5.5, 6.0),
    "Q5_K_M": Bits(5.65, 6.4),
    "Q6_K": Bits(6.57, 8.5),
    "Q8_0": Bits(8.5, 8.5),
    "F16": Bits(16, 16),
    "BF16": Bits(16, 16),
}


def bits_of(quantisation: str, width: int) -> tuple[float, float]:
    """In the layers, and in the rest. llama.cpp keeps the output head at Q6_K or better."""
    odd = bool(width % BLOCK)
    in_layers = QUANTISATIONS[quantisation][odd]
    return in_layers, max(in_layers, QUANTISATIONS["Q6_K"][odd])
