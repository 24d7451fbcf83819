"""Decides which rank uploads each file of a step, so that every host sends about as many bytes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ckpt.formats.dcp.reader import writer_of


class Offer(NamedTuple):
    """What one rank could upload. The ranks with the same `host` share a disk and a network card."""

    host: str
    names: frozenset[str]


def deal_files(sizes: Mapping[str, int], offers: Mapping[int, Offer]) -> dict[int, list[str]]:
    """Returns the files that each rank is to upload, largest first. Those that nobody has offered are left out."""
    ranks_on: dict[str, list[int]] = defaultdict(list)
    offered_by: dict[str, frozenset[str]] = {}
    for rank, offer in offers.items():
        ranks_on[offer.host].append(rank)
        offered_by[offer.host] = offered_by.get(offer.host, offer.names) & offer.names
    names = sorted(sizes, key=lambda name: (-sizes[name], name))
    holders = {name: [host for host, offered in offered_by.items() if name in offered] for name in names}
    holders = {name: hosts for name, hosts in holders.items() if hosts}

    # A file starts with the host that has written it. That is nearly even already, and finds the file in its cache.
    writers = {name: writer_of(name) or 0 for name in holders}
    host_of = {}
    for name, hosts in holders.items():
        writer = offers.get(writers[name])
        host_of[name] = writer.host if writer and writer.host in hosts else hosts[0]
    _even_out(host_of, holders, sizes)

    shares: dict[int, list[str]] = defaultdict(list)
    loads: Counter[int] = Counter()
    for name, host in host_of.items():
        rank = min(ranks_on[host], key=lambda rank: (loads[rank], rank != writers[name]))
        shares[rank].append(name)
        loads[rank] += sizes[name]
    return dict(shares)


def _even_out(host_of: dict[str, str], holders: Mapping[str, list[str]], sizes: Mapping[str, int]) -> None:
    """Moves files to other hosts that have them, as long as that brings the loads of two hosts closer together."""
    loads: Counter[str] = Counter()
    for name, host in host_of.items():
        loads[host] += sizes[name]
    has_moved = True
    while has_moved:
        has_moved = False
        for name, host in host_of.items():
            lightest = min(holders[name], key=loads.__getitem__)
            if loads[lightest] + sizes[name] < loads[host]:
                loads[host] -= sizes[name]
                loads[lightest] += sizes[name]
                host_of[name] = lightest
                has_moved = True
