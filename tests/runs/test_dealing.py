"""Every host uploads about as many bytes, and only files that it has."""

import random
from collections import Counter

import pytest

from ckpt.runs.sync.dealing import Offer, deal_files


@pytest.mark.parametrize("seed", range(20))
def test_the_hosts_loads_are_even(seed):
    rng = random.Random(seed)
    hosts, ranks_each = rng.randint(2, 8), rng.randint(1, 4)
    copies = rng.choice([2, hosts])
    writers = {f"__{rank}_{n}.distcp": rank for rank in range(hosts * ranks_each) for n in range(8)}
    sizes = {name: rng.randint(500, 1500) for name in writers}
    new_ranks = rng.sample(range(hosts * ranks_each), hosts * ranks_each) if seed % 2 else range(hosts * ranks_each)
    offers = {}
    for old, rank in enumerate(new_ranks):
        host = old // ranks_each
        names = [name for name, writer in writers.items() if (host - writer // ranks_each) % hosts < copies]
        offers[rank] = Offer(str(host), frozenset(names))

    shares = deal_files({**sizes, "__0_lost.distcp": 1}, offers)
    assert sorted(name for names in shares.values() for name in names) == sorted(sizes)
    loads = Counter()
    for rank, names in shares.items():
        assert offers[rank].names.issuperset(names)
        loads[offers[rank].host] += sum(map(sizes.get, names))
    assert max(loads.values()) < 1.25 * sum(sizes.values()) / hosts


def test_a_shared_disk_lets_idle_hosts_help():
    sizes = {f"__0_{n}.distcp": 100 for n in range(4)}
    shares = deal_files(sizes, {rank: Offer(str(rank // 4), frozenset(sizes)) for rank in range(8)})
    assert sorted(rank // 4 for rank in shares) == [0, 0, 1, 1]
