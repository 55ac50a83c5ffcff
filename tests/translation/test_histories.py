"""Seeded properties of whole histories."""

import contextlib
import random
from itertools import pairwise

import pytest

from proxy.engines.quirks import reshape_for
from proxy.settings import Settings
from proxy.translation import views
from proxy.translation.entries import (
    CompactionTrigger,
    Deletion,
    Message,
    Reasoning,
    SetAside,
    Summary,
    ToolCall,
    ToolKey,
    ToolResult,
)
from proxy.translation.rewrites import IMAGE_PLACEHOLDER, truncations, with_fewer_images
from proxy.translation.transcript import MessageStyle, Transcript
from proxy.wire.errors import ApiError
from tests.support.client import assistant, function_call, function_output, user
from tests.support.engine import call, thought
from tests.support.shapes import portable_messages
from tests.translation.pure import cut_at_random, entries_of, messages_in, messages_of, output_of

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def any_entries(rng):
    """In any order, with few call ids, so most of these histories are awkward and many are invalid."""
    kinds = [
        lambda word: Message(rng.choice(["user", "user", "system", "assistant"]), [word]),
        lambda word: Message(rng.choice(["user", "assistant"]), [word]),
        lambda word: Reasoning(word),
        lambda word: ToolCall(rng.choice("ab"), ToolKey("function", None, word), "{}", optional=rng.random() < 0.6),
        lambda word: ToolResult(rng.choice("ab"), [word], stored=True),
        lambda word: rng.choice([Deletion(), Deletion(), CompactionTrigger(), Summary(word, [], [])]),
        lambda word: SetAside(),
    ]
    return [rng.choices(kinds, [3, 3, 2, 4, 3, 1, 2])[0](f"<{index}>") for index in range(rng.randrange(1, 14))]


def messages_or_refusal(transcript):
    try:
        return portable_messages(messages_in(transcript, "Rule."))
    except ApiError as error:
        return error.status


def messages_if_any(transcript):
    with contextlib.suppress(ApiError):
        return messages_in(transcript, "Rule.")


def agent_turns(rng, count):
    """Each turn's input and output, as a client and a model that take turns would make them."""
    waiting = []
    for turn in range(count):
        asked = [
            function_output(call_id, rng.choice(["done", [IMAGE]])) for call_id in rng.sample(waiting, len(waiting))
        ]
        if rng.random() < 0.2:
            asked.append({"role": "developer", "content": f"rule {turn}"})
        if not waiting or rng.random() < 0.2:
            asked.append(user(f"question {turn} " * rng.randrange(1, 20)))
        waiting = [f"c{rng.choice([turn, 0])}-{index}" for index in range(rng.choice([0, 0, 1, 3]))]
        steps = [thought("hm")] * rng.randrange(2) + [f"answer {turn}"] * rng.randrange(not waiting, 2)
        steps += [
            call("weather", rng.choice(["{}", "", "{'city': 'Oslo'}"]), name, index)
            for index, name in enumerate(waiting)
        ]
        yield asked, output_of(steps)


def agent_history(rng, count):
    """It ends on an input, as a request's history does."""
    turns = list(agent_turns(rng, count))
    return [item for asked, answered in turns[:-1] for item in asked + answered] + turns[-1][0]


def test_any_history_is_portable_or_refused_and_does_not_depend_on_its_steps():
    rng, delivered = random.Random(0), 0
    for _ in range(6000):
        entries, stepwise = any_entries(rng), Transcript()
        for step in cut_at_random(entries, rng):
            stepwise = stepwise.extend(step)
        at_once = messages_or_refusal(Transcript().extend(entries))
        assert messages_or_refusal(stepwise) == at_once, entries
        delivered += at_once != 400
    assert delivered > 1000


def test_no_text_is_lost_or_repeated():
    rng = random.Random(1)
    for _ in range(2000):
        entries = [entry for entry in any_entries(rng) if not isinstance(entry, Summary | Deletion)]
        if (messages := messages_or_refusal(Transcript().extend(entries))) != 400:
            words = [entry.pieces[0] for entry in entries if isinstance(entry, Message | ToolResult)]
            assert [str(messages).count(word) for word in words] == [1] * len(words), entries


def test_a_chain_equals_its_replay_and_each_turn_is_a_prefix_of_the_next():
    for seed in range(60):
        chain, items, before = Transcript(), [], []
        for asked, answered in agent_turns(random.Random(seed), 8):
            chain, items = chain.extend(entries_of(asked)), items + asked
            messages = portable_messages(messages_in(chain, "Rule."))
            assert messages == messages_of(items, "Rule."), seed
            assert messages[: len(before)] == before, seed
            chain, items, before = chain.extend(entries_of(answered)), items + answered, messages


def test_what_goes_on_from_an_earlier_turn_equals_what_is_worked_out_afresh():
    renames = {ToolKey("function", None, f"<{index}>"): f"renamed_{index}" for index in range(0, 14, 2)}
    styles = [MessageStyle(renames, reshape_for(model, Settings())) for model in ("m", "mistral", "llama-3.3")]

    def all_views(transcript, style):
        shown = (view(transcript, style) for view in (views.in_style, views.without_earlier_reasoning))
        return [*map(messages_if_any, shown), views.total_size(transcript)]

    rng = random.Random(3)
    for seed in range(1500):
        entries = any_entries(rng) if seed % 10 else entries_of(agent_history(rng, 8))
        stepwise, style = Transcript(), rng.choice(styles)
        for step in cut_at_random(entries, rng):
            all_views(stepwise := stepwise.extend(step), rng.choice([style, style, *styles]))
        assert all_views(stepwise, style) == all_views(Transcript().extend(entries), style), entries


@pytest.mark.parametrize("model", ["mistral", "llama-3.3"])
def test_a_shape_is_the_same_in_runs_as_over_the_whole_history(model):
    style = MessageStyle(reshape=reshape_for(model, Settings()))
    for seed in range(60):
        chain, items = Transcript(), [assistant("Hello.")] * (seed % 2)
        chain = chain.extend(entries_of(items))
        for asked, answered in agent_turns(random.Random(seed), 8):
            chain, items = chain.extend(entries_of(asked)), items + asked
            assert messages_in(views.in_style(chain, style)) == style.reshape(messages_of(items), True), seed
            chain, items = chain.extend(entries_of(answered)), items + answered


def test_forks_leave_their_parent_and_each_other_alone():
    history = [user("q"), assistant("a"), user("r"), function_call("1"), function_output("1")]
    parent = Transcript().extend(entries_of(history))
    endings = [[], [user("left")], [assistant("b"), user("right")], [function_output("1", "again")], []]
    forks = [parent.extend(entries_of(ending)) for ending in endings]
    assert list(map(messages_in, forks)) == [messages_of(history + ending) for ending in endings]


def test_truncation_keeps_pairs_rules_and_the_request():
    for seed in range(100):
        entries = entries_of(agent_history(random.Random(seed), 12))
        request = [entry for entry in entries if isinstance(entry, Message) and entry.role == "user"][-1]
        needed = [entry for entry in entries if isinstance(entry, Message) and entry.role == "system"]
        shorter = list(truncations(entries))
        assert shorter and all(len(a) > len(b) for a, b in pairwise([entries, *shorter])), seed
        for kept in shorter:
            messages = portable_messages(messages_in(Transcript().extend(kept), "Rule."))
            assert messages[1]["role"] == "user", seed
            assert all(entry in kept for entry in [*needed, request, entries[-1]]), seed


def test_truncation_does_not_orphan_what_a_deletion_excused():
    rng = random.Random(2)
    for _ in range(3000):
        entries = [entry for entry in any_entries(rng) if not isinstance(entry, Summary)]
        if messages_or_refusal(Transcript().extend(entries)) != 400:
            assert all(messages_or_refusal(Transcript().extend(kept)) != 400 for kept in truncations(entries)), entries


@pytest.mark.parametrize("window", [6000, 9000])
def test_truncation_stays_put_while_the_history_grows(window):
    entries, openings = [], []
    for turn in range(300):
        entries += entries_of([user(f"question {turn:03} " * 8)])
        candidates = (messages_in(Transcript().extend(kept)) for kept in [entries, *truncations(entries)])
        sent = next(messages for messages in candidates if len(str(messages)) <= window)
        assert len(sent) == len(entries) or len(str(sent)) > window / 5
        openings.append(sent[0])
        entries += entries_of([assistant("answer " * 8)])
    assert sum(a != b for a, b in pairwise(openings)) < len(openings) / 4


@pytest.mark.parametrize(("most", "left"), [(None, 3), (4, 4), (1, 1)])
def test_the_oldest_images_become_placeholders(most, left):
    entries = entries_of([*[user([IMAGE, IMAGE]), assistant("seen")] * 2, user([IMAGE])])
    fewer = with_fewer_images(entries, most)
    assert [piece == IMAGE_PLACEHOLDER for entry in fewer[::2] for piece in entry.pieces] == [
        *[True] * (5 - left),
        *[False] * left,
    ]


@pytest.mark.parametrize(
    "ending",
    [
        [user([IMAGE])],
        [function_call("1"), user([IMAGE]), function_output("1")],
    ],
    ids=["user", "user before a result"],
)
def test_a_users_new_image_is_never_given_up(ending):
    assert with_fewer_images(entries_of([user("q"), assistant("a"), *ending]), None) is None
