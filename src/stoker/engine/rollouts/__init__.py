"""Moves a model's requests from one version to another: by canary, by shadow or at once."""
