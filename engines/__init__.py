"""The engines, and all that it takes to install, size, start and talk to them."""
