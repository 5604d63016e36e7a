"""Check autopar on this machine's GPUs, against eager PyTorch. See docs/gpu-check.md."""
