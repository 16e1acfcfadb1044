"""Apart from the handler, whose module must define exactly one class."""

from dataclasses import dataclass


@dataclass
class Generation:
    tokens: list  # the prompt, then what has been generated
    prompt_length: int
    most_tokens: int
    cache: list = None  # keys and values for each layer, of every token but the last
    sent: int = 0  # characters
    finished: bool = False
