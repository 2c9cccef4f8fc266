# One 8B model on a 24 GB card, in three gears. ExLlama answers a lone user, vLLM takes over for a
# crowd, and llama.cpp serves when another program has taken most of the card.
#
#   gearshift install exllamav2
#   gearshift install vllm
#   gearshift plan --config examples/8b-on-24gb.yaml --vram 24GiB --ram 32GiB

models:
  llama3-8b:
    variants:
      solo:
        weights: turboderp/Llama-3-8B-Instruct-exl2@4.0bpw
        context: 8192
        slots: 2
        preload: true
      batch:
        weights: casperhansen/llama-3-8b-instruct-awq
        context: 8192
        slots: 32
      lean:
        weights: bartowski/Meta-Llama-3-8B-Instruct-GGUF:Q4_K_M
        context: 8192
        role: fallback
