"""Tiles by (architecture or vendor, product, precision), then by the least channel width served.

Each has the fields of `tiles.Tile`. `python -m benchmarks.gpu_tiles` measures a card and rewrites
this file. Architectures that are not in MEASURED have tiles chosen by reasoning alone.
"""

MEASURED: dict[str, str] = {}

TILES: dict[tuple[str, str, str], dict[int, tuple[int, ...]]] = {
    ("amd", "gather", "float32"): {
        16: (64, 64, 16, 4, 2, 1),
    },
    ("amd", "gather", "half"): {
        16: (128, 64, 64, 4, 2, 1),
        128: (128, 128, 32, 4, 2, 1),
    },
    ("amd", "gather", "tf32"): {
        16: (128, 64, 32, 4, 2, 1),
    },
    ("amd", "weight", "float32"): {
        16: (64, 64, 16, 4, 2, 16),
    },
    ("amd", "weight", "half"): {
        16: (64, 64, 64, 4, 2, 16),
        128: (128, 128, 32, 4, 2, 4),
    },
    ("amd", "weight", "tf32"): {
        16: (64, 64, 32, 4, 2, 16),
    },
    ("nvidia", "gather", "float32"): {
        16: (64, 64, 16, 4, 5, 1),
    },
    ("nvidia", "gather", "half"): {
        16: (128, 64, 64, 4, 5, 1),
        128: (128, 128, 32, 4, 7, 1),
    },
    ("nvidia", "gather", "tf32"): {
        16: (128, 64, 32, 4, 5, 1),
        128: (128, 128, 32, 8, 5, 1),
    },
    ("nvidia", "weight", "float32"): {
        16: (64, 64, 16, 4, 5, 16),
    },
    ("nvidia", "weight", "half"): {
        16: (32, 32, 128, 2, 5, 16),
        64: (64, 64, 64, 4, 5, 16),
        128: (128, 128, 32, 4, 7, 4),
    },
    ("nvidia", "weight", "tf32"): {
        16: (64, 64, 32, 4, 5, 16),
        128: (128, 128, 32, 8, 5, 4),
    },
    ("sm_80", "gather", "half"): {
        16: (128, 64, 64, 4, 5, 1),
        128: (128, 128, 32, 4, 7, 1),
        256: (128, 256, 64, 8, 7, 1),
    },
    ("sm_90", "gather", "half"): {
        16: (128, 64, 64, 4, 5, 1),
        128: (128, 128, 64, 4, 5, 1),
        256: (128, 256, 64, 8, 7, 1),
    },
    ("sm_90", "weight", "half"): {
        16: (32, 32, 128, 2, 5, 16),
        64: (64, 64, 64, 4, 5, 16),
        128: (128, 128, 64, 4, 5, 4),
        256: (128, 256, 64, 8, 7, 2),
    },
}
