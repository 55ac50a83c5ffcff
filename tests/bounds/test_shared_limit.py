"""The rule by which a limit keeps room for other tenants."""

import random

import pytest

from proxy.bounds.shared_limit import SharedLimit
from proxy.settings import LiveSettings, Settings


def shared_limit(capacity, *tenants):
    return SharedLimit(LiveSettings(Settings(api_key=[f"{name}:{name}-key" for name in tenants])), lambda _: capacity)


def take_all(limit, tenant):
    while limit.has_room(tenant):
        limit.add(tenant)
    return limit.held_by(tenant)


def test_each_greedy_tenant_leaves_an_eighth_of_what_it_found():
    limit = shared_limit(4096)
    assert [take_all(limit, tenant) for tenant in "abcde"] == [3584, 448, 56, 7, 1]
    assert limit.is_full()


def test_the_only_named_tenant_gets_everything():
    assert (take_all(shared_limit(8, "a"), "a"), take_all(shared_limit(8, "a", "b"), "a")) == (8, 7)


@pytest.mark.parametrize("seed", range(20))
def test_no_one_tenant_can_shut_out_a_newcomer(seed):
    chance = random.Random(seed)
    limit = shared_limit(capacity := chance.randrange(2, 300))
    for _ in range(2000):
        if chance.random() < 0.3 and limit.held_by("greedy"):
            limit.add("greedy", -1)
        elif limit.has_room("greedy"):
            limit.add("greedy")
        assert limit.used <= capacity and limit.has_room("quiet")
