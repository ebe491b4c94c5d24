"""The base of the shared layer's pooling and resampling modules."""

from sparse3d_shared._geometry.neighbours import Search
from sparse3d_shared._layers.weightless import WeightlessBase

from ._autograd.row_reduce import reduce_rows
from ._backends import backend_for
from ._forwarding import Forwarding
from ._tensors import MlxSparseTensor, MlxVarLenTensor


class Weightless(Forwarding, WeightlessBase):
    _sparse_class, _var_len_class = MlxSparseTensor, MlxVarLenTensor
    _reduce_rows = staticmethod(reduce_rows)

    def _search_for(self, x: MlxSparseTensor) -> Search:
        return backend_for(x.feats).search

    def _extra_repr(self) -> str:
        return self._describe()
