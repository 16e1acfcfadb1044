"""A memory limit for a test's processes."""

from contextlib import ExitStack, contextmanager

import pytest
from harness import wait_for

from drills.cgroup import memory_cgroup


@contextmanager
def cgroup_or_skip(megabytes):
    """A new cgroup, which is removed once the processes in it have ended."""
    with ExitStack() as stack:
        try:
            group = stack.enter_context(memory_cgroup(megabytes))
        except OSError as error:
            pytest.skip(f"no memory cgroup can be made here: {error}")
        stack.callback(wait_for, lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
        yield group
