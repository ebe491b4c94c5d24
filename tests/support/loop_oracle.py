"""Convolution in any number of axes as a plain loop. It shares no code with the product."""

import itertools

import numpy as np


class LoopConvolution:
    """The (input row, tap, output row) triples of a layer, and products over them."""

    def __init__(
        self, coords, kernel_size, stride, dilation, padding, kernel_shape, transposed=False
    ):
        kernel, stride, dilation = map(np.array, (kernel_size, stride, dilation))
        keeps_sites = padding is None and (stride == 1).all() and not transposed
        if padding is None:
            padding = (kernel // 2 if keeps_sites else (kernel - 1) // 2) * dilation
        taps = np.array(list(itertools.product(*map(range, kernel))))
        if kernel_shape == "cross":
            taps = taps[(taps != kernel // 2).sum(1) <= 1]
        self.taps, found = len(taps), []
        for row, (sample, *cell) in enumerate(coords.tolist()):
            for tap, offset in enumerate(taps * dilation - padding):
                if transposed:
                    found.append((row, tap, (sample, *(cell * stride + offset).tolist())))
                elif not ((cell - offset) % stride).any():
                    found.append((row, tap, (sample, *((cell - offset) // stride).tolist())))
        sites = list(map(tuple, coords.tolist())) if keeps_sites else sorted({f[2] for f in found})
        rows = {site: row for row, site in enumerate(sites)}
        self.coords, self.out_coords = coords, [list(site) for site in sites]
        self.triples = [(row, tap, rows[site]) for row, tap, site in found if site in rows]

    def forward(self, feats, weight):
        """With a (C_out, *taps, C_in) weight."""
        weight = weight.reshape(len(weight), self.taps, -1)
        out = np.zeros((len(self.out_coords), len(weight)))
        for source, tap, target in self.triples:
            out[target] += weight[:, tap] @ feats[source]
        return out

    def adjoint(self, feats, weight):
        weight = weight.reshape(len(weight), self.taps, -1)
        out = np.zeros((len(self.coords), weight.shape[2]))
        for source, tap, target in self.triples:
            out[source] += feats[target] @ weight[:, tap]
        return out

    def weight_gradient(self, feats, grad):
        out = np.zeros((grad.shape[1], self.taps, feats.shape[1]))
        for source, tap, target in self.triples:
            out[:, tap] += np.outer(grad[target], feats[source])
        return out
