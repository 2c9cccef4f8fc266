"""How fast llama.cpp runs under Gearshift with no flags, on real models and this machine's CPU."""
