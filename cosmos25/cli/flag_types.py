"""Types for argparse, so that a flag's range is declared with the flag."""

import math
from argparse import ArgumentTypeError
from dataclasses import dataclass


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included."""

    number_type: type[int] | type[float]
    low: float
    high: float
    description: str = ""  # for the error, where the two ends would read badly

    def __call__(self, text: str) -> float:
        try:
            value = self.number_type(text)
        except ValueError:
            value = math.nan
        if not self.low <= value <= self.high:
            kind = "a whole number" if self.number_type is int else "a number"
            description = self.description or f"{kind} from {self.low:,} to {self.high:,}"
            raise ArgumentTypeError(f"must be {description}, not {text}")
        return value


LARGEST_COUNT = 2**48 - 1  # a step counter holds it with room to spare
LARGEST_FLOAT = 1e37  # and so does fp32

positive_int = Range(int, 1, LARGEST_COUNT, "a positive whole number below 2**48")
non_negative_int = Range(int, 0, LARGEST_COUNT, "0 or a positive whole number below 2**48")
positive_float = Range(float, math.ulp(0), LARGEST_FLOAT, "a positive number up to 1e37")
non_negative_float = Range(float, 0, LARGEST_FLOAT, "0 or a positive number up to 1e37")
probability = Range(float, 0, 1)
below_one = Range(float, 0, math.nextafter(1, 0), "a number from 0 to below 1")
lora_rank = Range(int, 1, 2**13 - 1)
ema_rate = Range(float, 1e-6, 0.288)  # At the top, the average is nearly a plain mean over the whole run.
random_seed = Range(int, 0, 2**64 - 1, "a whole number from 0 to 2**64 - 1")
timestep_or_sigma = Range(float, -LARGEST_FLOAT, 1000, "a timestep, such as 0.0001, or negative for sigma")


def proportions(text: str) -> list[float]:
    """Numbers with commas between, scaled to sum to 1."""
    shares = [float(share) for share in text.split(",")]
    if min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise ArgumentTypeError("shares are numbers from 0 up, and not all 0")
    return [share / sum(shares) for share in shares]
