"""Cuts of the real vocabularies that llama.cpp's source holds, with the tokens that transformers gave its test texts.

A cut keeps each token and merge that a text spells, even across words, so it treats the texts as the whole does.
"""

import unicodedata

import llama_cpp
from fixtures import save
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen3_5Tokenizer

NAMES = ["deepseek-llm", "gemma-4", "qwen35"]
SEPARATOR = "\n__ggml_vocab_test__\n"


def spelt(text, model):
    if model == "gemma4":
        return text.replace(" ", "\u2581")
    return "".join(part for part, _ in ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text))


def cut(file):
    from gguf import GGUFReader

    fields = GGUFReader(file).fields
    metadata = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.ggml.")}
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    cases = [(text, [int(id) for id in line.split()]) for text, line in zip(texts, lines, strict=True)]
    if metadata.get("tokenizer.ggml.pre") == "qwen35":
        # The listed tokens leave out the normaliser that the original has.
        merges = [tuple(pair.split(" ")) for pair in metadata["tokenizer.ggml.merges"]]
        original = Qwen3_5Tokenizer(vocab={token: id for id, token in enumerate(tokens)}, merges=merges)
        cases = [(text, original.encode(text)) for text in texts]
    texts += [unicodedata.normalize("NFC", text) for text in texts]
    whole = "\0".join(spelt(text, metadata["tokenizer.ggml.model"]) for text in texts)
    kept = sorted({id for id, token in enumerate(tokens) if token in whole}.union(*(ids for _, ids in cases)))
    own = {key: metadata[key] for key in ["tokenizer.ggml.model", "tokenizer.ggml.pre"] if key in metadata}
    own["tokenizer.ggml.add_bos_token"] = False
    own["tokenizer.ggml.tokens"] = [tokens[id] for id in kept]
    own["tokenizer.ggml.token_type"] = [kinds[id] for id in kept]
    own["tokenizer.ggml.merges"] = [
        pair for pair in metadata["tokenizer.ggml.merges"] if pair.replace(" ", "") in whole
    ]
    return {"metadata": own, "texts": [[text, [kept.index(id) for id in ids]] for text, ids in cases]}


def write_gguf_vocabularies():
    folder = llama_cpp.source() / "models"
    save("gguf_vocabularies", {name: cut(folder / f"ggml-vocab-{name}.gguf") for name in NAMES})
