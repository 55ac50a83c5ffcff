"""Which thread a turn belongs to, and what that means for its engine and its room."""

from itertools import accumulate, count

import pytest
from msgspec.structs import replace

from proxy.scheduling import ledger
from proxy.scheduling.engine_cache import EngineCache
from proxy.scheduling.fingerprint import fingerprint
from proxy.scheduling.policy import CROWD, GRACE_AFTER_CALL, Outcome, Policy
from proxy.scheduling.threads import Stage, Thread

ENGINES = ["a", "b", "c"]
IDS = count(1)


@pytest.fixture
def policy():
    return Policy("here", 100, lambda _: None)


def text(word, tokens=1000):
    return (f"{word} ".encode() * 4 * tokens)[: 4 * tokens]


def arrive(policy, *messages, head=b"", tenant="t", name=None, engines=ENGINES, now=0, worker="here", **terms):
    """Every second message is the model's."""
    answers = list(accumulate(map(len, messages)))[:-1:2]
    dialogue = b"".join(messages)
    prompt = fingerprint(tenant, head, dialogue, answers[:1] + answers[-1:], len(head + dialogue) // 4, name)
    return policy.arrive(Thread(next(IDS), worker, tenant, "m", prompt, 100, **terms), engines, now)[0]


def run(policy, *messages, calls_tool=True, **options):
    thread = arrive(policy, *messages, **options)
    policy.finish(thread, Outcome(calls_tool=calls_tool), options.get("now", 0))
    return thread


def held(policy):
    return [policy.ledger.engines[name].held for name in ENGINES]


def test_new_threads_go_by_tokens_and_not_by_count(policy):
    large = run(policy, text("large", 9000))
    assert large.engine not in {run(policy, text(number)).engine for number in range(12)}
    assert sorted(held(policy)) == [6000, 6000, 9000]


def test_engines_of_unequal_size_fill_alike(policy):
    policy.caches = {"a": EngineCache(100_000), "b": EngineCache(200_000), "c": EngineCache(300_000)}
    for number in range(60):
        run(policy, text(number))
    assert held(policy) == [10_000, 20_000, 30_000]


def test_requests_that_run_at_once_are_threads_of_their_own_and_each_goes_on_where_it_was(policy):
    firsts = [arrive(policy, text("same"), name="key") for _ in ENGINES]
    for thread in firsts:
        policy.finish(thread, Outcome(calls_tool=True), 0)
    seconds = {word: run(policy, text("same"), text(word), b"go on", name="key") for word in "xyz"}
    assert {thread.engine for thread in seconds.values()} == set(ENGINES)
    for word in "zxy":
        third = run(policy, text("same"), text(word), b"go on", b"more", b"go on", name="key")
        assert (third.id, third.engine) == (seconds[word].id, seconds[word].engine)


def test_agents_that_share_a_name_and_nothing_else_spread(policy):
    assert {run(policy, text(number), name="key").engine for number in range(3)} == set(ENGINES)


def test_a_thread_that_edits_its_past_keeps_its_engine_and_holds_room_once(policy):
    before = run(policy, text("ask", 5000), b"answer", text("result"))
    after = run(policy, text("ask", 4900), text("other words"))
    assert (after.engine, sum(held(policy))) == (before.engine, 5900) and 2500 < after.reused <= 4900


def test_a_thread_whose_system_message_changes_keeps_its_engine_and_expects_no_hit(policy):
    before, after = run(policy, b"hi", head=b"At one."), run(policy, b"hi", b"hello", b"so?", head=b"At two.")
    assert (after.id, after.engine, after.reused) == (before.id, before.engine, 0)


def test_another_tenants_words_are_no_relative(policy):
    ours, theirs = run(policy, text("same")), run(policy, text("same"), tenant="other")
    assert ours.engine != theirs.engine and not theirs.reused


def test_a_shared_prefix_takes_room_once(policy):
    for number in range(10):
        arrive(policy, text(number, 100), head=text("rules", 5000), engines=["a"])
        arrive(policy, text("document", 8000) + text(number, 10), engines=["b"])
    assert held(policy)[0] == 6000 and held(policy)[1] < 40_000


def test_a_crowded_engine_is_left(policy):
    homes = [run(policy, text(number), engines=["a"]) for number in range(3 * CROWD)]
    went = [arrive(policy, text(number), b"answer", b"next").engine for number in range(len(homes))]
    assert went[:CROWD] == ["a"] * CROWD and set(went) == set(ENGINES)


def test_room_is_kept_for_a_while_after_a_call_and_not_at_all_for_a_single_answer(policy):
    called = run(policy, text("agent"))
    run(policy, text("question"), calls_tool=False)
    policy.expire(GRACE_AFTER_CALL)
    assert sum(held(policy)) == 1000
    policy.expire(GRACE_AFTER_CALL + 1)
    assert sum(held(policy)) == 0
    assert arrive(policy, text("agent"), b"call", b"result", now=3600).engine == called.engine


def test_a_turn_that_was_given_up_is_not_taken_for_computed(policy):
    run(policy, text("ask"))
    policy.abandon(arrive(policy, text("ask"), b"call", text("result", 5000)))
    assert arrive(policy, text("ask"), b"call", text("result", 5000)).reused == 1000


@pytest.mark.parametrize(("opening", "name"), [(b"", "key"), (text("document"), None)], ids=["key", "opening"])
def test_requests_that_run_at_once_spread_though_one_like_them_has_ended(policy, opening, name):
    run(policy, opening + b"first", name=name, calls_tool=False)
    went = [arrive(policy, opening + b"%d" % number, name=name).engine for number in range(6)]
    assert sorted(went) == sorted(2 * ENGINES)


def test_a_thread_larger_than_any_cache_does_not_wait(policy):
    policy.caches = {"a": EngineCache(500)}
    arrive(policy, text("running", 100), engines=["a"])
    assert arrive(policy, text("huge"), engines=["a"]).is_running


def test_a_thread_that_fills_a_cache_runs_when_an_engine_is_idle(policy):
    policy.caches = {"a": EngineCache(1000)}
    run(policy, text("paused", 300), engines=["a"])
    thread = arrive(policy, text("huge"), engines=["a"])
    policy.serve(lambda _: ["a"], 0)
    assert policy.ledger.threads[thread.id].is_running


def test_room_that_is_due_to_another_workers_turn_is_left_for_it(policy):
    policy.caches = {"a": EngineCache(3000)}
    arrive(policy, text("running"), engines=["a"], streamed=False)
    leaving = arrive(policy, text("leaving", 1500), engines=["a"], streamed=False)
    theirs = arrive(policy, text("theirs", 1100), engines=["a"], worker="there")
    ours = arrive(policy, text("ours", 1200), engines=["a"])
    policy.abandon(leaving)
    policy.serve(lambda _: ["a"], 1)
    assert policy.ledger.waiting.keys() == {theirs.id, ours.id}


def test_a_late_word_from_another_worker_undoes_nothing(policy):
    first = run(policy, b"one")
    second = arrive(policy, b"one", b"two", b"three")
    policy.ledger.merge(replace(first, stage=Stage.RELEASED))
    assert policy.ledger.threads[first.id] is second


def test_the_ledger_is_bounded_and_chats_do_not_displace_agents(policy, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_RELEASED", 5)
    agent = run(policy, text("agent", 20_000), calls_tool=False)
    for number in range(50):
        run(policy, text(number, 10), calls_tool=False)
    assert len(policy.ledger.threads) == 6 and agent.id in policy.ledger.threads
    assert sum(len(policy.ledger.engines[name].recent) for name in ENGINES) == 6


def test_a_restart_costs_little_room_and_that_comes_back():
    known = EngineCache(1000)
    for second in range(25):
        known.note_lookup(800, second, hit=False)
    assert known.tokens == 900
    for second in range(500):
        known.note_lookup(800, 25 + second, hit=True)
    assert known.tokens == 1000


def test_a_short_request_passes_a_queue_of_its_own_teams_while_it_fits_at_all(policy):
    policy.caches = {"a": EngineCache(100_000)}
    arrive(policy, text("running", 95_000), engines=["a"])
    policy.serve(lambda _: ["a"], 0)
    assert not arrive(policy, text("long", 1000), engines=["a"]).is_running
    assert [arrive(policy, text(n, 500), engines=["a"]).is_running for n in range(11)] == [True] * 10 + [False]
