"""The state machines that build programs, and the rounds in which Hypothesis runs them.

A rule appends a step to the model. The product runs at teardown, since MLX differentiates only
whole functions. What a rule takes as an argument shrinks; a step's other choices come from its
seed, and mostly stay the same when other steps go.
"""

import contextlib
import sys

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from . import (
    attention_steps,
    convolution_steps,
    layer_steps,
    point_steps,
    set_steps,
    spconv_steps,
    starts,
    tensor_steps,
)
from .program import COTANGENTS, DTYPES, Program, Unsuitable

# From its tenth example on, Hypothesis mostly runs near copies of earlier ones.
PROGRAMS_PER_ROUND = 9
ATTEMPTS = 6

# Hypothesis mixes the literals of every imported module into wide integers, so an edit anywhere
# would change the programs.
seeds = st.binary(min_size=3, max_size=3)
dtypes = st.sampled_from(DTYPES[:2] + DTYPES)


def _rule_of(name, weights, variations=()):
    """A rule that takes one of these steps. Each program uses a random subset of the rules.

    A tuple is a chain of steps, each on the result of the last, which would seldom meet by chance.
    For each number in `variations` the step is taken again, alike but for its choice of that
    number. A cache whose key lacks that setting then gives the wrong plan.
    """
    chains = [key if isinstance(key, tuple) else (key,) for key in weights]
    chains = {", ".join(step.__name__ for step in chain): chain for chain in chains}

    def take(self, steps, seed, backend, autocast, penalty):
        if not any(seed):  # Hypothesis simplifies a step more readily than it deletes one.
            return
        p = self.program
        for place, step in enumerate(chains[steps]):
            for attempt in range(ATTEMPTS):
                start = f"{step.__name__} {seed.hex()} {place} {attempt}", autocast, place > 0
                p.begin_step(*start)
                with contextlib.suppress(Unsuitable):
                    first = len(p.steps)
                    p.add(step(p), backend, penalty)
                    for number in variations:
                        p.begin_step(*start)
                        with p.varying(first, number), contextlib.suppress(Unsuitable):
                            p.add(step(p), backend)
                    break

    take.__name__ = name
    names = [key for key, n in zip(chains, weights.values(), strict=True) for _ in range(n)]
    return rule(
        steps=st.sampled_from(names),
        seed=seeds,
        backend=st.sampled_from(["cpu", "portable"]),
        autocast=st.sampled_from([None] * 10 + ["bfloat16", "float16"]),
        penalty=st.sampled_from([None] * 6 + ["linear", "L1"]),
    )(take)


def _start(rows):
    return initialize(
        seed=seeds,
        rows=st.sampled_from(rows),
        dtype=dtypes,
        cotangents=st.sampled_from(list(COTANGENTS)),
        edits=st.booleans(),
    )


class _Machine(RuleBasedStateMachine):
    def __init__(self, check):
        super().__init__()
        self.check, self.program = check, None

    def begin(self, start, seed, rows, dtype, cotangents, edits):
        self.program = Program(seed.hex(), cotangents, edits)
        start(self.program, rows, dtype)

    def teardown(self):
        if self.program is not None and sys.exc_info()[0] is None:  # Else it was abandoned.
            self.check(self.program)


class FewSites(_Machine):
    """Long programs of every native operation."""

    lengths = (10, 14, 20)

    @_start([0, 1, 2, 5, 12, 12, 30, 30, 30, 60, 60, 120])
    def start(self, **arguments):
        self.begin(starts.on_few_sites, **arguments)

    slide = _rule_of("slide", convolution_steps.STEPS)
    layer = _rule_of("layer", layer_steps.STEPS)
    rows = _rule_of("rows", set_steps.STEPS)
    tensor = _rule_of("tensor", tensor_steps.STEPS)
    attend = _rule_of(
        "attend",
        attention_steps.STEPS | {(tensor_steps.lookalike, attention_steps.attend_across) * 2: 2},
    )
    points = _rule_of("points", point_steps.STEPS)
    vary = _rule_of(
        "vary",
        {
            convolution_steps.convolve: 1,
            convolution_steps.convolve_onto: 2,
            convolution_steps.pool: 1,
            layer_steps.coarsen: 1,
            layer_steps.refine: 2,
            attention_steps.attend_in_windows: 1,
            attention_steps.rotate: 1,
        },
        variations=(1, 2, 3),
    )
    # The steps that fill, merge and reuse caches, which must meet whatever rules are left out.
    revisit = _rule_of(
        "revisit",
        {
            convolution_steps.convolve: 4,
            convolution_steps.convolve_again: 6,
            convolution_steps.invert: 3,
            set_steps.combine: 4,
            tensor_steps.declare_extent: 4,
            tensor_steps.twin: 1,
            (convolution_steps.convolve, tensor_steps.duplicate, convolution_steps.invert): 3,
            (convolution_steps.convolve, set_steps.combine, convolution_steps.invert): 1,
            (convolution_steps.pool, convolution_steps.invert): 2,
            (convolution_steps.convolve_widely, convolution_steps.invert): 6,
            (layer_steps.coarsen, tensor_steps.duplicate, layer_steps.refine): 1,
        },
    )


class Edges(_Machine):
    """Short programs at the edges of the kernels' tiles, with sums over many rows."""

    lengths = (2, 3, 4)

    @_start(starts.EDGE_ROWS)
    def start(self, **arguments):
        self.begin(starts.at_the_edges, **arguments)

    slide = _rule_of("slide", convolution_steps.STEPS)
    reduce = _rule_of(
        "reduce",
        {
            convolution_steps.convolve: 3,
            layer_steps.normalise: 3,
            layer_steps.coarsen: 4,
            layer_steps.add_global_pool: 1,
            layer_steps.add_sample_reduction: 1,
            point_steps.voxelize: 1,
        },
    )


class Spconv(_Machine):
    """Programs of the spconv adapter."""

    lengths = (8, 14)

    @_start([1, 2, 5, 12, 12, 30, 30, 60])
    def start(self, **arguments):
        self.begin(starts.in_spconv, **arguments)

    layer = _rule_of("layer", spconv_steps.LAYERS)
    anything = _rule_of("anything", spconv_steps.LAYERS | spconv_steps.OTHERS)


SCHEDULE = (FewSites, Spconv, FewSites, Edges, FewSites)


def machine_of(seed):
    return SCHEDULE[seed % len(SCHEDULE)]


def run_round(seed, check, shrinks=True, machine=None):
    """Call `check(program)` on the programs of a seed, and raise the simplest failure found."""
    machine = machine or machine_of(seed)
    settings = hypothesis.settings(
        max_examples=PROGRAMS_PER_ROUND,
        stateful_step_count=machine.lengths[seed // len(SCHEDULE) % len(machine.lengths)],
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
        deadline=None,
        database=None,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
        verbosity=hypothesis.Verbosity.quiet,
    )
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: machine(check)), settings=settings)
