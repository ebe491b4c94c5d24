"""The base of the shared layer's pooling and resampling modules."""

from torch import nn

from sparse3d_shared._geometry.neighbours import Search
from sparse3d_shared._layers.weightless import WeightlessBase

from ._autograd.row_reduce import reduce_rows
from ._backends import backend_for
from ._tensors import SparseTensor, VarLenTensor


class Weightless(nn.Module, WeightlessBase):
    _sparse_class, _var_len_class = SparseTensor, VarLenTensor
    _reduce_rows = staticmethod(reduce_rows)

    def _search_for(self, x: SparseTensor) -> Search:
        return backend_for(x.feats).search

    def extra_repr(self) -> str:
        return self._describe()
