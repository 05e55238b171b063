"""The ids that transformers gives to chats, and to text with added tokens, under small templates of our own."""

import json
import shutil
import tempfile
from pathlib import Path

import checkpoints
import pyarrow as pa
import pyarrow.parquet as pq
from fixtures import ROOT, save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

TINY = ROOT / "models/tiny"
TINY_CONFIG = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
EXTRAS = ("tools", "documents", "chat_template_kwargs")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": properties}}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def turns(body="{{ m.content }}", opening="", end="{{ eos_token }}"):
    """Returns a template that writes `body` for each message `m`, and `opening` after the generation prompt."""
    turn = "{{ '[' ~ m.role ~ ']' }}" + body + end
    return (
        "{% for m in messages %}" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}"
    )


ASK = [user("why?")]
ASKED = "[user]why?</s>[assistant]"
TOOLS = [tool("tide", port={"type": "string", "default": None})]
DOCUMENTS = [{"title": "Sea", "text": "It is wet."}]
PLAIN = turns()
EVERYTHING = "{{ tools | tojson }}{{ documents | tojson }}{{ tone }}" + PLAIN
DUMP = "{{ messages | tojson }}"
THINKING = turns(
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{{ '\\n' }}{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}",
    opening="<think>",
)
CHANNELS = turns(
    "{% if m.thinking %}<notes>{{ m.thinking }}<stop>[assistant]{% endif %}"
    "{% if m.role == 'assistant' %}<final>{% endif %}{{ m.content }}",
    end="{{ '<return>' if loop.last and not add_generation_prompt else '<stop>' }}",
)
TRIMMING = turns("{{ m.content | trim }}")
CALLS = turns("{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}")


def load_tokenizer(files):
    """Lays `files` over the tiny model. A file whose text is None is removed."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(TINY, Path(scratch) / "model"))
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            if text is None:
                (folder / name).unlink()
            else:
                (folder / name).write_text(text)
        return AutoTokenizer.from_pretrained(folder)


def make_case(name, files, job, flags, item, text, input_ids, prompt_length):
    assert max(input_ids) < checkpoints.VOCABULARY, name
    assert len(input_ids) < checkpoints.COMMON["max_position_embeddings"], name
    facts = {"name": name, "files": files, "job": job, "flags": list(flags), "item": item}
    return facts | {"text": text, "input_ids": input_ids, "prompt_length": prompt_length}


def chat(name, files, item, context=None, *, flags=(), means=None, cut=""):
    """Returns a case of `run`, or of `score` if the `context` that precedes the scored text is stated.

    `files` may be a template alone, and `item` its messages alone. `means` replaces fields of the item by what
    transformers must be given for them. `cut` is the end of the rendering that a continuation leaves out.
    """
    files = files if isinstance(files, dict) else {"chat_template.jinja": files}
    item = item if isinstance(item, dict) else {"messages": item}
    fields, tokenizer = item | (means or {}), load_tokenizer(files)
    messages, options = fields["messages"], dict(fields.get("chat_template_kwargs") or {})
    options |= {"tools": fields.get("tools"), "documents": fields.get("documents")}
    options["add_generation_prompt"] = context is None
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    if context is None:
        ids = tokenizer.apply_chat_template(messages, return_dict=False, **options)
        return make_case(name, files, "run", flags, item, text, ids, len(ids))
    assert text.startswith(context) and text.endswith(cut), (name, text)
    text = text.removesuffix(cut)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    # A token that straddles the end of the context is scored.
    prompt_length = sum(end <= len(context) for _, end in encoded["offset_mapping"])
    return make_case(name, files, "score", flags, item, text, encoded["input_ids"], prompt_length)


def expression(name, template, **variables):
    return chat(name, template, {"messages": ASK, "chat_template_kwargs": variables})


def jinja_cases():
    yield expression("none is not iterable", "{{ tools is iterable }} {{ documents is none }} {{ lost is iterable }}")
    values = ["a", "", {"a": 1}, [1], True, 0, 1.5, None]
    for test in ("iterable", "sequence", "number", "mapping", "string", "boolean", "integer", "float"):
        yield expression(f"is {test}", "{% for v in values %}{{ v is " + test + " }} {% endfor %}", values=values)

    floats = [1.0, 1e-05, 0.0001, 1e15, 1e16, 1e22, -0.0, 0.1, 0.1 + 0.2, 1.5e300, 5e-324, 100, -7]
    nested = {"b": [1, {"z": None, "y": True}], "a": {}, "c": [], "B": [[], {}]}
    strings = ['é 海 😀 <a href="x">&\'', "\\/\b\f\n\r\t\x00\x1f\x7f\x80\xa0\u2028"]
    for arguments in (
        "",
        "indent=2",
        "indent=0",
        "indent='\\t'",
        "indent=none",
        "separators=(',', ':')",
        "indent=1, separators=[' ,', ' : ']",
        "sort_keys=true",
        "false, 1, none, true",
    ):
        yield expression(f"tojson({arguments})", "{{ value | tojson(" + arguments + ") }}", value=nested)
    for arguments in ("", "ensure_ascii=false", "ensure_ascii=true", "true"):
        template = "{{ value | tojson(" + arguments + ") }}"
        yield expression(f"tojson({arguments}) of text", template, value={"clé": strings})
    yield expression("tojson of floats", "{{ value | tojson }}", value=floats)

    printed = {"floats": floats, "containers": [nested, [1e-05, "a"], None, False]}
    printed["quoted text"] = [["it's", 'a "b"', "'\"", "a\nb\t\\", "é😀\x00\x7f\xa0"], {"it's": "x"}]
    for kind, values in printed.items():
        # Under `~`, kengine leaves the unusual blanks in a list's strings unescaped, as the manual says.
        for form in ("v", "v | string", "'' ~ v")[: 2 if kind == "quoted text" else 3]:
            yield expression(f"{kind} as {form}", "{% for v in values %}{{ " + form + " }} {% endfor %}", values=values)


def variable_cases():
    extras = {"tools": TOOLS, "documents": DOCUMENTS, "chat_template_kwargs": {"tone": "dry"}}
    item = {"messages": ASK, **extras}
    yield chat("no tools or documents", EVERYTHING, ASK)
    yield chat("tools, documents and kwargs", EVERYTHING, item)
    yield chat("JSON text", EVERYTHING, {key: json.dumps(value) for key, value in item.items()}, means=item)
    yield chat("tools with --chat", EVERYTHING, {"text": "why?", **extras}, flags=["--chat"], means=item)
    yield expression("kwargs replace special tokens", "{{ bos_token }}" + PLAIN, eos_token="<end>")

    template = "{{ [a, b, c, d, e] | tojson }}"
    flags = [
        word for pair in ("a=false", "b=low", 'c="7"', 'd={"k": 1.0}', "e=x=y") for word in ("--template-var", pair)
    ]
    defaults = {"a": False, "b": "low", "c": "7", "d": {"k": 1.0}, "e": "x=y"}
    yield chat("--template-var", template, ASK, flags=flags, means={"chat_template_kwargs": defaults})
    own = {"a": True, "b": None, "d": {"j": 2}}
    item, means = {"messages": ASK, "chat_template_kwargs": own}, {"chat_template_kwargs": defaults | own}
    yield chat("kwargs override --template-var", template, item, flags=flags, means=means)

    # The tiny model's own chat_template.jinja would take priority over a list, so the list needs the file gone.
    named = {"default": PLAIN, "tool_use": "{{ tools | length }} tools" + PLAIN}
    listed = TINY_CONFIG | {"chat_template": [{"name": name, "template": text} for name, text in named.items()]}
    layouts = {
        "a list": {"chat_template.jinja": None, "tokenizer_config.json": json.dumps(listed)},
        "a folder": {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": named["tool_use"]},
        "a list that a file overrides": {
            "chat_template.jinja": "file" + PLAIN,
            "tokenizer_config.json": json.dumps(listed),
        },
    }
    for layout, files in layouts.items():
        for tools in (TOOLS, [], None):
            count = "null" if tools is None else len(tools)
            yield chat(f"tool_use in {layout}, with {count} tools", files, {"messages": ASK, "tools": tools})


def message_cases():
    template = turns("{{ m.reasoning_content }}/{{ m.thinking }}/{{ m.reasoning }}/{{ m.content }}")
    for fields in (
        {"reasoning_content": "a"},
        {"thinking": "b"},
        {"reasoning": "c"},
        {"reasoning": "c", "thinking": "b", "reasoning_content": "a"},
        {"reasoning": "c", "thinking": "b", "reasoning_content": None},
    ):
        yield chat(f"reasoning in {json.dumps(fields)}", template, [*ASK, assistant("so", **fields), *ASK])
    yield chat("the order of reasoning fields", DUMP, [assistant("so", reasoning="c"), *ASK])
    called = assistant(None, name=None, tool_calls=[call("tide", port=None)])
    yield chat("only a message's own nulls are dropped", DUMP, [called, *ASK])
    yield chat("run drops a final answer", PLAIN, [*ASK, assistant("so")], means={"messages": ASK})

    roles = {"system": "system", "human": "user", "observation": "tool", "tool": "tool"}
    roles |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant") | {"user": "user"}
    shared = [{"from": speaker, "value": speaker[0]} for speaker in roles]
    means = {"messages": [{"role": role, "content": speaker[0]} for speaker, role in roles.items()]}
    yield chat("ShareGPT's speakers", PLAIN, shared, means=means)
    means = {"messages": [*ASK, assistant("so")]}
    shared = [{"from": "human", "value": "why?"}, {"from": "gpt", "value": "so"}]
    yield chat("ShareGPT's answer", PLAIN, shared, ASKED, means=means)
    parts = [[{"type": "text", "text": text} for text in texts] for texts in (("wh", "y?"), ("s", "o"))]
    yield chat("text parts", PLAIN, [user(parts[0]), assistant(parts[1])], ASKED, means=means)


def answer_cases():
    def answered(content, **fields):
        return [*ASK, assistant(content, **fields)]

    yield chat("an earlier turn has the same answer", PLAIN, answered("so") * 2, ASKED + "so</s>" + ASKED)
    yield chat("the answer is in the end token", PLAIN, answered("s"), ASKED)
    yield chat("the answer is in the header", PLAIN, answered("assistant"), ASKED)
    yield chat("the answer begins as the end token does", PLAIN, answered("</b>"), ASKED)
    yield chat("text that is not ASCII", PLAIN, [user("海é?"), assistant("😀 é")], "[user]海é?</s>[assistant]")
    spaced = turns(" {{ m.content }}", opening=" ")
    yield chat("a token straddles the start", spaced, answered("the sea"), "[user] why?</s>[assistant] ")
    yield chat("the template trims", TRIMMING, answered("\n so it is \n"), ASKED)
    yield chat("the template keeps spaces", PLAIN, answered("\n so it is \n"), ASKED)

    empty = ASKED + "<think></think>\n"
    yield chat("run opens a think block", THINKING, ASK)
    yield chat("an empty think block is context", THINKING, answered("so"), empty)
    for field in ("reasoning_content", "thinking", "reasoning"):
        reasoned = answered("so", **{field: "so, hm"})
        yield chat(f"{field} is context", THINKING, reasoned, ASKED + "<think>so, hm</think>\n")
    header = "[user]why?<stop>[assistant]"
    yield chat("a channel header is context", CHANNELS, answered("final"), header + "<final>")
    notes = header + "<notes>hm<stop>[assistant]<final>"
    yield chat("another channel is context", CHANNELS, answered("so", reasoning_content="hm"), notes)

    calls = [call("tide", port="Hull", days=1.0)]
    yield chat("only a call, with null content", CALLS, answered(None, tool_calls=calls), ASKED)
    yield chat("only calls, with empty content", CALLS, answered("", tool_calls=calls * 2), ASKED)
    yield chat("only a call, after a think block", THINKING, answered("", tool_calls=calls), empty)
    yield chat("content and a call", CALLS, answered("so", tool_calls=calls), ASKED)

    for name, template, continuation, context, cut in (
        ("after an empty think block", THINKING, "so", empty, "</s>"),
        ("after a channel header", CHANNELS, "r", header + "<final>", "<return>"),
        ("that is trimmed", TRIMMING, " so ", ASKED, "</s>"),
        ("that straddles", spaced, "the sea", "[user] why?</s>[assistant] ", "</s>"),
    ):
        item, means = {"prompt": "why?", "continuation": continuation}, {"messages": answered(continuation)}
        yield chat(f"a continuation {name}", template, item, context, flags=["--chat"], means=means, cut=cut)


def added_token_cases():
    # The tiny model's own tokenizer fills its vocabulary, so these cases use one that leaves room.
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *"Ġ<>abcdehst", "Ġs", "he"])}
    small = Tokenizer(models.BPE(vocabulary, [("Ġ", "s"), ("h", "e")]))
    small.pre_tokenizer, small.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    small.add_special_tokens(["<s>", "</s>"])
    first = len(vocabulary)

    def added(content, **flags):
        return {"content": content, "special": True, "normalized": False} | flags

    def case(name, config, files=None):
        files = {"tokenizer_config.json": TINY_CONFIG | config} | (files or {})
        files = {"tokenizer.json": small.to_str()} | {name: json.dumps(value) for name, value in files.items()}
        text = "the <a> sea <b> she<c>has <d>"
        ids = load_tokenizer(files)(text)["input_ids"]
        assert max(ids) >= first, name
        return make_case(name, files, "run", [], {"text": text}, text, ids, len(ids))

    flagged = [added("<a>", lstrip=True), added("<b>", rstrip=True), added("<c>", single_word=True)]
    flagged.append(added("<d>", special=False, normalized=True))
    yield case("added_tokens_decoder", {"added_tokens_decoder": dict(enumerate(flagged, first))})
    unordered = {100: added("<a>"), 99: added("<b>")}
    yield case("added_tokens_decoder with a gap, out of order", {"added_tokens_decoder": unordered})
    stripping = {"__type": "AddedToken", **added("<b>", lstrip=True)}
    yield case("named special tokens", {"pad_token": "<a>", "unk_token": stripping, "eos_token": "<c>"})
    yield case("a model's own named token", {"image_token": "<b>", "pad_token": "<d>"})
    yield case("additional_special_tokens", {"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<c>"})
    yield case("extra_special_tokens", {"extra_special_tokens": ["<b>", "<a>"]})
    legacy = {"added_tokens.json": {"<a>": first + 1, "<b>": first}}
    yield case("added_tokens.json", {"pad_token": "<c>"}, legacy)
    yield case("added_tokens_decoder hides added_tokens.json", {"added_tokens_decoder": {first: added("<c>")}}, legacy)
    yield case("special_tokens_map.json", {}, {"special_tokens_map.json": {"pad_token": added("<a>", rstrip=True)}})


def write_parquet():
    """The two rows have different keys, so Arrow pads each row's structs with nulls for the other's."""
    rows = [
        {"messages": [*ASK, assistant("so")], "tools": [tool("tide", port={"type": "string"})]},
        {
            "messages": [
                *ASK,
                assistant("", tool_calls=[call("rain", days=2)]),
                {"role": "tool", "name": "rain", "content": "4"},
                assistant("wet"),
            ],
            "tools": [tool("rain", days={"type": "integer", "minimum": 1})],
        },
    ]
    path = ROOT / "inputs/chats.parquet"
    pq.write_table(pa.Table.from_pylist(rows), path, compression="none", store_schema=False)
    assert pq.read_table(path).to_pylist()[0]["tools"][0]["function"]["parameters"]["days"] is None
    template = "{{ tools | tojson }}" + turns(
        "{{ m.keys() | list | length }}:{{ m.content }}{{ m.get('tool_calls', 0) | tojson }}"
    )
    cases = [chat("Parquet", template, row, means={"messages": row["messages"][:-1]}) for row in rows]
    return {"files": cases[0]["files"], "job": "run", "input_ids": [case["input_ids"] for case in cases]}


def write_chats():
    cases = [*jinja_cases(), *variable_cases(), *message_cases(), *answer_cases(), *added_token_cases()]
    save("chats", {"cases": cases, "parquet": write_parquet()})
