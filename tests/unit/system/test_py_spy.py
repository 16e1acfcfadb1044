"""What a user is told where ptrace is forbidden."""

import pytest

from stoker.system.py_spy import what_to_allow

PTRACE, NONE = f"{1 << 19:016x}", "0" * 16


@pytest.mark.parametrize(
    "uid, effective, bounding, scope, said",
    [
        (1000, NONE, PTRACE, "1", "kernel.yama.ptrace_scope is 1, and this command lacks CAP_SYS_PTRACE. Run it as"),
        (1001, NONE, PTRACE, None, "The worker runs as another user, and this command lacks CAP_SYS_PTRACE. Run it as"),
        (1000, NONE, NONE, "1", "--cap-add SYS_PTRACE"),
        (0, PTRACE, PTRACE, "3", "Only a reboot can lower it"),
        (0, PTRACE, PTRACE, "0", "Allow the system calls ptrace and process_vm_readv"),
    ],
)
def test_the_advice_follows_the_obstacle(tmp_path, uid, effective, bounding, scope, said):
    files = {
        "self/status": f"Uid:\t{uid}\nCapEff:\t{effective}\nCapBnd:\t{bounding}\n",
        "7/status": "Uid:\t1000\n",
        **({"sys/kernel/yama/ptrace_scope": f"{scope}\n"} if scope else {}),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert said in what_to_allow(7, tmp_path)
