"""Checks kengine's ids and scored text against transformers, under every chat template in a folder.

python tests/oracle/check_templates.py PATH/TO/kengine TEMPLATES_DIR
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

from fixtures import ROOT
from transformers import AutoTokenizer

DATE = datetime(2025, 1, 1)
# The tokenizer merges nothing with a capital, so an answer that starts with one starts a token.
ANSWER = "Quite calm until noon, then rain."
TIDES = {
    "name": "get_tides",
    "description": 'Lists a port\'s tides, such as "high" & <low>.\nHeights are in metres.',
    "parameters": {
        "type": "object",
        "properties": {
            "port": {"type": "string", "description": "The port, such as Tromsø"},
            "days": {"type": "integer", "description": "How many days", "minimum": 1, "default": 3},
            "unit": {"type": "string", "description": "The unit", "enum": ["m", "ft"], "default": "m"},
            "exact": {"type": "boolean", "description": "Whether to round nothing", "default": False},
            "kinds": {"type": "array", "description": "Which tides", "items": {"type": "string"}},
            "near": {
                "type": "object",
                "description": "A position",
                "properties": {"lat": {"type": "number", "description": "Degrees north"}},
                "required": ["lat"],
            },
        },
        "required": ["port"],
    },
}
CLOCK = {"name": "get_time", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}}
GAUGE = {
    "name": "read_gauge",
    "description": "Reads a gauge.",
    "parameters": {
        "type": "object",
        "properties": {
            "step": {"type": "number", "description": "The step", "minimum": 1e-05, "maximum": 1e16, "default": 1.0},
            "note": {"type": ["string", "null"], "description": "A note", "default": None},
            "site": {"description": "The site", "anyOf": [{"type": "string"}, {"type": "integer"}]},
        },
        "required": [],
        "additionalProperties": False,
    },
}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*calls, content="", **fields):
    # Mistral's templates accept only ids of nine letters and digits.
    calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return say("assistant", content, tool_calls=calls, **fields)


def result(index, name, content):
    return say("tool", content, tool_call_id=f"call0000{index}", name=name)


def conversations():
    system, ask, answer = say("system", "Be brief."), say("user", "How is the sea?"), say("assistant", ANSWER)
    earlier = [say("user", "Hello."), say("assistant", "Good morning.")]
    tides, gauge = ([{"type": "function", "function": tool} for tool in tools] for tools in ([TIDES, CLOCK], [GAUGE]))
    lookup = ("get_tides", {"port": "Tromsø", "days": 2, "exact": True, "kinds": ["high"], "near": {"lat": 69.6}})
    floats = ("read_gauge", {"step": 1e-05, "note": None, "site": [1.0, 1e16, -0.0, "it's"]})
    heights, thought = result(0, "get_tides", '{"high": 2.5}'), "The wind is light."
    both = [calling(lookup, ("get_time", {})), heights, result(1, "get_time", "09:00")]
    documents = [
        {"doc_id": 1, "title": "Forecast", "text": "Light wind."},
        {"doc_id": 2, "title": "Log", "text": "Fog."},
    ]
    items = {
        "plain": ([ask, answer], {}),
        "system": ([system, ask, answer], {}),
        "turns": ([system, *earlier, ask, answer], {}),
        "spaces": ([say("system", " Be brief.\n"), say("user", "\n How?\r\n\n"), say("assistant", ANSWER + "\n")], {}),
        "non-ASCII": ([say("user", "海はどう? 🌊 Ça va\xa0?"), say("assistant", "Überall ruhig, 穏やか 🌤")], {}),
        "tools": ([system, ask, answer], {"tools": tides}),
        "no tools": ([ask, answer], {"tools": []}),
        "call and result": ([ask, calling(lookup), heights, answer], {"tools": tides}),
        "parallel calls": ([system, ask, *both, answer], {"tools": tides}),
        "call with text": ([ask, calling(lookup, content="I will look."), heights, answer], {"tools": tides}),
        "call with null": ([ask, calling(lookup, content=None), heights, answer], {"tools": tides}),
        "call with reasoning": ([ask, calling(lookup, reasoning_content=thought), heights, answer], {"tools": tides}),
        "call as JSON text": ([ask, calling(("get_tides", '{"port": "Hull"}')), heights, answer], {"tools": tides}),
        "final call": ([ask, calling(("get_tides", {"port": "Zeebrugge"}))], {"tools": tides}),
        "floats": ([ask, calling(floats), result(0, "read_gauge", "0.1"), answer], {"tools": gauge}),
        "documents": ([ask, answer], {"documents": documents}),
        "documents and tools": ([ask, answer], {"documents": documents, "tools": tides}),
        "earlier reasoning": ([earlier[0], earlier[1] | {"reasoning_content": thought}, ask, answer], {}),
        "earlier think block": ([earlier[0], say("assistant", "<think>\nHm.\n</think>\n\nHello."), ask, answer], {}),
    }
    for field in ("reasoning_content", "thinking"):
        items[field] = ([ask, answer | {field: thought}], {})
    for key, value in (("enable_thinking", True), ("enable_thinking", False), ("reasoning_effort", "high")):
        items[f"{key}={value}"] = ([ask, answer], {"chat_template_kwargs": {key: value}})
    return [{"id": name, "messages": messages, **extras} for name, (messages, extras) in items.items()]


def render(tokenizer, item, job):
    options = {"tools": item.get("tools"), "documents": item.get("documents"), **item.get("chat_template_kwargs", {})}
    messages = item["messages"][:-1] if job == "run" else item["messages"]
    with patch("transformers.utils.chat_template_utils.datetime", **{"now.return_value": DATE}):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=job == "run", tokenize=False, **options)


def answer_of(item):
    """Returns text that only the final message holds: its content, or else an argument of its call."""
    final = item["messages"][-1]
    return final["content"].strip() or final["tool_calls"][0]["function"]["arguments"]["port"]


def show_tokens(kengine, job, model, items):
    """Returns kengine's sequence for each id that it accepts, and its warnings."""
    command = [kengine, job, "--model", model, "--input", "-", "--date", f"{DATE:%Y-%m-%d}", "--skip-invalid"]
    command += ["--show-tokens", "--limit", str(len(items)), "--json"]
    lines = "".join(json.dumps(item) + "\n" for item in items)
    done = subprocess.run(command, input=lines, encoding="utf-8", capture_output=True)
    shown = json.loads(done.stdout)["items"] if done.returncode == 0 else []
    return {item["id"]: item["sequences"][0] for item in shown}, done.stderr


def fault(tokenizer, item, job, text, sequence):
    """Returns how kengine's `sequence` departs from transformers' `text`, or None."""
    if job == "score" and answer_of(item) not in text:
        return sequence and "kengine scores an answer that the template leaves out"
    if sequence is None:
        return "kengine refuses it"
    ids = sequence["input_ids"]
    if ids != tokenizer(text, add_special_tokens=False)["input_ids"]:
        ours = tokenizer.decode(ids)
        same = len(os.path.commonprefix([ours, text]))
        before, after = text[max(same - 40, 0) : same], slice(same, same + 60)
        return f"after {before!r}, kengine has {ours[after]!r} and transformers {text[after]!r}"
    if job == "run":
        return None
    answer, start = answer_of(item), sequence["prompt_length"]
    decoded = tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:])
    for context, scored in (decoded, (sequence["context"], sequence["scored"])):
        # Each template spells a call in its own way, so a call need only lie within the scored text.
        found = scored.startswith(answer) if item["messages"][-1]["content"] else answer in scored
        if not found or answer in context or item["messages"][-2]["content"].strip() in scored:
            return f"the context ends in {context[-60:]!r}, and the scored text is {scored[:120]!r}"
    return None


def check(kengine, template, model):
    """Prints what differs under `template`, and returns the number of each outcome."""
    shutil.copy(template, model / "chat_template.jinja")
    tokenizer, counts, remarks = AutoTokenizer.from_pretrained(model), Counter(), defaultdict(list)
    for job in ("run", "score"):
        rendered = []
        for item in conversations():
            try:
                rendered.append((item, render(tokenizer, item, job)))
            # A template can fail with any of Python's errors.
            except Exception as error:
                counts["refused by transformers"] += 1
                remarks[f"transformers refuses ({str(error)[:100]!r})"].append(f"{job} {item['id']}")
        if not rendered:
            continue
        sequences, warnings = show_tokens(kengine, job, model, [item for item, _ in rendered])
        is_missing = False
        for item, text in rendered:
            if item["id"] not in sequences and "&#" in text and "|safe string is not implemented" in warnings:
                counts["refused by kengine"] += 1
                remarks["Jinja2 escapes the text for HTML, which kengine refuses"].append(f"{job} {item['id']}")
            elif found := fault(tokenizer, item, job, text, sequences.get(item["id"])):
                counts["different"] += 1
                remarks[f"DIFFERENT: {found}"].append(f"{job} {item['id']}")
                is_missing |= item["id"] not in sequences
            elif item["id"] in sequences:
                counts["equal"] += 1
            else:
                counts["without an answer"] += 1
                remarks["the template leaves the answer out, and kengine refuses"].append(f"{job} {item['id']}")
        if is_missing:
            remarks[f"kengine said {warnings.strip()!r}"].append(job)
    print(f"{template.name}: {summary(counts)}")
    for remark, names in remarks.items():
        print(f"    {remark}: {', '.join(names[:4])}" + (f" and {len(names) - 4} more" if len(names) > 4 else ""))
    return counts


def summary(counts):
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


if __name__ == "__main__":
    if len(sys.argv) != 3 or not (templates := sorted(Path(sys.argv[2]).glob("*.jinja"))):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        # The tiny model's tokenizer is byte-level, so equal ids mean equal text.
        model = Path(shutil.copytree(ROOT / "models/tiny", Path(scratch) / "model"))
        config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 32768}
        (model / "config.json").write_text(json.dumps(config))
        counts = sum((check(sys.argv[1], template, model) for template in templates), Counter())
    print(f"{len(templates)} templates: {summary(counts)}")
    sys.exit(counts["different"] > 0 or counts["equal"] == 0)
