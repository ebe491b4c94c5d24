"""What each front end's base module is made from."""

from typing import Protocol, TypeVar

Forward = TypeVar("Forward", covariant=True)


class SparseLayer:
    """A sparse sequence hands the whole tensor to a module that is one of these, or holds one."""


class HasForward(Protocol[Forward]):
    """Types a module's call as its `forward`: generic, overloaded or a subclass's own."""

    @property
    def forward(self) -> Forward: ...
