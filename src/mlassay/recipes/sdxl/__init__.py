"""Making the SDXL cases from PyTorch models, and pinning real weights to them."""
