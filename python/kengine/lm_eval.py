"""The model `kengine` of lm-evaluation-harness. `python -m kengine.lm_eval` is the harness's command with it added."""

# ruff: noqa: E402
import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from kengine._extras import require, require_engine

require("lm-eval")
require_engine()

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from kengine import _items, _keywords
from kengine._errors import InputError
from kengine._model import DEFAULT_MODEL, Model, load
from kengine._session import AnyProbe

__all__ = ["KengineLM"]

# A task may name these settings of transformers' sampler, but only with the value that changes nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
# The harness passes these. kengine's batches change no result, and it runs none of a checkpoint's code.
_WITHOUT_EFFECT = {"batch_size", "max_batch_size", "trust_remote_code"}
_END_MARK = "\ue000"


@register_model("kengine")
class KengineLM(TemplateLM):  # type: ignore[misc]
    """Runs the harness's requests on a model with `probes` on. Other keywords go to `kengine.load`.

    In `--model_args` a comma parts the arguments, so `;` parts a list there: `probes=ablate,ablate.cells=5:4;6:1`.
    """

    def __init__(
        self,
        pretrained: "Model | _items.Path" = DEFAULT_MODEL,
        probes: str | Sequence[AnyProbe] = (),
        options: Mapping[str, object] | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        think_end_token: str | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__()
        settings = {key: value for key, value in settings.items() if key not in _WITHOUT_EFFECT}
        dotted = {key: str(settings.pop(key)).replace(";", ",") for key in [*settings] if "." in key}
        if isinstance(pretrained, Model) and settings:
            raise InputError(f"the model is already loaded, so give {min(settings)} to kengine.load")
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, **settings)
        self._probing: _keywords.Probing = {
            "probes": probes.split(";") if isinstance(probes, str) else probes,
            "options": dotted | dict(options or {}),
        }
        self.max_length, self.max_gen_toks = max_length or self.model.context_length, max_gen_toks
        self._adds_bos, self._think_end, self._seed = add_bos_token, think_end_token, seed
        self._variables = dict(chat_template_args or {})

    @property
    def eot_token_id(self) -> int:
        if self.model.eos_token is None:
            raise InputError(f"the tokenizer of {self.model.name} names no EOS token")
        return self.model.eos_token

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.model.bos_token is None else self.model.bos_token

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of rendered prompts by this."""
        return sha256(json.dumps([self.model.name, self._variables]).encode()).hexdigest()[:16]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            has_prefix = string.startswith(self.model.decode(self.prefix_token_id))
            add_special_tokens = self._adds_bos is not False and not has_prefix
        return self.model.encode(string, special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self.model._render_chat(chat_history, self._variables, open_answer=True)
        # The last message is to be continued, so the text is cut at a mark behind it. The mark's space shows whether
        # the template trims a message.
        *earlier, last = chat_history
        marked = last | {"content": f"{last['content']}{_END_MARK} "}
        text, found, rest = self.model._render_chat([*earlier, marked], self._variables, False).rpartition(_END_MARK)
        if not found:
            raise InputError("the chat template leaves out the last message, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str] | None, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        if not requests:
            return []
        items = []
        for _key, context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise InputError(f"a continuation has {len(continuation)} tokens, and needs 1 to {self.max_length}")
            # The last token is only predicted, so one more fits than the model has positions.
            tokens = (context + continuation)[-self.max_length - 1 :]
            items.append({"input_ids": tokens, "kengine.prompt_length": len(tokens) - len(continuation)})
        scored = self.model.score(items, probed_only=True, **self._probing).table("tokens").groupby("item")
        results = [
            (-float(nll), bool(right)) for nll, right in zip(scored["nll"].sum(), scored["correct"].all(), strict=True)
        ]
        for (key, _context, _continuation), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        results, totals = (
            self._loglikelihood_tokens([(None, context, own) for _, (context, own) in windows]),
            [0.0] * len(requests),
        )
        for (index, _), (log_probability, _) in zip(windows, results, strict=True):
            totals[index] += log_probability
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(index)
        answers = [""] * len(requests)
        for group in groups.values():
            texts = self._generate([requests[index].args[0] for index in group], requests[group[0]].args[1])
            for index, text in zip(group, texts, strict=True):
                answers[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return answers

    def _generate(self, contexts: list[str], asked: dict[str, Any]) -> list[str]:
        settings = normalize_gen_kwargs(asked, self.max_gen_toks)
        until = [*filter(None, handle_stop_sequences(settings.pop("until"), self.model.decode(self.eot_token_id)))]
        limit, samples = settings.pop("max_gen_toks"), settings.pop("do_sample")
        temperature, top_k, top_p = (settings.pop(key, None) for key in ("temperature", "top_k", "top_p"))
        total = settings.pop("max_length", None)
        if unknown := [key for key, value in settings.items() if value is not None and value != _NEUTRAL.get(key)]:
            raise InputError(f"the task asks for {unknown[0]}={settings[unknown[0]]}, which kengine's sampler lacks")
        if limit >= self.max_length:
            raise InputError(
                f"the task generates {limit} tokens, which leaves no room in a context of {self.max_length}"
            )
        sampling: dict[str, Any] = {}
        if samples:
            # A top-k of 0 or less turns it off.
            top_k = top_k if top_k and top_k > 0 else None
            sampling = {"temperature": 1.0 if temperature is None else temperature, "top_k": top_k, "top_p": top_p}
        prompts = [
            (self.tok_encode(context) or [self.prefix_token_id])[limit - self.max_length :] for context in contexts
        ]
        # A task's `max_length` counts the prompt too, so each prompt then has a limit of its own.
        batches = [(prompts, limit)] if total is None else [([prompt], total - len(prompt)) for prompt in prompts]
        texts = [
            text
            for batch, room in batches
            for text in self.model.generate(
                batch, max_tokens=room, stop=until, seed=self._seed, **sampling, **self._probing
            ).texts
        ]
        return [postprocess_generated_text(text, until, self._think_end) for text in texts]


def _main() -> None:
    from lm_eval.__main__ import cli_evaluate

    # The harness's own defaults are transformers and a GPU. The user's flags come later, and so override these.
    if sys.argv[1:] and sys.argv[1] not in ("ls", "validate", "-h", "--help"):
        sys.argv[1 : 1 + (sys.argv[1] == "run")] = ["run", "--model", "kengine", "--device", "cpu"]
    cli_evaluate()


if __name__ == "__main__":
    _main()
