"""The other spellings of the API's paths, which come of base URLs as people type them."""

import re

_API_PATH = re.compile(
    r"/+(?:v1/+)*(?:v2/+(?=rerank))?"
    r"(chat|completions|fim|embeddings|rerank|reranking|responses|messages|models)(?:/(.*))?"
)
_OLLAMA_PATH = re.compile(r"/+(?:v1/+)?(?:api/+)+(\w+)/*")
_ROOT_PATH = re.compile(r"/+(?:v1/+)*(infill|completion|tokenize|detokenize)/*")


def canonical_path(path: str) -> str:
    """The route that a path means. Any other path, `/admin/*` above all, stays as it is."""
    if match := _OLLAMA_PATH.fullmatch(path):
        return f"/api/{match[1]}"
    if match := _ROOT_PATH.fullmatch(path):
        return f"/{match[1]}"
    match = _API_PATH.fullmatch(path)
    if not match:
        return path
    first, rest = match[1].replace("reranking", "rerank"), match[2] or ""
    return "/".join(["/v1", first, *filter(None, rest.split("/"))])
