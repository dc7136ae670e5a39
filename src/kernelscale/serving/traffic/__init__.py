"""The options of the requests that reach a server."""

from dataclasses import dataclass

from kernelscale.serving.option import LARGEST, Options, between, count, one_of, option


@dataclass(frozen=True)
class Traffic(Options):
    """The lengths of the requests, and how they arrive. It has either a `batch` or a `rate`.

    >>> Traffic(isl=1000, osl=200, rate=2).arrivals
    'poisson'
    """

    isl: int = option(count(), "The tokens in the mean prompt, with any cached prefix.", is_required=True)
    osl: int = option(count(), "The tokens in the mean output.", is_required=True)
    batch: int | None = option(
        count(), "Concurrent users over all workers. Each sends a new request when the last one ends."
    )
    rate: float | None = option(
        between(1e-6, LARGEST, "requests a second"), "In place of batch, requests a second over all workers."
    )
    arrivals: str = option(
        one_of("poisson", "even"), "How requests arrive at a rate: poisson or even.",
        default="poisson", needs="rate",
    )  # fmt: skip
    length_spread: float = option(
        between(0, 1, "a share of the mean"), "Each length is uniform within this share of its mean.",
        default=0.0,
    )  # fmt: skip
    requests: int | None = option(
        count(most=2**40), "The requests of a benchmark, whose users start together. Default: a steady state."
    )
    prefix_tokens: int = option(count(0), "The tokens of each prompt that are in the KV cache.", default=0)
