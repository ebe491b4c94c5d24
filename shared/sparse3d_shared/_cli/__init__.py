"""What `python -m sparse3d` and `python -m sparse3d_mlx` run."""
