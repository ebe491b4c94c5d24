"""What `torch.compile` and `torch.export` need."""
