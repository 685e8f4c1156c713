import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def loopback_alone():
    reachable = [name for _, name in socket.if_nameindex() if name != "lo"]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # Some kernels give every namespace tunnel devices that are down. Connecting a datagram socket sends nothing.
        assert not reachable or probe.connect_ex(("192.0.2.1", 9)), "run these with `make test-cluster`"
