"""Finds the process that listens on a local port."""

import contextlib
import socket

import psutil


def listening_tree(host: str, port: int) -> tuple[str, list[int]] | None:
    """Blocking. Its name, and its pid followed by its descendants'. None if it is another user's, or there are two."""
    with contextlib.suppress(psutil.Error, OSError):
        addresses = {"0.0.0.0", "::", *(found[4][0] for found in socket.getaddrinfo(host, port))}
        pids = {
            each.pid
            for each in psutil.net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port
            if each.laddr.ip.removeprefix("::ffff:") in addresses  # Java listens on IPv4 through IPv6
        }
        if len(pids) == 1 and (pid := pids.pop()):
            process = psutil.Process(pid)
            return process.name(), [pid, *(child.pid for child in process.children(recursive=True))]
    return None
