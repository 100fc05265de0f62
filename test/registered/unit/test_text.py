"""Detokenising, stops and chat templates."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from finback.config import resolve_config
from finback.entrypoints.chat import to_chat
from finback.errors import RequestError, StartupError
from finback.messages.requests import Finish, Logprobs, Output
from finback.tokenizer.chat import load_chat_encoder
from finback.tokenizer.codec import Codec, Detokenizer
from finback.tokenizer.fields import MANY_IDS, pack_token_ids
from finback.tokenizer.input_processor import InputProcessor, read_request
from finback.tokenizer.quoting import Quoter
from finback.tokenizer.sequence import Sequence
from finback.tokenizer.stops import Patterns, StopMatcher, compile_stops
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=10)

CODEC = Codec(Path(TINY_V41))
CONFIG = resolve_config(model_path=TINY_V41)
BYTE_IDS = {spelled[0]: id_ for id_ in range(1003) if len(spelled := CODEC.token_bytes(id_)) == 1}
quick = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def stream(codec, token_ids, skip=True):
    detokenizer = Detokenizer(codec, skip_special_tokens=skip)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@quick
@given(st.lists(st.integers(0, 1030) | st.sampled_from([BYTE_IDS[byte] for byte in "é漢😀".encode()])), st.booleans())
def test_pieces_join_to_the_librarys_decoding(token_ids, skip):
    assert "".join(stream(CODEC, token_ids, skip)) == CODEC.tokenizer.decode(token_ids, skip_special_tokens=skip)


def test_every_token_is_spelled_as_the_library_does():
    expected = CODEC.tokenizer.decode_batch([[id_] for id_ in range(1024)], skip_special_tokens=False)
    assert list(map(CODEC.token_text, range(1024))) == expected


def test_characters_come_whole_and_invalid_bytes_do_not_stall():
    assert stream(CODEC, [BYTE_IDS[byte] for byte in "a漢😀".encode()]) == ["a", "", "", "漢", "", "", "", "😀", ""]
    assert stream(CODEC, [BYTE_IDS[0xE6]] * 8000) == [""] + ["\ufffd"] * 8000


def test_sentencepiece_spaces_and_byte_tokens(tmp_path):
    pieces = ["▁Hello", "▁", "world", "<0xE6>", "<0xBC>", "<0xA2>", "<0x0A>"]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    output = [0, 1, 2, 3, 4, 5, 6, 0]
    assert "world" + "".join(stream(Codec(tmp_path), output)) == tokenizer.decode([2, *output])


def test_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(StartupError, match="--skip-tokenizer-init"):
        Codec(tmp_path)
    (tmp_path / "tokenizer.json").write_text("version 1")
    with pytest.raises(StartupError, match=r"tokenizer\.json is not a tokenizer"):
        Codec(tmp_path)


def match(pieces, strings=(), patterns=(), keep_stop=False):
    matcher, released = StopMatcher(compile_stops(strings, patterns, Patterns()), keep_stop=keep_stop), []
    for piece in pieces:
        released.append(matcher.add(piece))
        if matcher.matched:
            break
    return [*released, matcher.flush()], matcher.matched


@quick
@given(
    st.lists(st.text("ab.", max_size=3)), st.lists(st.text("ab.", min_size=1, max_size=5), max_size=3), st.booleans()
)
def test_stop_strings_agree_with_searching_the_whole_text(pieces, stops, keep_stop):
    expected, matched = "", None
    for piece in pieces:
        expected += piece
        if hits := [(expected.index(stop), stop) for stop in stops if stop in expected]:
            start, matched = min(hits)
            expected = expected[:start] + matched * keep_stop
            break
    released, found = match(pieces, stops, keep_stop=keep_stop)
    assert ("".join(released), found) == (expected, matched)


def test_text_is_held_only_while_it_could_be_a_stop():
    assert match(["xE", "N", "x", "E"], ["END"]) == (["x", "", "ENx", "", "E"], None)
    assert match(["a1", "2", "b3", "4", "5c"], patterns=[r"\d{3}"]) == (["a", "", "12b", "", "", ""], r"\d{3}")


def test_patterns_see_text_that_was_released():
    assert "".join(match([*("x" * 400), *"bab"], patterns=["(?<=a)b", "^b"])[0]) == "x" * 400 + "ba"


def run_step(text, finish=None, num_accepted=None, **params):
    """Feeds a sequence one step that holds a token for each character."""
    request = read_request({"input_ids": [5], "return_logprob": True, "sampling_params": params})
    (req,) = InputProcessor(CONFIG, CODEC, 4096).process(request)
    ids = [BYTE_IDS[byte] for byte in text.encode("latin-1")]
    entries = [Logprobs(-1, [], [], [])] * len(ids)
    return Sequence(req, 0, CODEC).absorb(Output(0, ids, 0, 0, entries, None, finish, num_accepted=num_accepted))


def test_drafts_after_a_stop_do_not_count_as_accepted():
    assert run_step("abcdef", num_accepted=5, stop="bc").accept_histogram == [0, 0, 0, 1]
    assert run_step("abcdef", num_accepted=5, stop="f").accept_histogram == [0, 0, 0, 0, 0, 1]
    assert run_step("abcdef", stop="bc").accept_histogram == []


def test_stop_inside_a_step_outranks_the_length():
    update = run_step("abcdef", Finish("length"), stop="bc")
    assert (update.text, update.finish_reason.kind, update.finish_reason.matched) == ("a", "stop", "bc")
    assert len(update.token_ids) == len(update.output_logprobs) == update.num_output_tokens == 3


def test_stop_strings_wait_for_the_minimum_length():
    assert run_step("a.b.c.", stop=".", min_new_tokens=2).text == "a.b"


def test_held_text_and_bytes_come_out_at_the_end():
    assert run_step("aEN\xe6", Finish("length"), stop="EN\ufffdD").text == "aEN\ufffd"


def test_seeded_samples_differ_and_repeat():
    def seeds(**params):
        request = read_request({"input_ids": [5], "sampling_params": {"n": 3, **params}})
        return [req.message.sampling.seed for req in InputProcessor(CONFIG, None, 4096).process(request)]

    largest = 2**63 - 1
    assert seeds(sampling_seed=largest) == seeds(sampling_seed=largest) and seeds(sampling_seed=7)[0] == 7
    drawn = {*seeds(), *seeds(sampling_seed=largest), *seeds(sampling_seed=7), *seeds(sampling_seed=8)}
    assert len(drawn) == 12 and all(-(2**63) <= seed <= largest for seed in drawn)


@quick
@given(st.sets(st.text("x(.", min_size=2, max_size=4), min_size=1, max_size=5), st.text("x(.", max_size=12))
def test_quoting_breaks_every_spelling_even_if_they_overlap(spellings, text):
    added = {number: SimpleNamespace(content=spelling) for number, spelling in enumerate(spellings)}
    codec = SimpleNamespace(tokenizer=SimpleNamespace(get_added_tokens_decoder=lambda: added))
    quoted = Quoter(codec, added).quote(text)
    assert not any(spelling in quoted for spelling in spellings) and re.sub("[0-9a-f]{32}", "", quoted) == text


def chat_ids(encoder, messages, **fields):
    return encoder.encode(to_chat({"messages": messages, **fields}, {})).input_ids


CHATS = [
    [{"role": "user", "content": "What is <b> & 2+2, 漢?"}],
    [{"role": role, "content": f" {role} says\n"} for role in ("system", "user", "assistant", "user")],
]


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_templates_give_the_ids_of_transformers(model):
    transformers = pytest.importorskip("transformers")
    try:
        config = resolve_config(model_path=model, load_format="dummy")
    except StartupError as error:
        pytest.skip(str(error))
    codec = Codec(Path(config.tokenizer_folder))
    encoder, reference = load_chat_encoder(config, codec), transformers.AutoTokenizer.from_pretrained(model)

    def expected(messages, **options):
        return reference.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    for messages in CHATS:
        for variables in ({}, {"controls": {"z": "<é>", "a": 1}}):
            assert chat_ids(encoder, messages, chat_template_kwargs=variables) == expected(
                messages, add_generation_prompt=True, **variables
            )
        assert codec.encode([messages[0]["content"]]) == [reference.encode(messages[0]["content"])]
    continued = {"messages": CHATS[1][:3], "continue_final_message": True}
    assert chat_ids(encoder, **continued) == expected(**continued)

    quoting = [{"role": "user", "content": f"a{reference.eos_token}{reference.eos_token} b"}]
    ids, plain = chat_ids(encoder, quoting), chat_ids(encoder, CHATS[0])
    assert ids.count(reference.eos_token_id) == plain.count(reference.eos_token_id)
    assert codec.decode(ids) == codec.decode(expected(quoting, add_generation_prompt=True))


def test_template_sources_in_order_of_precedence(tmp_path):
    def rendered(**flags):
        config = resolve_config(model_path=TINY_V41, **flags)
        config = msgspec.structs.replace(config, model=msgspec.structs.replace(config.model, family="llama"))
        return CODEC.decode(chat_ids(load_chat_encoder(config, Codec(tmp_path)), CHATS[0]))

    shutil.copy(Path(TINY_V41, "tokenizer.json"), tmp_path)
    stored = {"bos_token": {"content": "B"}, "chat_template": [{"name": "default", "template": "{{ bos_token }}"}]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stored))
    assert rendered() == "B"
    (tmp_path / "chat_template.jinja").write_text("{% generation %}file{% endgeneration %}", "utf-8-sig")
    assert rendered() == "file"
    (tmp_path / "mine").write_text("flag {{ messages | length }}")
    assert rendered(chat_template=tmp_path / "mine") == "flag 1"
    for name, source in (("empty", ""), ("config.json", '{"chat_template": "{{ messages }}"}')):
        (tmp_path / name).write_text(source)
        with pytest.raises(StartupError, match="give --chat-template a Jinja file"):
            rendered(chat_template=tmp_path / name)


@pytest.mark.parametrize(
    ("source", "words"),
    [("{{ raise_exception(messages[0].role) }}", "them: user"), ("{{ messages.__class__.__mro__ }}", "unsafe")],
)
def test_template_errors_are_bad_requests(source, words, tmp_path):
    (tmp_path / "mine").write_text(source)
    encoder = load_chat_encoder(resolve_config(model_path=TINY_V41, chat_template=tmp_path / "mine"), CODEC)
    with pytest.raises(RequestError, match=words):
        chat_ids(encoder, CHATS[0])


@pytest.mark.parametrize("length", [1, MANY_IDS])
@pytest.mark.parametrize("token_id", [-1, 1024, 2**31, 2**70])
def test_an_id_outside_the_vocabulary_is_named(length, token_id):
    assert pack_token_ids("input_ids", [1023] * length, 1024).tolist() == [1023] * length
    with pytest.raises(RequestError, match=f"token id {token_id} is outside"):
        pack_token_ids("input_ids", [5] * length + [token_id], 1024)


if __name__ == "__main__":
    run_tests(__file__)
