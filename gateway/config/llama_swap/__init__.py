"""Turns a configuration of llama-swap into one of Gearshift. Start reading at `convert.py`."""
