"""Chat templates, and what can be learnt about a model by rendering its own."""
