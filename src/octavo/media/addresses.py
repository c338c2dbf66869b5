"""Which hosts a client may make the server fetch from. These are pure functions, which touch no network."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
# Some releases of Python call these global: IETF protocols, the 6to4 relays, and Azure's service for its own guests.
_NOT_PUBLIC_V4 = tuple(map(IPv4Network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Teredo and 6to4 lead to an IPv4 address of the sender's choice. The last is for documentation.
_NOT_PUBLIC_V6 = tuple(map(IPv6Network, ("2001::/23", "2002::/16", "3fff::/20")))
_STANDS_FOR_V4 = tuple(map(IPv6Network, ("::ffff:0:0/96", "64:ff9b::/96")))  # Mapped addresses, and NAT64.


def is_public(text: str) -> bool:
    """Whether an address, as a resolver gives it, is that of one host on the open internet."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if not any(address in network for network in _STANDS_FOR_V4):
            return address in _GLOBAL_UNICAST and address.is_global and not any(address in n for n in _NOT_PUBLIC_V6)
        address = IPv4Address(address.packed[-4:])
    return address.is_global and not address.is_multicast and not any(address in n for n in _NOT_PUBLIC_V4)


def canonical_host(name: str) -> str | None:
    """The one spelling by which hosts are compared, or None for text that is neither a name nor an address."""
    with suppress(ValueError):
        return str(ip_address(name.removeprefix("[").removesuffix("]")))
    try:
        host = name.removesuffix(".").encode("idna").decode().lower()
    except UnicodeError:
        return None
    return host if _HOST_NAME.fullmatch(host) else None
