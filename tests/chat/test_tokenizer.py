"""Our ids against the original tokenizers': real ones, llama.cpp's recorded answers, and small ones trained here."""

import io
import itertools
import json
import random
import string
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from support import llamacpp
from support.scripted import BOS, END, HI, METADATA, START, THINK, TOKENS, write_model
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

from outcrop.chat import bpe, encoder
from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import ContextOverflowError, ModelError
from outcrop.files.gguf import ModelFile

SPELL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
SAMPLES = [
    "",
    "def f(x):\n\tif x  >= 1_000:\r\n        return {'a': [1,  2.50e10]}  # don't, I'LL\n\n\n",
    "    x =    12345678 /* path/to//file */\n//\n HTTPServerError camelCase",
    "混合专家模型、日本語のテキスト。한국어 ๑๒๓ ١٢٣ नमस्ते",
    "👩\u200d👩\u200d👧 🇯🇵🙂🙂 ½² Ⅷ",
    " \u00a0\u2003 \t \x0b\x0c\u2028\u3000x \x85 \n \n  \ufeff\x00\x1c" + " " * 70,
    "cafe\u0301 café A\u030a \u212b \u1112\u1161\u11ab",
]


@pytest.fixture(autouse=True)
def cut_at_every_break(monkeypatch):
    """So that each comparison with an original also shows that cutting a text into pieces changes no id."""
    monkeypatch.setattr(encoder, "PIECE_LENGTH", 1)


def texts(count=300):
    """The samples, and seeded shuffles of their fragments."""
    rng, pool = random.Random(0), "".join(SAMPLES)
    starts = [[rng.randrange(len(pool)) for _ in range(rng.randrange(1, 12))] for _ in range(count)]
    return SAMPLES + ["".join(pool[at : at + rng.randrange(1, 9)] for at in places) for places in starts]


def from_original(original, pre, architecture="llama"):
    """Our tokenizer, given only what a GGUF file keeps of this one."""
    return Tokenizer({"general.architecture": architecture} | kept_keys(original, pre))


def kept_keys(original, pre):
    saved = json.loads(original.to_str())
    kinds = {token["id"]: 3 if token["special"] else 4 for token in saved["added_tokens"]}
    ids = range(original.get_vocab_size())
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [original.id_to_token(i) for i in ids],
        "token_type": [kinds.get(i, 1) for i in ids],
        "merges": [" ".join(pair) for pair in saved["model"]["merges"]],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("repo", "pre", "architecture"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact", "granitemoe"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm", "llama"),
    ],
)
def test_real_tokenizers(repo, pre, architecture):
    original = tokenizers.Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    ours = from_original(original, pre, architecture)
    for text in [*texts(), Path(__file__).read_text(), "a <filename> b<|im_end|>\n<|end_of_text|><|end_of_role|"]:
        ids = original.encode(text).ids
        assert ours.encode(text) == ids, repr(text)
        assert ours.decode(ids) == original.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    "name", ["gpt-2", "qwen2", "qwen35", "llama-bpe", "llama-spm", "refact", "starcoder", "gemma-4"]
)
def test_llamacpp_vocabularies(name):
    separator = "\n__ggml_vocab_test__\n"
    path = llamacpp.source() / f"models/ggml-vocab-{name}.gguf"
    with ModelFile(path) as file:
        ours = Tokenizer(file.metadata)
    inputs = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, line in zip(inputs, Path(f"{path}.out").read_text().splitlines(), strict=True):
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):  # recorded without the original's NFC
            assert ours.encode(text) == [int(token) for token in line.split()], repr(text)
            assert ours.decode(ours.encode(text)).removeprefix(" " * (name == "llama-spm")) == text


def trained_unsplit(samples):
    """A wrong split finds merges to go wrong with in such a vocabulary."""
    trained = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    trained.pre_tokenizer = SPELL
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=SPELL.alphabet(), show_progress=False)
    trained.train_from_iterator(samples, trainer)
    return trained


@pytest.mark.parametrize("pre", ["deepseek-v3", "joyai-llm", "glm5"])
def test_text_is_split_as_llamacpp_splits_it(tmp_path, pre):
    samples = [*texts(100), *(f"a{sign}b {sign}{sign}\n{sign}é 語{sign}1" for sign in string.punctuation)]
    no_roles = {f"tokenizer.ggml.{role}_token_id": None for role in ("bos", "eos")}
    path = write_model(tmp_path / "m.gguf", kept_keys(trained_unsplit(samples), pre) | no_roles)
    with ModelFile(path) as file:
        ours = Tokenizer(file.metadata)
    for text, ids in zip(samples, llamacpp.tokenize(path, samples), strict=True):
        assert ours.encode(text) == ids, repr(text)


def test_tekken():
    word = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s|"
    pattern = word % ("*", "+") + word % ("+", "*") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    original = trained_unsplit(texts())
    original.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), SPELL])
    ours = from_original(original, "tekken")
    for text in texts():
        assert ours.encode(text) == original.encode(text).ids, repr(text)


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece(prefix):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=700,
        character_coverage=0.98,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(original))
    keys = {
        "model": "llama",
        "tokens": [original.id_to_piece(i) for i in ids],
        "scores": [original.get_score(i) for i in ids],
        "token_type": [1 + original.is_unknown(i) + 2 * original.is_control(i) + 5 * original.is_byte(i) for i in ids],
        "add_space_prefix": prefix,
        "bos_token_id": original.bos_id(),
    }
    ours = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in texts():
        assert ours.encode(text, add_special=True) == original.encode(text, add_bos=True), repr(text)
        assert ours.decode(ours.encode(text)) == " " * bool(prefix and text) + text


@pytest.mark.parametrize("scheme", [None, "first", "always"])
def test_where_sentencepiece_exports_put_their_leading_space(scheme):
    tokens = ["<s>", "▁", "a", "▁a"]
    original = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("▁", "a")]))
    original.add_special_tokens(["<s>"])
    keys = {"model": "llama", "tokens": tokens, "token_type": [3, 1, 1, 1], "scores": [0.0] * 4}
    if scheme:
        original.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        keys["metaspace.prepend_scheme"] = scheme
    else:
        original.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ours = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in map("".join, itertools.product(["", "<s>", " ", "a"], repeat=4)):
        assert ours.encode(text) == original.encode(text).ids, repr(text)


def tiny(**changes):
    metadata = METADATA | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer({key: value for key, value in metadata.items() if value is not None})


def test_only_control_tokens_depend_on_parse_special():
    text = "<|im_start|>hi<think>"
    assert tiny().encode(text) == [START, HI, THINK]
    assert tiny().encode(text, parse_special=False) == [*b"<|im_start|>", HI, THINK]


def test_bos_and_eos_follow_the_file_and_then_the_family():
    assert tiny().encode("hi", add_special=True) == [HI]
    assert tiny(pre="llama-bpe").encode("hi", add_special=True) == [BOS, HI]
    assert tiny(pre="llama-bpe").encode("<|begin|>hi", add_special=True) == [BOS, HI]
    assert tiny(pre="llama-bpe").encode("hi") == [HI]
    assert tiny(pre="llama-bpe", add_bos_token=False, add_eos_token=True).encode("hi", add_special=True) == [HI, END]


def test_gemma_gets_its_bos_whatever_the_file_says():
    assert tiny(model="gemma4", add_bos_token=False).encode("hi", add_special=True) == [BOS, HI]


def test_end_tokens_are_named_or_known_by_their_text():
    assert tiny(eos_token_id=BOS, eot_token_id=2**32 - 1).end_tokens == {BOS, END}


@pytest.mark.parametrize(("pre", "expected"), [("qwen2", "é"), ("qwen35", "é"), ("llama-bpe", "e\u0301")])
def test_only_qwen_normalises(pre, expected):
    assert tiny(pre=pre).encode("e\u0301") == list(expected.encode())


def test_the_file_can_ask_for_nfc():
    assert tiny(pre="gpt-2", **{"normalizer.nfc": True}).encode("e\u0301") == list("é".encode())


def test_odd_input():
    assert tiny().encode_array("").tolist() == []
    assert tiny().encode("a\ud83d") == list("a\ufffd".encode())
    assert tiny().piece(len(TOKENS)) == b""
    assert tiny(merges=["no such", "x", "h i"]).encode("hi") == [HI]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "type 'bert'"),
        ({"model": None}, "type None"),
        ({"pre": "mystery"}, "'mystery'.*qwen2"),
        ({"tokens": None}, "incomplete"),
        ({"token_type": [1, 1]}, "damaged"),
        ({"merges": [1]}, "damaged"),
        ({"model": "llama"}, "scores"),
    ],
)
def test_unusable_vocabularies(changes, message):
    with pytest.raises(ModelError, match=message):
        tiny(**changes).wait()


def byte_encoder(family=bpe.FAMILIES["qwen2"]):
    return bpe.byte_level(dict(bpe.BYTE_OF), [], family)


@pytest.mark.parametrize("name", bpe.FAMILIES)
def test_every_family_splits_wherever_a_text_may_be_cut(name):
    plain, rng = byte_encoder(bpe.FAMILIES[name]), random.Random(0)
    alphabet = [*map(chr, range(32, 127)), *"\t\r\n\n    ''sa1。，語の한\u0301\u0958\u00a0\u1161"]  # noqa: RUF001

    def words(text):
        text = plain.model.normalizer.normalize_str(text) if plain.model.normalizer else text
        return [word for word, _ in plain.model.pre_tokenizer.pre_tokenize_str(text)]

    pieces = list(plain.pieces(text := "".join(rng.choices(alphabet, k=5000))))
    assert len(pieces) > 500
    assert [word for piece in pieces for word in words(piece)] == words(text)


def test_remembered_pieces_are_bounded_and_change_nothing(monkeypatch):
    monkeypatch.setattr(encoder, "RECENT_LENGTH", 1000)
    plain, rng = byte_encoder(), random.Random(0)
    for _ in range(300):
        pieces = [f"{rng.randrange(30)}" * rng.choice([1, 100, 600]) for _ in range(3)]
        encoded = plain.encode(pieces)
        assert [bytes(encoded[piece].tolist()).decode() for piece in pieces] == pieces
        assert plain.remembered <= 1000


@pytest.mark.parametrize("unit", ["12,345\n", "a", " ", "語", "<think>", "<|im_end|>x"])
def test_encoding_stops_soon_after_the_limit_and_estimates_the_rest(monkeypatch, unit):
    monkeypatch.undo()
    given, encode = [], encoder.PlainEncoder.encode
    monkeypatch.setattr(encoder.PlainEncoder, "encode", lambda self, new: given.extend(new) or encode(self, new))
    tokenizer, repeats = tiny(), 8_000_000 // len(unit)
    expected = repeats * len(tokenizer.encode(unit))
    with pytest.raises(ContextOverflowError) as raised:
        tokenizer.encode(unit * repeats, limit=4096)
    assert (raised.value.prompt_tokens, raised.value.context) == (pytest.approx(expected, rel=0.01), 4096)
    assert sum(map(len, given)) < 200_000


def test_a_text_without_breaks_keeps_every_byte(monkeypatch):
    monkeypatch.setattr(encoder, "MAX_PIECE_LENGTH", 7)
    assert tiny().decode(tiny().encode(text := "hié語" * 50)) == text
