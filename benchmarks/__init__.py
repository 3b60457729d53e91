"""Times matchops beside plain PyTorch and the installed peers: ``python -m benchmarks``."""
