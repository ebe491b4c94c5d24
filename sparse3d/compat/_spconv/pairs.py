"""spconv's tables of pairs, for the models that read them. No layer here does."""

from typing import NamedTuple

import torch

from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.merges import Merge
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.sites import SiteSet

from ..._backends import backend_for


class Pairs(NamedTuple):
    """Each (tap, input row, output row) of a layer, sorted by tap, on the device that plans it."""

    taps: torch.Tensor
    inputs: torch.Tensor
    outputs: torch.Tensor
    sizes: tuple[int, int, int]  # How many there are of each.
    is_subm: bool

    @classmethod
    def of_layer(
        cls, kind: str, window: KernelGeometry, inputs: SiteSet, outputs: SiteSet
    ) -> "Pairs":
        if kind == "submanifold":
            window = KernelGeometry.submanifold(window.kernel, window.dilation)
        reached, middle = _reached(inputs, outputs, window, kind == "transposed"), window.taps // 2
        if kind == "submanifold":  # spconv searches half of the taps, and mirrors those.
            reached[middle], reached[middle + 1 :] = torch.arange(len(inputs)).to(reached), -1
        taps, rows = (reached >= 0).nonzero().T
        triples = torch.stack([taps, rows, reached[taps, rows]])
        if kind == "submanifold":
            mirrored = triples[:, taps < middle][[0, 2, 1]]
            mirrored[0] = window.taps - 1 - mirrored[0]
            triples = torch.cat([triples, mirrored[:, mirrored[0].argsort(stable=True)]], 1)
        sizes = window.taps, len(inputs), len(outputs)
        return cls(triples[0], triples[1], triples[2], sizes, kind == "submanifold")

    def indice_pairs(self) -> torch.Tensor:
        """(2, taps, inputs): each tap's input rows above its output rows, and then -1."""
        places = torch.arange(len(self.taps)).to(self.taps)
        places -= torch.searchsorted(self.taps, self.taps)
        both = self.inputs, self.outputs
        return torch.stack([self._table(self.sizes[1], places, rows) for rows in both])

    def indice_pair_num(self) -> torch.Tensor:
        """Each tap's count of pairs. A submanifold layer counts only those before the centre."""
        counts = self.taps.bincount(minlength=self.sizes[0]).int()
        if self.is_subm:
            counts[len(counts) // 2 :] = 0
        return counts

    def pair_fwd(self) -> torch.Tensor:
        """(taps, outputs): the input row that each reads, or -1."""
        return self._table(self.sizes[2], self.outputs, self.inputs)

    def pair_bwd(self) -> torch.Tensor:
        """(taps, inputs): the output row that each reaches, or -1."""
        return self._table(self.sizes[1], self.inputs, self.outputs)

    def _table(self, width: int, places: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        table = rows.new_full((self.sizes[0], width), -1, dtype=torch.int32)
        table[self.taps, places] = rows.int()
        return table


def _reached(
    inputs: SiteSet, outputs: SiteSet, window: KernelGeometry, is_transposed: bool
) -> torch.Tensor:
    """(taps, inputs): the first row of the site that each reaches, or -1. Rows may repeat."""
    ours, theirs = (Merge(rows.ops, rows.coords, rows.batch_size) for rows in (inputs, outputs))
    site_of_row = torch.as_tensor(ours.site_of_row)
    search = backend_for(site_of_row.new_empty(0, dtype=torch.float32)).search
    if is_transposed:
        table = NeighbourTable.between(theirs.sites.index, ours.sites.index, window, search)
    else:
        table = NeighbourTable.between(ours.sites.index, theirs.sites.index, window, search)
        table = table.transposed()
    firsts = torch.as_tensor(theirs.rows.sources[theirs.rows.starts[:-1]]).long()
    firsts = torch.cat([firsts, firsts.new_full((1,), -1)])  # What an entry of -1 picks.
    return firsts[torch.as_tensor(table.entries)[site_of_row].T.long()]
