"""The models on this machine: those that were pulled, and those in the user's own folders."""
