"""Our speed beside the peers: run `python -m benchmarks`."""
