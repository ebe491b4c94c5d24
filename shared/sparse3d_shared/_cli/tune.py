"""`sparse3d tune`: time each setting's candidates, and store the winners."""

import contextlib
import os
import statistics
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from .._backends.choice import (
    BACKEND_NAMES,
    Backend,
    BackendBroken,
    BackendUnfit,
    BackendWarning,
    is_out_of_memory,
    use_backend,
)
from .._backends.tuning import Setting, Tuning, cache_folder
from .devices import Device
from .self_check import verdict_on
from .trials import Trial

_LEAST_GAIN = 1.03  # Anything smaller is noise, and the default stays.
_HOPELESS = 1.5  # After two rounds, a candidate this far behind is timed no more.
_FAR_BEHIND = 4  # And this far behind the default on one workload, it sees no other.
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 12
_SECONDS_PER_BACKEND = 20  # No round past the least starts after this much timing.


def tune(devices: Iterable[Device], only: Sequence[str]) -> int:
    """Returns the exit status: 1 if a candidate was wrong or something failed."""
    _require_writable_folder()
    seen: list[Tuning] = []
    verdicts = []
    for device in devices:
        for name in BACKEND_NAMES:
            with use_backend(name):
                verdicts += _tune_backend(device, name, only, seen)
    if not verdicts:
        matching = f" with {' or '.join(map(repr, only))} in its name" if all(only) else ""
        raise SystemExit(f"No backend on this machine has a setting{matching}.")
    print("\nLater runs use these settings." if all(verdicts) else "\nFAILED: see above.")
    return int(not all(verdicts))


def _tune_backend(device: Device, name: str, only: Sequence[str], seen: list[Tuning]) -> list[bool]:
    """Whether all went well, for each setting."""
    like = device.array(np.zeros((1, 1)), "float32")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BackendWarning)  # A bad file is about to be replaced.
            backend: Any = device.backend_for(like)
    except Exception as error:
        if isinstance(error.__cause__, BackendUnfit):
            return []
        passed, result = verdict_on(error)
        print(f"\n{device.label}, {name}: {result}")
        return [] if passed else [False]
    if not hasattr(backend, "tuning") or (tuning := backend.tuning(like)) in seen:
        return []
    seen.append(tuning)
    settings = [
        setting
        for setting in tuning.settings.values()
        if setting.workloads and any(text in f"{name}/{setting.name}" for text in only)
    ]
    if not settings:
        return []
    print(f"\n{device.label}, {name}: storing in {tuning.path}\n")
    tuning.values = tuning.defaults | _stored(tuning)
    tuning.cache.clear()
    if hasattr(backend, "compile_ahead"):
        steps = backend.compile_ahead(like, settings)
        for _ in tqdm(steps, "Compiling", unit=" kernels", leave=False, disable=None):
            pass
    print("| Setting | Default | Chosen | Gain |\n|---|---|---|---|", flush=True)
    seconds, verdicts = _SECONDS_PER_BACKEND / len(settings), []
    with tqdm(total=sum(len(each.choices) for each in settings), leave=False, disable=None) as bar:
        for setting in settings:
            bar.set_description(setting.name)
            contest = _Contest(tuning, setting)
            contest.hold(device, backend, seconds, bar.update)
            if contest.times:
                tuning.choose(setting.name, contest.winner)
                _store(tuning, setting.name)
            bar.write(contest.report())
            verdicts.append(not contest.faults)
    return verdicts


class _Contest:
    """One setting's candidates. Only those that ran and were right have `times`."""

    def __init__(self, tuning: Tuning, setting: Setting) -> None:
        self._tuning, self._setting = tuning, setting
        self.times: dict[Any, float] = {}
        self.faults: list[str] = []
        self._notes: list[str] = []
        self._pace: dict[Trial, float] = {}  # Set by the default, which runs first.

    def hold(
        self, device: Device, backend: Backend, seconds: float, advance: Callable[[], Any]
    ) -> None:
        try:
            trials = [Trial(device, backend, workload) for workload in self._setting.workloads]
            right = []
            for value in self._setting.choices:
                right += [value] if self._qualifies(value, trials) else []
                advance()
            self.times = self._race(right, trials, seconds) if right else {}
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._notes.append("the workload ran out of memory")

    def _qualifies(self, value: Any, trials: list[Trial]) -> bool:
        try:
            with self._tuning.trying(self._setting.name, value):
                for trial in trials:
                    if not trial.is_right():
                        self.faults.append(f"WRONG with {value}")
                        return False
                    seconds = trial.seconds()
                    if seconds > _FAR_BEHIND * self._pace.setdefault(trial, seconds):
                        return False
            return True
        except Exception as error:  # Whatever fails belongs in the report.
            if is_out_of_memory(error):
                raise
            # A card may refuse a candidate, most often for its shared memory, but not the default.
            if value == self._setting.default or not isinstance(error.__cause__, BackendBroken):
                self.faults.append(f"{verdict_on(error)[1]}, with {value}")
        return False

    def _race(self, values: list[Any], trials: list[Trial], seconds: float) -> dict[Any, float]:
        """They take turns, so a busy moment hits them all. Each keeps its least times."""
        least = {value: np.full(len(trials), np.inf) for value in values}
        for done in range(1, _MOST_ROUNDS + 1):
            for value in values:
                with self._tuning.trying(self._setting.name, value):
                    times = [trial.seconds() for trial in trials]
                least[value], seconds = np.minimum(least[value], times), seconds - sum(times)
            means = {value: statistics.geometric_mean(times) for value, times in least.items()}
            if done >= 2:
                limit = _HOPELESS * min(means.values())
                values = [each for each in values if means[each] <= limit]
            if done >= _LEAST_ROUNDS and (seconds <= 0 or len(values) == 1):
                break
        return means

    @property
    def winner(self) -> Any:
        best, default = min(self.times, key=self.times.__getitem__), self._setting.default
        return default if self.times.get(default, np.inf) < _LEAST_GAIN * self.times[best] else best

    def report(self) -> str:
        name, default = self._setting.name, self._setting.default
        chosen = "; ".join([str(self.winner) if self.times else "-", *self._notes, *self.faults])
        is_timed = default in self.times
        gain = f"{self.times[default] / self.times[self.winner]:.2f}x" if is_timed else "-"
        return f"| {name} | {default} | {chosen} | {gain} |"


def _stored(tuning: Tuning) -> dict[str, Any]:
    try:
        return tuning.stored()
    except ValueError:
        return {}


def _store(tuning: Tuning, name: str) -> None:
    """Add one winner to the file, which is whole at every moment."""
    draft = tuning.path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(tuning.text(_stored(tuning) | {name: tuning.values[name]}))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, tuning.path)
    except OSError as error:
        raise _unwritable(error) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _require_writable_folder() -> None:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        raise _unwritable(error) from error


def _unwritable(error: OSError) -> SystemExit:
    return SystemExit(
        f"sparse3d cannot store its settings in {cache_folder()} ({error}). "
        "Set SPARSE3D_CACHE_DIR to a folder that you can write to, now and in later runs."
    )
