"""Walks a transformers model as an engine does: the prompt at once, then token by token with a cache."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from kengine._files import Folder, Item, check_destination, read_followed
from kengine._terminal import note
from kengine._watch import FAMILIES, Watch, decoder_of, router_of

DEFAULT_MAX_TOKENS = 32
PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

Prompt = str | Sequence[int] | Mapping[str, Any]


def load(name: str | PathLike[str], dtype: torch.dtype, **options: Any) -> Any:
    """Loads a checkpoint with transformers' own classes, and never runs the checkpoint's code."""
    settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
    family = settings.get("model_type")
    if family == "kimi_k25":
        # Only the text model is loaded, since transformers would apply its quantisation to the vision tower too.
        quantisation = {key: settings[key] for key in ["quantization_config"] if key in settings}
        settings = quantisation | settings.get("text_config", {})
        options["key_mapping"] = {
            r"^language_model\.model\.blocks\.": "model.layers.",
            r"^language_model\.": "",
            r"^model\.language_model\.": "model.",
        }
    if family in ("kimi_k2", "kimi_k25"):
        # Kimi K2 is DeepSeek-V3 under a name that transformers does not know.
        options["config"] = transformers.DeepseekV3Config.from_dict(settings | {"model_type": "deepseek_v3"})
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"transformers finds no {missing[0]} in {name}, and would use random weights in its place")
    if (settings.get("quantization_config") or {}).get("format") == "pack-quantized":
        _cast_unpacked_experts(model, dtype)
    return model.eval()


def _cast_unpacked_experts(model: Any, dtype: torch.dtype) -> None:
    """transformers leaves unpacked INT4 experts in the type of their scales, and then cannot multiply by them."""
    strays = [weights for name, weights in model.named_parameters() if ".experts." in name and weights.dtype != dtype]
    if strays:
        note(f"transformers rounds these experts to {strays[0].dtype}, so they differ slightly from kengine's.")
    for weights in strays:
        weights.data = weights.data.to(dtype)


def load_tokenizer(name: str | PathLike[str]) -> Any:
    # Kimi's rule for splitting text is in its own code, and transformers would silently apply GPT-4's.
    if transformers.utils.has_file(name, "tiktoken.model") and not transformers.utils.has_file(name, "tokenizer.json"):
        raise ValueError(
            f"{name} has only a tiktoken file, which transformers would misread: give input_ids, or follow a recording"
        )
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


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
    _check_tokens(items, facts["model"]["vocab_size"])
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
        # Given a count in place of this index, Gemma's layers that share keys would skip all but the last token.
        last = torch.tensor([len(fed) - 1])
        with torch.no_grad():
            output = model(torch.tensor([fed], device=model.device), cache=cache, use_cache=True, logits_to_keep=last)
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
    config = model.config.get_text_config()
    if config.model_type not in FAMILIES:
        raise ValueError(f"the family {config.model_type} is not one of {', '.join(sorted(FAMILIES))}")
    if model.dtype not in PRECISIONS:
        raise ValueError(f"the model's dtype is {model.dtype}, and not float32, bfloat16 or float16")
    if model.training:
        raise ValueError("the model is in training mode: call model.eval()")
    layers = decoder_of(model).layers
    routers = {index: router for index, layer in enumerate(layers) if (router := router_of(layer))}
    experts, top_k = _router_sizes(next(iter(routers.values()))) if routers else (0, 0)
    return {
        "engine": f"transformers {transformers.__version__}",
        "precision": PRECISIONS[model.dtype],
        "device": str(model.device),
        "model": {
            "name": model.name_or_path or None,
            "family": config.model_type,
            "layers": len(layers),
            "expert_layers": list(routers),
            "experts": experts,
            "top_k": top_k,
            "hidden_size": config.hidden_size,
            "vocab_size": config.vocab_size,
        },
    }


def _router_sizes(router: Any) -> tuple[int, int]:
    """Returns the number of experts, and how many of them a token takes. Gemma's router has names of its own."""
    if hasattr(router, "proj"):
        return len(router.proj.weight), router.config.top_k_experts
    return len(router.weight), router.top_k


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
