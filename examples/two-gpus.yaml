# Two 24 GB cards. The 8B model has an engine on each, so their throughput adds up. The 70B needs
# both cards, and the two models take turns when both are wanted.
#
#   gearshift plan --config examples/two-gpus.yaml --vram 24GiB --vram 24GiB --ram 64GiB

models:
  llama3-8b:
    variants:
      solo:
        weights: turboderp/Llama-3-8B-Instruct-exl2@4.0bpw
        device: gpu0
        context: 8192
        preload: true
      batch:
        weights: casperhansen/llama-3-8b-instruct-awq
        device: gpu1
        context: 8192

  llama3.3-70b:
    weights: bartowski/Llama-3.3-70B-Instruct-GGUF:Q4_K_M
    device: [gpu0, gpu1]
    context: 8192
