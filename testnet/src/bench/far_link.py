"""Sends a folder to a partner over a long link, and as many bytes over plain TCP. Prints the seconds that each took.

It runs in namespaces of its own, in an empty folder. Its arguments are the program, the folder, and that folder's bytes.
"""

import collections
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress

ONE_WAY_S = 0.05
BYTES_A_SECOND = 12_500_000
TUNSETIFF, TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
NEAR, FAR = "10.9.1.1", "10.9.1.2"
IN_FAR = ["nsenter", "--net=/run/netns/far"]


def device(name: bytes) -> int:
    own = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(own, TUNSETIFF, struct.pack("16sH", name, TUN_WITHOUT_HEADERS))
    return own


def carry(ends: list[int]) -> None:
    """Passes each packet to the other end. The line queues one round trip's worth, and drops what comes beyond that."""
    lines: list[collections.deque[tuple[float, bytes]]] = [collections.deque(), collections.deque()]
    free = [0.0, 0.0]
    while True:
        due = min((line[0][0] for line in lines if line), default=time.monotonic() + 1)
        select.select(ends, [], [], max(0.0, due - time.monotonic()))
        for side, line in enumerate(lines):
            with suppress(OSError):
                while packet := os.read(ends[side], 1 << 16):
                    now = time.monotonic()
                    if free[side] - now < 2 * ONE_WAY_S:
                        free[side] = max(free[side], now) + len(packet) / BYTES_A_SECOND
                        line.append((free[side] + ONE_WAY_S, packet))
            while line and line[0][0] <= time.monotonic():
                with suppress(OSError):
                    os.write(ends[1 - side], line.popleft()[1])


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def plain_tcp(size: int) -> float:
    with socket.create_server((NEAR, 7500)) as listener:
        reader = subprocess.Popen([*IN_FAR, "bash", "-c", f"cat </dev/tcp/{NEAR}/7500 >/dev/null"])
        with listener.accept()[0] as stream:
            begun = time.monotonic()
            for left in range(size, 0, -(1 << 20)):
                stream.sendall(bytes(min(left, 1 << 20)))
    reader.wait()
    return time.monotonic() - begun


def at(site: str, *words: str) -> str:
    return subprocess.check_output(["./intertie", "--dir", site, *words], text=True)


def main(program: str, folder: str, size: str) -> None:
    os.symlink(program, "intertie")
    ends = [device(b"near"), device(b"far")]
    if os.fork() == 0:
        carry(ends)
    shell("mount -t tmpfs none /run; ip netns add far; ip link set far netns far")
    for prefix, site, address in [([], "near", NEAR), (IN_FAR, "far", FAR)]:
        ip = " ".join([*prefix, "ip"])
        shell(f"{ip} address add {address}/24 dev {site}; {ip} link set {site} up mtu 9000 txqueuelen 5000")
        shell(f"{ip} link set lo up")
        at(site, "init", site, "--cpus", "1", "--listen", f"{address}:7401")
        subprocess.Popen([*prefix, "./intertie", "--dir", site, "serve"], stderr=subprocess.DEVNULL)
        shell(f"for _ in $(seq 300); do ./intertie --dir {site} status >/dev/null 2>&1 && break; sleep 0.1; done")
    at("near", "join", at("far", "invite", "--give", "cpus=1").strip())
    # This puts the folder into the cache at home, so that only its way over the link is timed.
    at("near", "run", "--at", "near", "--with", folder, "--", "true")
    begun = time.monotonic()
    at("near", "run", "--at", "far", "--with", folder, "--", "true")
    print(time.monotonic() - begun, plain_tcp(int(size)))


if __name__ == "__main__":
    main(*sys.argv[1:])
