"""Features of over 2^31 elements are right to the last row. Needs about 11 GB of memory."""

import argparse

import torch

import sparse3d

CHANNELS, CHUNK = 192, 1 << 18


def features(start: int, stop: int, rows: int) -> torch.Tensor:
    """Small integers, whose sums are exact in float16. Zeros before and after the line."""
    row = torch.arange(start, stop)[:, None]
    values = (row % 251).half() + torch.arange(CHANNELS).half()
    return values * ((row >= 0) & (row < rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=11_300_000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    rows = options.rows
    chunks = [(start, min(start + CHUNK, rows)) for start in range(0, rows, CHUNK)]

    feats = torch.empty(rows, CHANNELS, dtype=torch.float16, device=options.device)
    for start, stop in chunks:
        feats[start:stop] = features(start, stop, rows)
    coords = torch.zeros(rows, 4, dtype=torch.int32, device=options.device)
    coords[:, 3] = torch.arange(rows)
    # Every tap copies each channel, so a voxel of the line gets the sum of three rows.
    weight = torch.eye(CHANNELS).to(feats)[:, None, None, None].expand(-1, 3, 3, 3, -1)
    x = sparse3d.SparseTensor(feats, coords)
    out = sparse3d.sparse_conv3d(x, weight).feats

    for start, stop in chunks:
        around = features(start - 1, stop + 1, rows)
        if not torch.equal(out[start:stop].cpu(), around[:-2] + around[1:-1] + around[2:]):
            raise SystemExit(f"Wrong result in rows {start} to {stop}.")
    print(f"All {out.numel():,} elements are right, on the {sparse3d.backend_name(x)} backend.")


if __name__ == "__main__":
    main()
