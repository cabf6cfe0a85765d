"""What the random benchmarks of products and of operators share: how sizes are drawn, and how ratios are summed up."""

import random
from math import isqrt
from statistics import geometric_mean

Range = tuple[int, int]
NEARLY_LEVEL, CLIFF = 0.95, 0.8


def is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, isqrt(number) + 1))


def size(rng: random.Random, bounds: Range) -> int:
    """Log-uniform. A quarter are moved down to a power of two, and a quarter to a prime."""
    low, high = bounds
    drawn = min(int(low * ((high + 1) / low) ** rng.random()), high)
    prime = next((number for number in range(drawn, 1, -1) if is_prime(number)), drawn)
    return max(low, rng.choice([drawn, drawn, 1 << drawn.bit_length() - 1, prime]))


def summary(ratios: list[float]) -> str:
    level, cliffs = sum(ratio >= NEARLY_LEVEL for ratio in ratios), sum(ratio < CLIFF for ratio in ratios)
    return (
        f"{geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x; {level} of {len(ratios)} at {NEARLY_LEVEL}x or more,"
        f" {cliffs} under {CLIFF}x"
    )
