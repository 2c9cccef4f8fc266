# A laptop with 16 GB of RAM, with or without a GPU: one chat model and one for embeddings.
#
#   gearshift plan --config examples/laptop.yaml --vram 0 --ram 16GiB

models:
  llama3.2-3b:
    weights: bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M
    context: 16384
    slots: 2                # a chat, and its title
    kv_cache: q8_0
    idle_timeout: 5m        # give the memory back soon
    aliases: [gpt-4o-mini]  # for programs that ask for OpenAI's names
    presets:
      proofreader:
        system: Correct the spelling and grammar of the text. Reply with the text alone.
        defaults: {temperature: 0}

  minilm: sentence-transformers/all-MiniLM-L6-v2
