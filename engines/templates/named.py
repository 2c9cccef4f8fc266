"""Weights that have several chat templates, each under a name."""


def by_tools(default: str, tool_use: str) -> str | None:
    """One template that is `tool_use` when tools are offered, and `default` otherwise.

    That is how transformers and llama.cpp choose. Either may be empty.
    """
    if not (default and tool_use):
        return default or tool_use or None
    # Jinja drops a template's last newline, and the newline after a tag.
    with_tools, without = (source.removesuffix("\n") for source in (tool_use, default))
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}"
