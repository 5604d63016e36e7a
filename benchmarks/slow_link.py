"""Two network namespaces joined by a link with a rate limit and a delay. It needs Linux, root and iproute2.

The delay is added by relaying packets between two TUN devices, since many kernels are built without netem.
"""

import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

ADDRESSES = ("10.213.0.1", "10.213.0.2")
INTERFACE = "slow0"
_MTU = 65000
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def _run(*command: object) -> None:
    subprocess.run([str(each) for each in command], check=True)


@contextmanager
def slow_link(delay_seconds: float, gigabits: float) -> Iterator[list[str]]:
    """The names of the two namespaces."""
    names, devices, stop = [f"autopar{os.getpid()}-{side}" for side in (0, 1)], [], threading.Event()
    with ExitStack() as cleanup:
        for side, name in enumerate(names):
            _run("ip", "netns", "add", name)
            cleanup.callback(_run, "ip", "netns", "delete", name)
            devices.append(os.open("/dev/net/tun", os.O_RDWR))
            cleanup.callback(os.close, devices[-1])
            fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH22x", name[-15:].encode(), _TUN_WITHOUT_HEADER))
            _run("ip", "link", "set", name[-15:], "netns", name, "name", INTERFACE)
            _run("ip", "-n", name, "address", "add", f"{ADDRESSES[side]}/30", "dev", INTERFACE)
            _run("ip", "-n", name, "link", "set", INTERFACE, "mtu", _MTU, "up")
            _run("ip", "-n", name, "link", "set", "lo", "up")
            limit = ("tbf", "rate", f"{gigabits}gbit", "burst", "512kb", "latency", "200ms")
            _run("tc", "-n", name, "qdisc", "add", "dev", INTERFACE, "root", *limit)
        relay = threading.Thread(target=_relay, args=(devices, delay_seconds, stop))
        relay.start()
        cleanup.callback(relay.join)
        cleanup.callback(stop.set)
        yield names


def _relay(devices: list[int], delay_seconds: float, stop: threading.Event) -> None:
    queue: deque[tuple[float, int, bytes]] = deque()
    while not stop.is_set():
        patience = max(0.0, queue[0][0] - time.monotonic()) if queue else 0.1
        for device in select.select(devices, [], [], patience)[0]:
            queue.append((time.monotonic() + delay_seconds, sum(devices) - device, os.read(device, _MTU)))
        while queue and queue[0][0] <= time.monotonic():
            os.write(*queue.popleft()[1:])
