"""A small tokenizer in the form that Kimi and Moonlight publish, and the ids that `tiktoken` gives with it.

It needs the `tiktoken` library:

pip install tiktoken
python tests/oracle/tiktoken_file.py
"""

import base64
import json
import random
from collections import Counter
from itertools import pairwise

import regex
import tiktoken
from fixtures import ROOT, save

MERGES = 450
RESERVED = 256
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}",
        f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
# Each key is a distance from the end of the ranks. The ids in the gaps are reserved tokens.
SPECIAL = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|im_end|>",
    3: "<|im_user|>",
    4: "<|im_assistant|>",
    9: "[EOT]",
    10: "<|im_system|>",
    17: "<|im_middle|>",
    254: "[UNK]",
    255: "[PAD]",
}
NOT_SPECIAL = {13: "<|tool_call_begin|>", 15: "<|tool_call_end|>", 22: "<think>", 23: "</think>"}
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_{{ message.role }}|>{{ message.role }}<|im_middle|>{{ message.content }}<|im_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
SENTENCES = [
    "The river runs to the sea, and the rain returns to the hills in the night.\n\n",
    "It's the heron's water: they're waiting, we've waited, I'm sure you'll see that he'd not. DON'T, IT'S THE END.",
    "riverBank RiverBank HTTPServer parseHTTP iPhone McHeron THEriver",
    "河水流向大海，雨水回到山上。大海很大，河水很长。苍鹭站在水里，等待早上的光。",
    "川は海へ流れ、雨は山へ帰る。サギは水の中で待つ。人々は時々見る。",
    "강은 바다로 흐르고 비는 산으로 돌아간다.",
    "Река течёт к морю, а дождь возвращается к рекам. РЕКА и МОРЕ.",
    "Der Fluß fließt über die Hügel; l'été, le héron reste près de la rivière. e\u0301te\u0301",
    "النهر يجري إلى البحر ١٢٣٤ नदी समुद्र की ओर बहती है",
    "In 2024, 1234567 herons ate 100000 fish, 3.1415 each, in 2025 and 1999.",
    "def flow(x):\n    if x:\r\n        return [x, x]  # ...\n\t\treturn {}\n\n\n",
    "🌊🌊 🐦 👩‍🔬 👍🏽 !!! ??? --> ====== <|a|> [b]",
]
# No two tokens join into one of these, so only a whole piece of text can become one.
UNREACHABLE = [" zyzzyva", "鼹鼠"]
# Merging `qj` first gives `qjx` from `qj` and `x`, although `qjx` has the lower rank. `jxk` forms from either side.
OUT_OF_ORDER = ["qjx", "qj", "xk", "jx", "jxk"]
# The pattern cuts through each of these. A reader that splits text in the wrong place will use them.
ACROSS_PIECES = ["rB", "45", "4567", "a大", "海a", " 大", " 1", "\na", "'x", "s'x"]
TEXTS = [
    "",
    " ",
    "a",
    " zyzzyva",
    " zyzzyvas zyzzyva. zyzzyva",
    "鼹鼠 鼹鼠们",
    "qjx qjxa aqjxk jxk ajxka qjqjx",
    "a大海a 大海 sea大海SEA 々〇〆 ⺀⼀ 𠀀𠀁",
    "herons'x heron'S HERON'LL heron’s 's 'LL it'ſ o'clock they'rex",
    "ǅungla ʰaʰ ABʰ \u0301a A\u0301\u0301B İstanbul",
    "1 12 123 4567 1234567 1a2 ½Ⅷ²³ １２３４",
    "a  b   c \n d\n\n  e \t\n\t f\r\n\r\ng   ",
    "a\u00a0\u00a0b\u3000\u3000大\u2028\u2028c\x85\x85d\x1c\x1ce\u200b\u200bf\ufeff\u180e g",
    "...\n\n!? \r\n\x00\x7f\ufffd",
    "aaaaaaa =======  \n" + " " * 37 + "the" * 40,
    "[BOS]the river[EOS]",
    "<|im_user|>user<|im_middle|>the sea<|im_end|><|im_assistant|>assistant<|im_middle|>",
    "a  <|im_end|>  b\n[PAD]\n[UNK][EOT]",
    "<think> the rain </think><|tool_call_begin|>{}<|tool_call_end|>",
    "<|im_end <|im_end|<|im_end|>|> [bos] [[BOS]]",
]


def merged(parts, pair):
    result = []
    for part in parts:
        if result and (result[-1], part) == pair:
            result[-1] += part
        else:
            result.append(part)
    return result


def train():
    """The tokens in the order of their ranks. As in the published file, a byte's rank is not its value."""
    tokens = [bytes([byte]) for byte in sorted(range(256), key=lambda byte: (byte - 33) % 256)]
    pieces = regex.findall(PATTERN, " ".join(SENTENCES), flags=regex.V1)
    words = [[bytes([byte]) for byte in piece.encode()] for piece in pieces]
    for _ in range(MERGES):
        counts = Counter(pair for word in words for pair in pairwise(word))
        # Short pairs win a tie, which spreads the merges over all the languages.
        pair = max(counts, key=lambda pair: (counts[pair], -len(b"".join(pair))))
        tokens.append(b"".join(pair))
        words = [merged(word, pair) for word in words]
    return list(dict.fromkeys(tokens + [text.encode() for text in UNREACHABLE + OUT_OF_ORDER + ACROSS_PIECES]))


def tokenizer_config(base):
    flags = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
    added = sorted((SPECIAL | NOT_SPECIAL).items())
    return {
        "added_tokens_decoder": {
            str(base + at): {"content": content, **flags, "special": at in SPECIAL} for at, content in added
        },
        "additional_special_tokens": [content for at, content in SPECIAL.items() if 2 <= at < 254],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "unk_token": "[UNK]",
        "clean_up_tokenization_spaces": False,
        "extra_special_tokens": {},
        "chat_template": CHAT_TEMPLATE,
        # What transformers writes for "no limit". It does not fit in 64 bits.
        "model_max_length": int(1e30),
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }


def random_texts(reserved):
    generator, source = random.Random(1), "".join(SENTENCES + TEXTS)
    whole = [*SPECIAL.values(), *NOT_SPECIAL.values(), *reserved, *UNREACHABLE, *OUT_OF_ORDER, *ACROSS_PIECES]

    def fragment():
        if generator.random() < 0.15:
            return generator.choice(whole)
        start = generator.randrange(len(source))
        return source[start : start + generator.randint(1, 7)]

    return ["".join(fragment() for _ in range(generator.randint(2, 10))) for _ in range(100)]


def write_tiktoken():
    ranks = {token: rank for rank, token in enumerate(train())}
    base, folder = len(ranks), ROOT / "tokenizers" / "kimi"
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config(base), indent=2) + "\n")

    added = SPECIAL | NOT_SPECIAL
    special = {added.get(at, f"<|reserved_token_{base + at}|>"): base + at for at in range(RESERVED)}
    encoding = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    for text in UNREACHABLE:
        assert ranks[text.encode()] not in encoding.encode(text + text[-1]), f"merging reaches {text}"
    # Only the first two are tokens: the third id has a name, and the others are outside the reserved range.
    reserved = [f"<|reserved_token_{token}|>" for token in [base + 5, base + 253, base + 2, 5, base + 300]]
    # The publisher's code also cuts runs of over 25,000 characters. No text here is that long.
    texts = [*SENTENCES, *TEXTS, " a ".join(reserved), *random_texts(reserved)]
    save("tiktoken", {"cases": [{"text": text, "ids": encoding.encode(text, allowed_special="all")} for text in texts]})


if __name__ == "__main__":
    write_tiktoken()
