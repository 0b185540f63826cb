"""Loaded by every Python process that an engine starts, to keep it on this machine."""

import ipaddress
import socket
import sys
import types

# Ray has no switch for its search for GPUs, but takes a missing library for none.
sys.modules["dpctl"] = sys.modules["pymxsml"] = None
sys.modules["ray._private.thirdparty.pyamdsmi"] = types.ModuleType("pyamdsmi")


def _is_loopback(host):
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _guard(event, args):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        if args[0].family not in (socket.AF_INET, socket.AF_INET6):
            return
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_loopback(host):
        raise RuntimeError(f"{event} of {host!r}, which is not the loopback interface")


sys.addaudithook(_guard)
