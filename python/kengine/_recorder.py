"""Walks a transformers model as an engine does: the prompt at once, then token by token with a cache."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from kengine._files import Folder, Item, check_destination, read_followed
from kengine._watch import FAMILIES, Watch, router_of

DEFAULT_MAX_TOKENS = 32
PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

Prompt = str | Sequence[int] | Mapping[str, Any]


def record(
    model: Any,
    out: str | PathLike[str],
    prompts: Sequence[Prompt] = (),
    *,
    follow: str | PathLike[str] | None = None,
    tokenizer: Any = None,
    chat: bool = False,
    max_tokens: int | None = None,
    ignore_eos: bool = False,
    force: bool = False,
) -> Path:
    """Records a greedy run of `model` in the folder `out`, with its logits, routes and whole stages.

    A prompt is a text, token ids, or a mapping with an optional `id` and a `text`, `prompt`, `input_ids` or `messages`.
    A chat's `tools`, `documents` and `chat_template_kwargs` go to its template.
    Text needs `tokenizer`. With `follow`, a recording or a goldens file, the model walks those tokens instead,
    and also runs free on their prompts. `max_tokens` is 32 by default, or all that are followed.
    """
    out, followed = Path(out), None if follow is None else Path(follow)
    if followed and followed.name == "run.json":
        followed = followed.parent
    facts = _describe(model)
    if isinstance(prompts, str) or bool(prompts) == bool(followed):
        raise ValueError("give either a list of prompts or a run to follow")
    if max_tokens is not None and max_tokens < 1:
        raise ValueError("max_tokens must be 1 or more")
    items = read_followed(followed) if followed else [_item(prompt, tokenizer, chat) for prompt in prompts]
    _check_tokens(items, model.config.vocab_size)
    check_destination(out, force, followed)

    ends = model.generation_config.eos_token_id
    ends = set() if ignore_eos or followed or ends is None else set(ends) if isinstance(ends, list) else {ends}
    folder = Folder(out, facts)
    for index, item in enumerate(items):
        forced = item.followed and item.followed[:max_tokens]
        count = len(forced) if forced else max_tokens or DEFAULT_MAX_TOKENS
        with Watch(model) as watch:
            generated = []
            for token, logits in _walk(model, item.prompt, count, ends, forced):
                watch.keep("logits", logits)
                generated.append(token)
        # Until it leaves the followed tokens, the walk was the free run.
        if forced and generated[:-1] != forced[:-1]:
            generated = [token for token, _ in _walk(model, item.prompt, count, ends, None)]
        line = {"id": index if item.id is None else item.id, "input_ids": item.prompt, "generated_ids": generated}
        folder.add(line | ({"followed_ids": forced} if forced else {}), _with_positions(watch, len(item.prompt)))
    folder.finish()
    return out


def _walk(
    model: Any, prompt: list[int], count: int, ends: set[int], forced: list[int] | None
) -> Iterator[tuple[int, Tensor]]:
    """Yields the best token and the logits of each decode position."""
    fed, cache = prompt, None
    for step in range(count):
        with torch.no_grad():
            output = model(torch.tensor([fed], device=model.device), cache=cache, use_cache=True, logits_to_keep=1)
        logits, cache = output.logits[0, -1], output.cache
        token = int(logits.cpu().argmax())
        yield token, logits
        if token in ends:
            return
        fed = [forced[step] if forced else token]


def _with_positions(watch: Watch, prompt_length: int) -> dict[str, Tensor]:
    tensors = {}
    for name in list(watch.rows):
        rows = tensors[name] = torch.cat(watch.rows.pop(name))
        tensors[f"{name}.positions"] = torch.arange(len(rows)) + (prompt_length - 1 if name == "logits" else 0)
    return tensors


def _describe(model: Any) -> dict[str, Any]:
    config = model.config
    if config.model_type not in FAMILIES:
        raise ValueError(f"the family {config.model_type} is not one of {', '.join(sorted(FAMILIES))}")
    if model.dtype not in PRECISIONS:
        raise ValueError(f"the model's dtype is {model.dtype}, and not float32, bfloat16 or float16")
    if model.training:
        raise ValueError("the model is in training mode: call model.eval()")
    routers = {index: router for index, layer in enumerate(model.model.layers) if (router := router_of(layer))}
    first = next(iter(routers.values()), None)
    return {
        "engine": f"transformers {transformers.__version__}",
        "precision": PRECISIONS[model.dtype],
        "device": str(model.device),
        "model": {
            "name": config.name_or_path or None,
            "family": config.model_type,
            "layers": len(model.model.layers),
            "expert_layers": list(routers),
            "experts": len(first.weight) if first else 0,
            "top_k": first.top_k if first else 0,
            "hidden_size": config.hidden_size,
            "vocab_size": config.vocab_size,
        },
    }


def _item(prompt: Prompt, tokenizer: Any, chat: bool) -> Item:
    fields = prompt if isinstance(prompt, Mapping) else {"text" if isinstance(prompt, str) else "input_ids": prompt}
    given = [key for key in ("input_ids", "messages", "text", "prompt") if fields.get(key) is not None]
    if len(given) != 1:
        raise ValueError("an item needs exactly one of text, prompt, input_ids and messages")
    content: Any = fields[given[0]]
    if given == ["input_ids"]:
        if chat:
            raise ValueError("chat applies to text, but an item has input_ids")
        ids = content.tolist() if hasattr(content, "tolist") else content
        return Item(
            fields.get("id"), ids[: fields["kengine.prompt_length"]] if "kengine.prompt_length" in fields else ids
        )
    if tokenizer is None:
        raise ValueError("text needs a tokenizer")
    if given != ["messages"] and not isinstance(content, str):
        raise ValueError(f"an item's {given[0]} is not a string")
    if given != ["messages"] and not chat:
        return Item(fields.get("id"), tokenizer(content)["input_ids"])
    messages = content if given == ["messages"] else [{"role": "user", "content": content}]
    if messages and messages[-1].get("role") == "assistant":
        messages = messages[:-1]
    variables = fields.get("chat_template_kwargs") or {}
    if not isinstance(variables, Mapping):
        raise ValueError("an item's chat_template_kwargs is not a mapping")
    extras = {key: fields[key] for key in ("tools", "documents") if fields.get(key) is not None}
    encoded = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, **{**variables, **extras}
    )
    return Item(fields.get("id"), encoded["input_ids"])


def _check_tokens(items: list[Item], vocabulary: int) -> None:
    if not items:
        raise ValueError("there are no items")
    for index, item in enumerate(items):
        for tokens in [item.prompt] + ([] if item.followed is None else [item.followed]):
            is_list = isinstance(tokens, list | tuple) and len(tokens) > 0
            if not is_list or not all(type(token) is int and 0 <= token < vocabulary for token in tokens):
                raise ValueError(f"item {index} needs one or more token ids from 0 to {vocabulary - 1}")
