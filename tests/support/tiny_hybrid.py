"""A tiny random Qwen3.5 with an MTP head. For the converter's Python: `TOKENIZER FOLDER`."""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

WIDTH = 128

tokenizer, folder = map(Path, sys.argv[1:])
torch.manual_seed(0)
config = Qwen3_5TextConfig(
    vocab_size=json.loads((tokenizer / "config.json").read_text())["vocab_size"],
    hidden_size=WIDTH,
    intermediate_size=2 * WIDTH,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=256,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    max_position_embeddings=512,
    initializer_range=0.1,
    mtp_num_hidden_layers=1,
    architectures=["Qwen3_5ForCausalLM"],
)
tensors = Qwen3_5ForCausalLM(config).state_dict()
for name in [name for name in tensors if name.startswith("model.layers.3.")]:
    tensors[name.replace("model.layers.3.", "mtp.layers.0.")] = tensors[name].clone()
tensors["mtp.fc.weight"] = torch.randn(WIDTH, 2 * WIDTH) / 10
for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
    tensors[f"mtp.{name}.weight"] = torch.zeros(WIDTH)
config.save_pretrained(folder)
save_file(tensors, folder / "model.safetensors")
for name in ("tokenizer.json", "tokenizer_config.json"):
    shutil.copy(tokenizer / name, folder)
