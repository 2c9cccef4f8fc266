"""The tokens with which models mark a gap to be filled, and the order in which they read them.

Unlike a chat template, this is written nowhere in the weights. So a format is known by its markers
being tokens of the vocabulary, whatever the model is called.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class InfillFormat:
    prefix: str
    suffix: str
    middle: str
    """Empty if the answer follows straight on from the prefix."""
    suffix_first: bool = False


FORMATS = (
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillFormat("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama; the one above is DeepSeek's
    InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillFormat("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    InfillFormat("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
    InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed
    InfillFormat("[PREFIX]", "[SUFFIX]", "", suffix_first=True),  # Codestral
)

# A model that was trained on whole repositories also has a token before the name of each file.
REPOSITORY_MARKERS = ("<|repo_name|>", "<repo_name>")
FILE_MARKERS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|plamo:file_separator|>")
END_MARKERS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>")

SIGNS = tuple(each.prefix for each in FORMATS)
"""A vocabulary that has one of these can fill in the middle."""
