# A 70B model on a 24 GB card, with 64 GB of RAM. At 2 bits it fits wholly. At 4 bits it answers
# better, but about half of it runs from RAM, many times slower, so that one serves only requests
# with the header `x-gearshift-variant: careful`.
#
#   gearshift plan --config examples/70b-on-24gb.yaml --vram 24GiB --ram 64GiB

limits:
  max_wait: 15m  # room to wait behind a slow answer and a swap

models:
  llama3.3-70b:
    variants:
      quick:
        weights: bartowski/Llama-3.3-70B-Instruct-GGUF:IQ2_XS
        context: 8192
        preload: true
      careful:
        weights: bartowski/Llama-3.3-70B-Instruct-GGUF:Q4_K_M
        context: 8192
        role: pinned
