"""Features of over 2^31 elements are right to the last row. Needs about 11 GB of memory."""

import argparse

import torch

import sparse3d

ROWS, CHANNELS, CHUNK = 11_300_000, 192, 1 << 18


def features(start: int, stop: int, rows: int, device: str) -> torch.Tensor:
    """Small integers, whose sums are exact in float16. Zeros before and after the line."""
    row = torch.arange(start, stop, device=device)[:, None]
    values = (row % 251).half() + torch.arange(CHANNELS, device=device).half()
    return values * ((row >= 0) & (row < rows))


def check_last_rows(rows: int, device: str) -> None:
    if device != "cpu":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < 8 * rows * CHANNELS:
            print("\nThe card has too little memory for the size check.")
            return
    chunks = [(start, min(start + CHUNK, rows)) for start in range(0, rows, CHUNK)]
    feats = torch.empty(rows, CHANNELS, dtype=torch.float16, device=device)
    for start, stop in chunks:
        feats[start:stop] = features(start, stop, rows, device)
    coords = torch.zeros(rows, 4, dtype=torch.int32, device=device)
    coords[:, 3] = torch.arange(rows)
    # Every tap copies each channel, so a voxel of the line gets the sum of three rows.
    weight = torch.eye(CHANNELS).to(feats)[:, None, None, None].expand(-1, 3, 3, 3, -1)
    x = sparse3d.SparseTensor(feats, coords)
    out = sparse3d.sparse_conv3d(x, weight).feats

    for start, stop in chunks:
        around = features(start - 1, stop + 1, rows, device)
        if not torch.equal(out[start:stop], around[:-2] + around[1:-1] + around[2:]):
            raise SystemExit(f"Wrong result in rows {start} to {stop}.")
    print(f"\n{out.numel():,} elements on {sparse3d.backend_name(x)}: right to the last row.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    check_last_rows(options.rows, options.device)


if __name__ == "__main__":
    main()
