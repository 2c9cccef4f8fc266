"""An offline kit that proves Gearshift on a machine with an NVIDIA GPU. See docs/gpu-kit.md."""
