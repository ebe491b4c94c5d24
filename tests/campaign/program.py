"""A program under construction: its steps, and what each live tensor must look like."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from support.oracle import rounded

from .formulas import Formula
from .sites import Sites

DTYPES = ("float32", "float64", "float16", "bfloat16")
LAYOUTS = ("contiguous", "contiguous", "transposed", "strided", "reversed")


class Unsuitable(Exception):
    """The drawn step does not suit the tensors at hand, and another is drawn."""


def require(condition):
    if not condition:
        raise Unsuitable


@dataclass(frozen=True, eq=False)
class Model:
    """All that is known of a tensor before its features are."""

    sites: Sites
    channels: int
    dtype: str
    scale: tuple = (Fraction(1),) * 3
    # Tensors with one `array` share their `coords` array. Those of one `family` may.
    array: object = field(default_factory=object)
    family: object = field(default_factory=object)
    name: int = -1  # The number of the step that made it.

    def but(self, **changes):
        return replace(self, **changes)

    def on(self, sites, **changes):
        """A tensor with a `coords` array of its own."""
        return replace(self, sites=sites, array=object(), family=object(), **changes)

    def scaled(self, stride, power):
        return tuple(old * Fraction(s) ** power for old, s in zip(self.scale, stride, strict=True))


class Parameter(NamedTuple):
    values: np.ndarray
    dtype: str
    layout: str


@dataclass
class Step:
    """`call(fe, *inputs, *guides, *parameters)` must give `result`, or refuse if that is None."""

    kind: str
    details: str
    call: Callable
    inputs: list
    result: Model | None = None
    formula: Formula | None = None  # Of the inputs' features and the parameters.
    parameters: list = field(default_factory=list)
    guides: list = field(default_factory=list)  # Tensors that give only their sites.
    backend: str = "cpu"
    inspected: list = field(default_factory=list)  # After the call.
    dropped: list = field(default_factory=list)

    def __str__(self):
        names = ", ".join(f"t{x.name}" for x in self.inputs + self.guides)
        text, y = f"{self.kind}({names}) {self.details} [{self.backend}]", self.result
        if y is None:
            return f"refused: {text}"
        return f"t{y.name} = {text} -> {len(y.sites)} x {y.channels} {y.dtype}"


class Program(random.Random):
    """Also the source of its own random choices."""

    def __init__(self, seed):
        super().__init__(seed)
        self.arrays = np.random.default_rng(seed)
        self.steps, self.live, self.convolved = [], {}, []
        self.geometries, self.factors, self.widths = [], [], []  # Few, so that caches are hit.
        self.backends, self.max_rows, self.compares_threads = ("cpu", "portable"), 600, False

    def __str__(self):
        return "\n".join(map(str, self.steps))

    def chance(self, probability):
        return self.random() < probability

    def triple(self, *choices):
        return (
            (self.choice(choices),) * 3 if self.chance(0.5) else tuple(self.choices(choices, k=3))
        )

    def tensor(self, suits=lambda x: True, mostly=lambda x: True):
        """A live tensor, often the latest. Now and then it fails `mostly`, to draw a refusal."""
        lenient = self.chance(0.1)
        found = [x for x in self.live.values() if suits(x) and (lenient or mostly(x))]
        require(found)
        return found[-1] if self.chance(0.4) else self.choice(found)

    def parameter(self, shape, dtype, scale=1.0):
        values = self.arrays.standard_normal(shape)
        if self.chance(0.15):  # Ties and zeros.
            values = values.round()
        return Parameter(rounded(values * scale, dtype), dtype, self.choice(LAYOUTS))

    def add(self, step):
        step.backend = self.choice(self.backends)
        if len(self.live) > 2 and self.chance(0.2):
            step.dropped.append(self.choice(list(self.live.values())))
            del self.live[step.dropped[-1].name]
        if step.result is not None:
            step.result = self.live[len(self.steps)] = step.result.but(name=len(self.steps))
        # Not always, since looking at a tensor builds what the next step might wrongly lack.
        step.inspected = [x for x in self.live.values() if self.chance(0.1)]
        self.steps.append(step)
