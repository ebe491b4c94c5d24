"""The `sparse3d` command, which is also `python -m sparse3d` and `python -m sparse3d_mlx`."""
