"""Making cases from PyTorch models. The only layer that imports torch."""
