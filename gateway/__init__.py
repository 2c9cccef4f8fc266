"""One OpenAI-compatible server in front of several engines."""
