"""PyTorch's tensors, as the shared layer uses them."""
