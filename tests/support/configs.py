"""The config.json of some current models, cut down to the keys that bear on their sizes."""

import json
from pathlib import Path

from engines.headers.outline import outline_of

FOUR_BITS = {
    "quantization_config": {
        "quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm",
    },
    "dtype": "float16",
}  # fmt: skip
# vLLM refuses float16 for Gemma, so its 4-bit copies are in this form.
COMPRESSED = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128},
            }
        },
    }
}


def _decoder(kind, name, layers, width, heads, kv_heads, vocabulary, **more):
    return {
        "architectures": [name],
        "model_type": kind,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
        **more,
    }


LLAMA_8B = _decoder("llama", "LlamaForCausalLM", 32, 4096, 32, 8, 128256, intermediate_size=14336)
LLAMA_70B = _decoder("llama", "LlamaForCausalLM", 80, 8192, 64, 8, 128256, intermediate_size=28672)
QWEN3_30B_A3B = _decoder(
    "qwen3_moe", "Qwen3MoeForCausalLM", 48, 2048, 32, 4, 151936, head_dim=128,
    intermediate_size=6144, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8,
)  # fmt: skip
QWEN3_5_27B = _decoder(
    "qwen3_5_text", "Qwen3_5ForCausalLM", 64, 5120, 24, 4, 248320, head_dim=256,
    intermediate_size=17408, full_attention_interval=4, linear_conv_kernel_dim=4,
    linear_num_key_heads=16, linear_key_head_dim=128, linear_num_value_heads=48,
    linear_value_head_dim=128, mamba_ssm_dtype="float32",
)  # fmt: skip
GPT_OSS_20B = _decoder(
    "gpt_oss", "GptOssForCausalLM", 24, 2880, 64, 8, 201088, head_dim=64, intermediate_size=2880,
    num_local_experts=32, num_experts_per_tok=4, sliding_window=128,
    layer_types=["sliding_attention", "full_attention"] * 12, swiglu_limit=7.0,
    quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn"]},
)  # fmt: skip
NEMOTRON_H = _decoder(
    "nemotron_h", "NemotronHForCausalLM", 12, 2688, 32, 2, 131072, head_dim=128,
    hybrid_override_pattern="M-M-M*-M-M*-", intermediate_size=1856, conv_kernel=4, n_groups=8,
    mamba_num_heads=64, mamba_head_dim=64, ssm_state_size=128, layer_norm_epsilon=1e-5,
    mlp_hidden_act="relu2",
)  # fmt: skip
DEEPSEEK_V3_2 = _decoder(
    "deepseek_v32", "DeepseekV32ForCausalLM", 4, 7168, 128, 128, 129280, intermediate_size=18432,
    kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128, index_n_heads=64, index_topk=2048,
    first_k_dense_replace=4,
)  # fmt: skip
DEEPSEEK_V4 = _decoder(
    "deepseek_v4", "DeepseekV4ForCausalLM", 8, 4096, 64, 1, 129280, head_dim=512,
    qk_rope_head_dim=64, sliding_window=128, compress_ratios=[0, 0, 4, 128, 4, 128, 4, 128],
    index_head_dim=128, index_n_heads=64, index_topk=512,
)  # fmt: skip


def _gemma_3(**text):
    """As Google publishes them: whatever equals the class's default is left out."""
    return {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "dtype": "bfloat16",
        "mm_tokens_per_image": 256,
        "text_config": {"model_type": "gemma3_text", "sliding_window": 1024, **text},
        "vision_config": {
            "model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304,
            "num_hidden_layers": 27, "num_attention_heads": 16, "image_size": 896,
            "patch_size": 14, "vision_use_head": False,
        },
    }  # fmt: skip


GEMMA_3_4B = _gemma_3(num_hidden_layers=34, hidden_size=2560, intermediate_size=10240)
GEMMA_3_27B = _gemma_3(
    num_hidden_layers=62, hidden_size=5376, intermediate_size=21504, num_attention_heads=32,
    num_key_value_heads=16, head_dim=128,
)  # fmt: skip


def outline(folder, config):
    """Write the configuration into the folder, and read it as `plan` would."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    (file := Path(folder) / "config.json").write_text(json.dumps(config))
    return outline_of(file)
