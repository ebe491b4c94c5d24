"""A program under construction: its steps, and what each live tensor must look like."""

import contextlib
import hashlib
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
# Their means and deviations. A long sum grows only with a mean, and errs most if terms are equal.
COTANGENTS = {"centred": (0, 1), "biased": (1, 1), "equal": (0.3, 0)}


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
    seed: int = 0  # That step's, which stays the same when others go.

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
    lowers: bool = False  # Whether autocast makes it work in half precision.
    is_repeatable: bool = True  # Whether a second call does the same.
    repeats_on_any_threads: bool = False
    backend: str = "cpu"
    autocast: str | None = None
    lowered: str | None = None  # The dtype that autocast gives its operands.
    penalty: str | None = None  # The loss whose second derivatives are checked.
    inspected: list = field(default_factory=list)  # After the call.
    dropped: list = field(default_factory=list)

    def modes(self):
        modes = [self.backend, self.autocast and f"{self.autocast} autocast"]
        return list(filter(None, [*modes, self.penalty and f"{self.penalty} penalty"]))

    def __str__(self):
        names = ", ".join(f"t{x.name}" for x in self.inputs + self.guides)
        text, y = f"{self.kind}({names}) {self.details} [{', '.join(self.modes())}]", self.result
        if y is None:
            return f"refused: {text}"
        return f"t{y.name} = {text} -> {len(y.sites)} x {y.channels} {y.dtype}"


class Program(random.Random):
    """Also the source of its steps' random choices.

    Args:
        cotangents: A key of `COTANGENTS`.
        edits: Whether all geometry is overwritten between the forward and backward passes.
    """

    def __new__(cls, *_):  # Python 3.10's takes only a seed.
        return super().__new__(cls)

    def __init__(self, seed, cotangents, edits):
        super().__init__()
        self.cotangents, self.edits = cotangents, edits
        self.steps, self.live, self.convolved, self.attending = [], {}, [], []
        self.geometries, self.factors, self.widths = [], [], []  # Few, so that caches are hit.
        self.max_rows, self.compares_threads, self.in_adapter = 600, False, False
        self.begin_step(seed, None)
        self.hidden = self.varied = None

    def __str__(self):
        return "\n".join(
            [*map(str, self.steps), f"{self.cotangents} cotangents, edits={self.edits}"]
        )

    def digest(self):
        seeds = [step.result.seed for step in self.steps if step.result]
        return hashlib.sha256(f"{self} {seeds}".encode()).digest()

    def modes(self):
        modes = [mode for step in self.steps for mode in step.modes()]
        return modes + ["edits"] * self.edits + ["threads"] * self.compares_threads

    def begin_step(self, seed, autocast, follows=False):
        self.seed(seed)
        self.step_seed, self.autocast, self.follows = self.getrandbits(64), autocast, follows
        self.arrays, self.choices_made = np.random.default_rng([self.step_seed, 1]), 0

    @contextlib.contextmanager
    def varying(self, first_step, number):
        """Draw steps as if those from `first_step` on were not there, but for one choice."""
        self.hidden, self.varied = first_step, number
        try:
            yield
        finally:
            self.hidden = self.varied = None

    def choice(self, options):
        drawn, self.choices_made = super().choice(options), self.choices_made + 1
        if self.choices_made != self.varied:
            return drawn
        others = [option for option in options if option is not drawn]
        return others[self.step_seed % len(others)] if others else drawn

    def lowered(self, dtype):
        """What a product of `dtype` operands gives in this step."""
        return self.autocast if self.autocast and dtype == "float32" else dtype

    def weight_dtype(self, x):
        """Under autocast, parameters stay in float32."""
        return "float32" if x.dtype == self.autocast else x.dtype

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
        found = [x for x in found if self.hidden is None or x.name < self.hidden]
        require(found)
        is_latest, salt = self.chance(0.4) or self.follows, self.getrandbits(64) | 1
        self.follows = False  # Only a step's first operand is the last one's result.
        # Not by position, so that the choice survives when shrinking removes another tensor.
        return found[-1] if is_latest else min(found, key=lambda x: x.seed * salt % 2**64)

    def parameter(self, shape, dtype, scale=1.0, ties=True):
        values = self.arrays.standard_normal(shape)
        if ties and self.chance(0.15):  # And zeros.
            values = values.round()
        return Parameter(rounded(values * scale, dtype), dtype, self.choice(LAYOUTS))

    def add(self, step, backend="cpu", penalty=None):
        step.backend = "cpu" if self.compares_threads else backend
        self.compares_threads &= step.repeats_on_any_threads
        if step.result is not None:
            self._set_modes(step, penalty)
        if len(self.live) > 2 and self.chance(0.2):
            step.dropped.append(self.live.pop(self.tensor().name))
        if step.result is not None:
            seed = self.step_seed + (self.varied or 0)
            step.result = step.result.but(name=len(self.steps), seed=seed)
            self.live[step.result.name] = step.result
        # Not always, since looking at a tensor builds what the next step might wrongly lack.
        step.inspected = [x for x in self.live.values() if (x.seed + self.step_seed) % 10 == 0]
        self.steps.append(step)

    def _set_modes(self, step, penalty):
        dtypes = {each.dtype for each in step.inputs + step.parameters}
        # PyTorch's own `cat` refuses the other half precision under autocast.
        if self.autocast and dtypes <= {"float32", "float64", self.autocast}:
            step.autocast = self.autocast
            if step.lowers and "float64" not in dtypes:
                step.lowered, step.result = self.autocast, step.result.but(dtype=self.autocast)
        # A curved step's penalty runs in float64, which autocast would leave alone.
        if step.is_repeatable and not (step.formula.is_curved and step.lowered):
            step.penalty = penalty
