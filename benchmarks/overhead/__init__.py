"""What Gearshift costs, beside other proxies. Run `python -m benchmarks.overhead`."""
