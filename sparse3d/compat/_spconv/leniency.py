"""What spconv refuses, but has a right result that the first release gave."""

import warnings


def warn_of_refusal(message: str) -> None:
    warnings.warn(f"spconv refuses this: {message}", stacklevel=3)
