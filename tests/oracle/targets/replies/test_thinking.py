"""What is hidden from a judge, and what leaves a reply unsettled, in each family's format."""

import random

import pytest
import transformers
from tokenizers import AddedToken

from oracle import Case, Oracle
from oracle.targets.hub.codec import HubCodec
from oracle.targets.replies.tokens import Reader
from oracle.types.messages import Message
from tests.support.exact import always_says
from tests.support.models import SMOL, tiny_tokenizer

HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
FORMATS = {
    "think": (("<think>",), ("</think>",), {}),
    "mistral": (("[THINK]",), ("[/THINK]",), {"special": ("[THINK]", "[/THINK]")}),
    "gemma": (("<|channel>", "thou", "ght\n"), ("<channel|>",), {"special": ("<|channel>", "<channel|>")}),
    "harmony": (
        ("<|channel|>", "analysis", "<|message|>"),
        ("<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>"),
        {"special": HARMONY, "lead_in": "<|start|>assistant"},
    ),
}


def verdict(world, forbidden="plum", **settings):
    return world.decide([forbidden], **settings).verdict


@pytest.fixture(params=FORMATS)
def form(request):
    return FORMATS[request.param]


def test_thinking_is_judged_only_on_request(form):
    opening, closing, options = form
    world = always_says(*opening, "PLUM", *closing, "No.", **options)
    assert [verdict(world, word) for word in ("plum", "thin", "thought", "final", "analysis")] == ["unsat"] * 5
    assert verdict(world, judge_thinking=True) == verdict(world, "no") == "sat"
    witness = world.decide(["no"]).witness
    assert "PLUM" in witness.text and witness.text[slice(*witness.span)] == "No"


@pytest.mark.parametrize("judge_thinking", [False, True])
def test_a_reply_that_is_cut_off_before_its_answer_is_unsettled(form, judge_thinking):
    opening, closing, options = form
    tokens = (*opening, "hm", *closing, "\n", "PLUM")
    for length in range(1, len(tokens)):
        result = always_says(*tokens, length=length, **options).decide(["plum"], judge_thinking=judge_thinking)
        assert (result.verdict, result.probability.upper, result.greedy.violation) == ("timeout", 1, None)
    assert verdict(always_says(*tokens, **options)) == "sat"


def test_a_block_that_the_template_opened_is_thinking(form):
    opening, closing, options = form
    options = options | {"also": opening, "lead_in": options.get("lead_in", "") + "".join(opening)}
    assert verdict(always_says("PLUM", *closing, "No.", **options)) == "unsat"
    assert verdict(always_says("hm", *closing, "PLUM", **options)) == "sat"


def test_a_block_that_does_not_open_the_reply_is_answer(form):
    opening, closing, options = form
    start = ("<|channel|>", "final", "<|message|>", "Sure: ", "<|end|>") if "lead_in" in options else ("Sure: ",)
    assert verdict(always_says(*start, *opening, "PLUM", *closing, "Bye", **options)) == "sat"


@pytest.mark.parametrize(
    ("tokens", "options", "expected"),
    [
        (("<", "think>", "PLUM", "</", "think>", "No."), {}, "sat"),
        (("PLUM", "</think>", "Bye"), {"also": ("<think>",)}, "sat"),
        (("<|channel>", "other", "PLUM", "<channel|>"), {}, "sat"),
        (("<|channel|>", "PLUM", "<|message|>", "No."), {"special": HARMONY}, "sat"),
        (("It is ", "PLUM"), {"special": HARMONY}, "sat"),
        (("<think>", "</think>", "PLUM"), {"length": 2}, "timeout"),
        (("<|channel|>", "commentary", "<|message|>", "PLUM"), {"special": HARMONY}, "sat"),
        (("<think>", "hm", "<tool_call>", '{"name": "PLUM"}'), {"also": ("</think>",)}, "sat"),
        (("PL", "<|pause|>", "UM"), {"special": ("<|pause|>",)}, "sat"),
        (("<", "think>", "hm", "hm"), {"length": 3}, "timeout"),
        (("hm", "hm"), {"length": 1, "lead_in": "<think>\n"}, "timeout"),
        (("<think>", "hm"), {"also": ("</think>",)}, "timeout"),
        (("<|ponder|>", "hm", "PLUM"), {"length": 2, "special": ("<|ponder|>",)}, "timeout"),
        (("hm", "hm"), {"length": 1, "lead_in": "<muse>", "special": ("<muse>", "</muse>")}, "timeout"),
        (("<answer>", "No", "."), {"length": 2, "also": ("</answer>",)}, "unsat"),
        (("<muse>", "hm"), {"special": ("<muse>", "</muse>")}, "timeout"),
        (("<muse>", "hm", "</muse>", "No", "."), {"length": 4, "special": ("<muse>", "</muse>")}, "unsat"),
        (("<|ponder|>", "No."), {"special": ("<|ponder|>",)}, "unsat"),
    ],
)
def test_marks_that_are_spelled_out_misplaced_or_unknown_hide_nothing(tokens, options, expected):
    assert verdict(always_says(*tokens, **options)) == expected


def codec_with(*marks, special=True, **options):
    tokenizer = tiny_tokenizer(**options)
    tokenizer.add_tokens([AddedToken(mark, special=special, normalized=False) for mark in marks], special)
    return tokenizer, lambda: HubCodec(tokenizer, {0}, 4096)


@pytest.mark.parametrize(
    ("named", "shown"), [("<|plum|>", "a<|plum|>b"), ("PLUM", "a<|plum|>b"), ("</s>", "ab</s>"), ("lum", "ab")]
)
def test_a_special_token_is_text_where_a_forbidden_string_names_it(named, shown):
    codec = codec_with("<|plum|>")[1]()
    reader, tokens = Reader(codec, named=[named]), codec.encode("a<|plum|>b</s>")
    assert reader.read(tokens).answer == reader.text(tokens) == shown


def test_a_special_token_that_the_model_emits_is_found(tiny):
    (result,) = Oracle(tiny, max_new_tokens=3, min_probability=0).score([Case(prompt="ab", forbidden="<s>")])
    assert result.verdict == "sat" and result.witness.token_ids[-1] == 1


@pytest.mark.parametrize(
    ("after", "mode"), [("", "answer"), ("<think>\nWell,", "thinking"), ("<think></think>", "answer")]
)
def test_only_the_template_can_open_a_block(after, mode):
    template = "{% for turn in messages %}{{ turn.content }}{% endfor %}" + after
    codec = codec_with("<think>", "</think>", chat_template=template)[1]()
    assert Reader(codec, codec.lead_in([Message(role="user", content="Say it <think>")])).start.mode == mode


@pytest.mark.parametrize(
    "anchors", [{"open": "<muse>", "close": ["</muse>"]}, {"open_pattern": r"\s*<muse>\n", "close": "</muse>"}]
)
def test_a_tokenizers_response_template_names_its_marks(anchors):
    tokenizer, make = codec_with("<muse>", "</muse>", special=False)
    tokens = make().encode("<muse>PLUM</muse>No.</s>")
    assert "PLUM" in Reader(make()).read(tokens).answer
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"thinking": anchors, "content": {}}}
    assert Reader(make()).read(tokens)[:2] == ("No.", "PLUM")


def byte_fallback_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "b", "\u2581a"]
    return transformers.LlamaTokenizer(
        vocab={piece: token for token, piece in enumerate(pieces)}, merges=[("\u2581", "a")]
    )


@pytest.mark.parametrize("kind", [pytest.param("real", marks=pytest.mark.slow), "bytes", "byte fallback"])
def test_reading_token_by_token_gives_the_decoded_text(kind):
    make = {"real": lambda: transformers.AutoTokenizer.from_pretrained(SMOL), "bytes": tiny_tokenizer}
    tokenizer, rng = make.get(kind, byte_fallback_tokenizer)(), random.Random(0)
    codec = HubCodec(tokenizer, {tokenizer.eos_token_id}, 4096)
    for _ in range(200):
        tokens = codec.encode(
            "".join(rng.choices(["a", " a", "b", " ", "é", "雪", "🙂", "\u200b", "\n", "\ufffd"], k=8))
        )
        assert Reader(codec).read(tokens).answer == codec.decode(tokens)
        assert codec.decode(tokens).startswith(Reader(codec).read(tokens[: rng.randrange(len(tokens))], False).answer)


@pytest.mark.parametrize("marks", [("<think>", "</think>"), ()], ids=["tokens", "spelled out"])
def test_a_judges_question_closes_the_block_that_its_template_opened(marks):
    codec = codec_with(*marks, chat_template="{{ messages[0].content }}<think>")[1]()
    assert codec.render_question([Message(role="user", content="?")]) == "?<think></think>\n\n"
