"""MLX's arrays, as the shared layer uses them."""
