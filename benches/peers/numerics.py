"""The numeric examples beside the same work in JAX, on one core in f64.

    cargo build --release --examples && python benches/peers/numerics.py

Every side runs in a process of its own, in turn, and its best round counts.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Work = tuple[Callable[..., Any], tuple[Any, ...]]


class Timing(NamedTuple):
    results: list[float]
    first_ms: float
    median_ms: float


def kalman(jax: Any, jnp: Any) -> Work:
    def deviance(model: Any, track: Any) -> Any:
        transition, observation, drift, noise = model

        def step(state: Any, seen: Any) -> Any:
            mean, covariance, total = state
            mean = transition @ mean
            covariance = transition @ covariance @ transition.T + drift
            error, shared = seen - observation @ mean, observation @ covariance
            spread = shared @ observation.T + noise
            gain, weighted = jnp.linalg.solve(spread, shared).T, jnp.linalg.solve(spread, error)
            total += error @ weighted + jnp.linalg.slogdet(spread)[1]
            covariance -= gain @ shared
            return (mean + gain @ error, (covariance + covariance.T) * 0.5, total), None

        return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4), 0.0), track)[0][2]

    t = jnp.arange(10_000.0)
    track = jnp.stack([jnp.cos(0.01 * t) * 10 + jnp.sin(7 * t), jnp.sin(0.01 * t) * 10 + jnp.cos(3 * t)], 1)
    transition = jnp.diag(jnp.array([1, 1, 0.99, 0.99])) + 0.1 * jnp.eye(4, k=2)
    drift, noise = jnp.diag(jnp.array([0.01, 0.01, 0.1, 0.1])), jnp.array([[0.5, 0.1], [0.1, 0.5]])
    return lambda *both: jax.grad(deviance)(*both)[::-1], ((transition, jnp.eye(2, 4), drift, noise), track)


def lorenz(jax: Any, jnp: Any) -> Work:
    def velocity(point: Any) -> Any:
        x, y, z = point
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def step(point: Any, _: None) -> Any:
        first = velocity(point)
        second = velocity(point + first * 0.001)
        third = velocity(point + second * 0.001)
        fourth = velocity(point + third * 0.002)
        return point + (first + 2 * (second + third) + fourth) * (0.002 / 6), None

    starts = jnp.ones((4096, 3)).at[:, 0].add(jnp.arange(4096) / 4096)
    return lambda starts: [jax.vmap(lambda start: jax.lax.scan(step, start, length=1000)[0])(starts)], (starts,)


def option_price(jax: Any, jnp: Any) -> Work:
    def price(market: Any, key: Any) -> Any:
        stock, rate, volatility = market
        drift = (rate - volatility**2 / 2) * 0.01

        def step(state: Any, key: Any) -> Any:
            level = state[0] + drift + volatility * (jax.random.normal(key, (100_000,)) * 0.1)
            return (level, state[1] + jnp.exp(level)), None

        start = jnp.full(100_000, jnp.log(stock)), jnp.zeros(100_000)
        (_, total), _ = jax.lax.scan(step, start, jax.random.split(key, 100))
        return (jnp.maximum(total / 100 - 100, 0).mean() * jnp.exp(-rate),) * 2

    def both(market: Any, key: Any) -> Any:
        slopes, value = jax.jacfwd(price, has_aux=True)(market, key)
        return [jnp.concatenate([value[None], slopes])]

    return both, (jnp.array([100, 0.05, 0.2]), jax.random.key(1))


# The work in JAX, the example's line that does the same, and how closely the two must agree.
CASES = {
    "kalman": (kalman, "gradient", 1e-6),
    "lorenz": (lorenz, "compiled", 1e-6),
    "option_price": (option_price, "compiled", 0.03),
}


def time_jax(name: str) -> Timing:
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    import jax

    jax.config.update("jax_enable_x64", True)
    function, arguments = CASES[name][0](jax, jax.numpy)
    compiled, times = jax.jit(function), []
    for _ in range(8):
        start = time.perf_counter()
        results = jax.block_until_ready(compiled(*arguments))
        times.append((time.perf_counter() - start) * 1e3)
    return Timing(results[0].ravel()[:4].tolist(), times[0], statistics.median(times[1:]))


def time_all(name: str, examples: Path) -> dict[str, Timing]:
    peer = subprocess.check_output([sys.executable, __file__, "--jax", name], text=True)
    lines = subprocess.check_output([examples / name], text=True)
    found = re.findall(r"(.*): (\[.*\]) after (\S+) ms, and then in (\S+) ms", lines)
    own = {side: Timing(*map(json.loads, numbers)) for side, *numbers in found}
    return {**own, "JAX": Timing(*json.loads(peer))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=Path, default=Path("target/release/examples"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jax", choices=CASES, help="time only this work in JAX, and print JSON")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if arguments.jax:
        print(json.dumps(time_jax(arguments.jax)))
        return
    for name, (_, ours, tolerance) in CASES.items():
        rounds = [time_all(name, arguments.examples) for _ in range(arguments.rounds)]
        for own, other in zip(rounds[0][ours].results, rounds[0]["JAX"].results):
            if abs(own - other) > tolerance * (1 + abs(other)):
                sys.exit(f"{name}: JAX gives {other}, and the example {own}")
        for side in rounds[0]:
            first, median = (min(timings[side][at] for timings in rounds) for at in (1, 2))
            print(f"{name:13} {side:11} {median:9.2f} ms   first result {first:7.1f} ms")


if __name__ == "__main__":
    main()
