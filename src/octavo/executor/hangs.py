"""The likely causes of ranks that say nothing."""

from collections.abc import Sequence
from pathlib import Path

from octavo.executor.group import Seat


def is_stopped(process_id: int) -> bool:
    try:
        status = Path(f"/proc/{process_id}/stat").read_text(errors="replace")
    except OSError:
        return False
    return status.rpartition(")")[2].split()[0] in "Tt"


def explain_hung_start(seats: Sequence[Seat]) -> str:
    on_cards = seats[0].card is not None
    if len(addresses := sorted({seat.address for seat in seats})) > 1:
        return (
            f"most likely a firewall stands between {', '.join(addresses)}, or the ranks chose the wrong network; "
            f"open all TCP ports between them, or name the interface in {'NCCL' if on_cards else 'GLOO'}_SOCKET_IFNAME"
        )
    if on_cards:
        return (
            "most likely ACS or the IOMMU diverts the traffic between the GPUs; turn those off, or set "
            "NCCL_P2P_DISABLE=1 (NCCL_DEBUG=INFO shows where it stops)"
        )
    return "most likely a firewall drops connections on loopback, or the machine is swapping; check both"
