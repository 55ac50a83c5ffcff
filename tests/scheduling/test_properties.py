"""What the policy promises at any load. The simulation itself checks that no turn waits while an engine is idle."""

from collections import Counter

import pytest

from proxy.scheduling.threads import Stage
from tests.scheduling.simulation import CACHE, MAX_WAIT, Fleet

pytestmark = pytest.mark.parametrize("seed", range(2))


def test_nothing_waits_or_is_computed_again_while_there_is_room(seed):
    fleet = Fleet(seed).add_agents(10, turns=100).run(300)
    assert max(fleet.waits("big")) == 0 and fleet.cached_share > 0.9


def test_past_the_caches_it_gives_far_more_than_placing_alone_and_refuses_nothing(seed):
    held, placed = (Fleet(seed, nominal=nominal).add_agents(60).run(400) for nominal in (CACHE, None))
    assert held.output["big"] > 1.5 * placed.output["big"]
    assert max(placed.waits("big")) == 0 < max(held.waits("big")) < MAX_WAIT
    assert not any(turn.is_refused for turn in held.turns)


def test_beyond_what_can_be_served_only_new_threads_are_refused_and_no_wait_passes_the_limit(seed):
    fleet = Fleet(seed).add_agents(200).run(150).add_agents(1, "small", turns=3).run(120)
    refused = [turn for turn in fleet.turns if turn.is_refused]
    assert refused and all(turn.is_first and turn.team == "big" for turn in refused)
    assert any(turn.started == turn.sent for turn in refused)
    assert max(fleet.waits("big")) <= MAX_WAIT + 1


def test_a_small_team_and_short_requests_pass_a_queue(seed):
    fleet = Fleet(seed).add_agents(60).run(100)
    fleet.add_agents(2, "small", turns=5).add_agents(2, "chat", turns=1, size=(300, 600)).run(300)
    assert max(fleet.waits("small")) < 15 < max(fleet.waits("big")) and max(fleet.waits("chat")) == 0


def test_teams_share_by_weight(seed):
    fleet = Fleet(seed).add_agents(30, "heavy", weight=3).add_agents(30, "light").run(150)
    before = fleet.output.copy()
    output = fleet.run(450).output - before
    assert 2 < output["heavy"] / output["light"] < 4


def test_flex_yields_and_still_gets_on(seed):
    fleet = Fleet(seed).add_agents(10, "flex", flex=True).run(60).add_agents(40).run(60)
    before = fleet.output.copy()
    output = fleet.run(450).output - before
    assert 0 < output["flex"] / 10 < output["big"] / 40 / 3
    assert max(fleet.waits("flex")) <= MAX_WAIT + 1


@pytest.mark.parametrize("nominal", [CACHE // 3, 2 * CACHE])
def test_hits_correct_a_cache_size_that_is_wrong(seed, nominal):
    fleet = Fleet(seed, nominal=nominal).add_agents(40).run(1200)
    assert all(0.7 < known.tokens / CACHE < 1.35 for known in fleet.policy.caches.values())


def test_an_engine_that_is_added_takes_its_share_and_one_that_leaves_costs_no_turn(seed):
    fleet = Fleet(seed, engines=3)
    fleet.up = ["e0", "e1"]
    fleet.add_agents(36).run(150).up = ["e0", "e1", "e2"]
    assert fleet.run(100).policy.ledger.engines["e2"].held > CACHE / 2
    fleet.up = ["e1", "e2"]
    assert fleet.run(250).policy.ledger.engines["e0"].held == 0
    assert not any(turn.is_refused for turn in fleet.turns) and max(fleet.waits("big")) < MAX_WAIT


def test_the_ledgers_sums_are_those_of_its_threads(seed):
    fleet = Fleet(seed).add_agents(40, turns=4).add_agents(10, "small", flex=True)
    for _ in range(30):
        ledger = fleet.run(7).policy.ledger
        waiting = [thread for thread in ledger.threads.values() if thread.stage is Stage.WAITING]
        assert ledger.queued["m"] == sum(thread.tokens for thread in waiting)
        for name in fleet.up:
            usage = ledger.engines[name]
            held = [thread for thread in ledger.threads.values() if thread.holds_room and thread.engine == name]
            assert (usage.threads, usage.held) == (len(held), sum(thread.tokens for thread in held))
            assert usage.running == sum(thread.tokens for thread in held if thread.is_running)
            assert usage.teams == sum((Counter({thread.team: thread.tokens}) for thread in held), Counter())
