"""SmolLM2 with Qwen's markers for filling in the middle, in place of tokens that it does not use.

It was never trained to fill a gap, but real engines take it for a model that was.
"""

import struct
from functools import cache

from engines.atomic import write_atomically
from tests.support import DEV_CACHE, real

# Together the new names are as long as the old, so a GGUF's tensors stay where they are.
RENAMED = {
    "<jupyter_script>": "<|fim_prefix|>",
    "<jupyter_output>": "<|fim_suffix|>",
    "<jupyter_code>": "<|fim_middle|>",
    "<repo_name>": "<|repo_name|>",
    "<file_sep>": "<|file_sep|>",
    "<reponame>": "<unused_0>",
}


@cache
def coder_gguf():
    def stored(token):
        return struct.pack("<Q", len(token)) + token.encode()

    path = DEV_CACHE / "coder" / f"{real.smol_gguf().parent.name}.gguf"
    if not path.exists():
        content = real.smol_gguf().read_bytes()
        for old, new in RENAMED.items():
            content = content.replace(stored(old), stored(new), 1)
        write_atomically(path, content)
    return path


def coder_folder(folder):
    folder.mkdir(parents=True)
    for file in real.smol_folder().iterdir():
        if file.suffix == ".json":
            text = file.read_text()
            for old, new in RENAMED.items():
                text = text.replace(old, new)
            (folder / file.name).write_text(text)
        else:
            (folder / file.name).symlink_to(file)
    return folder
