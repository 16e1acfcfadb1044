"""A model's own request limit, for a request whose model was known only once its body had been read."""

from stoker.adapters.errors import too_large
from stoker.domain.limits import Sizes
from stoker.wire.orders import Input


def check_size(inputs: list[Input], sizes: Sizes) -> None:
    if sum(len(content) for _, _, content in inputs) > sizes.request:
        raise too_large(sizes.request)
