"""What happens when a version of Ray has moved the private code that Stoker uses."""

import pytest

from stoker.domain.errors import ConfigError

context = pytest.importorskip("ray.serve.context")


def test_a_missing_private_name_is_refused_with_the_version_and_the_fix(monkeypatch):
    from stoker.adapters.ray.internals import proxy_address

    monkeypatch.delattr(context, "_get_global_client")
    with pytest.raises(ConfigError, match=r"with Ray 2\.\d+.*_get_global_client.*pip install.*\[ray\]"):
        proxy_address()
