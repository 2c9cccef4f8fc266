"""Chat Completions. The other chat dialects are translated to this one."""
