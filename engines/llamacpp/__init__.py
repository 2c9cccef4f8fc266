"""llama.cpp: its own server, llama-server, and its library in the gateway's process."""
