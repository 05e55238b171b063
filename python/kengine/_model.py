"""A loaded model, with a method for each job, and the jobs that need none."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from kengine import _items, _keywords
from kengine._errors import InputError
from kengine._run import Generation, Run, Scratch, read_record
from kengine._session import KEPT_ITEMS, AnyRun, Session, listed
from kengine._trace import GRADIENT, Outcome, Stages, Terms, Trace
from kengine._words import flags, is_collection

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [*names]


class Model:
    """What `load` returns. It runs one call at a time, and other Python threads run meanwhile."""

    def __init__(self, name: _items.Path, progress: bool, settings: _keywords.Settings) -> None:
        # A path is made absolute, so that it still leads to the model after a change of folder.
        self.name = os.path.abspath(name) if os.path.exists(name) else os.fspath(name)
        self._session, self._settings = Session(progress), {"model": self.name, **settings}
        facts = self._session.ask("load", {"words": ["kengine", "run", *flags(self._settings)]})
        self.family: str = facts["family"]
        self.layers: int = facts["layers"]
        self.expert_layers: list[int] = facts["expert_layers"]
        self.experts: int = facts["experts"]
        self.top_k: int = facts["top_k"]
        self.hidden_size: int = facts["hidden_size"]
        self.vocab_size: int = facts["vocab_size"]
        self.context_length: int = facts["context_length"]
        self.stages: list[str] = facts["stages"]
        self.bos_token: int | None = facts["bos_token"]
        self.eos_token: int | None = facts["eos_token"]

    def __repr__(self) -> str:
        return f"<kengine.Model: {self.name}, {self.layers} layers, top {self.top_k} of {self.experts} experts>"

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """With `special_tokens`, the ids have whatever the tokenizer puts around a text."""
        return self._session.native.encode(text, special_tokens)

    def decode(self, tokens: int | Iterable[int], *, special_tokens: bool = True) -> str:
        ids = np.atleast_1d(np.asarray([*tokens] if is_collection(tokens) else tokens)).tolist()
        if wrong := [token for token in ids if not isinstance(token, int) or not 0 <= token < self.vocab_size]:
            raise InputError(f"{wrong[0]!r} is no token: the vocabulary has ids 0 to {self.vocab_size - 1}")
        return self._session.native.decode(ids, special_tokens)

    def _render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], open_answer: bool
    ) -> str:
        words = ["kengine", "run", *flags(self._settings)]
        request = {"words": words, "messages": messages, "variables": variables, "open_answer": open_answer}
        return str(self._session.ask("chat", request))

    def trace(
        self,
        item: _items.Item,
        *,
        stages: str | Iterable[str] = (),
        gradients: str | Iterable[str] = (),
        expert_terms: bool = False,
        layers: int | Iterable[int] | None = None,
        **keywords: Unpack[_keywords.Tracing],
    ) -> Trace:
        """Runs one text or one list of token ids, and returns its logits, its routes and whatever else is asked for.

        `gradients` names stages, or `gates`. The loss is the summed NLL of all tokens but the first, or of the
        continuation if `item` is {"prompt": ..., "continuation": ...}. `layers` limits stages, gradients and terms.
        """
                if unknown := keywords.keys() - _keywords.Tracing.__optional_keys__:
            raise InputError(f"trace has no keyword `{min(unknown)}`")
        if wrong_names := {*_names(stages)} - {*self.stages, *(GRADIENT + name for name in [*self.stages, "gates"])}:
            raise InputError(f"the model has no stage {min(wrong_names)}: it has {', '.join(self.stages)}")
own: dict[str, Any] = {**self._settings, **keywords}
        probes, options, fields = listed(own.pop("probes", ())), own.pop("options", None), _items.fields_of(item)
        chosen = None if layers is None else [*layers] if isinstance(layers, Iterable) else [layers]
        if wrong := [layer for layer in chosen or [] if layer not in range(self.layers)]:
            raise InputError(f"layer {wrong[0]!r} does not exist: the model has layers 0 to {self.layers - 1}")
        names = _names(stages) + [GRADIENT + name.removeprefix(GRADIENT) for name in _names(gradients)]
        outcome, kept = Outcome(), Stages(names, chosen)
        terms = Terms([layer for layer in self.expert_layers if chosen is None or layer in chosen])
        probes += [outcome, *([kept] if names else []), *([terms] if expert_terms else [])]
        is_answered = any(dict(last).get("role") == "assistant" for last in fields.get("messages", [])[-1:])
        request = {
            "words": ["kengine", "score", *flags(own | {"input": KEPT_ITEMS})],
            "item": fields,
            "is_scored": is_answered or "continuation" in fields or "kengine.prompt_length" in fields,
            "folder": (scratch := Scratch()),
        }
        self._session.ask("trace", request, probes, options)
        experts = outcome.experts()
        return Trace(
            tokens=np.array(outcome.tokens),
            texts=outcome.texts,
            logits=outcome.all_logits.values,
            experts=experts,
            weights=outcome.weights(),
            expert_terms=terms.arrays(experts),
            stages=kept.arrays(of_gradients=False),
            gradients=kept.arrays(of_gradients=True),
            _scratch=scratch,
        )

    def _job(
        self,
        kind: type[AnyRun],
        command: str,
        keywords: Mapping[str, Any],
        items: "_items.Items | None",
        *arguments: _items.Path,
    ) -> AnyRun:
                if "model" in keywords:
            raise InputError("a job runs on its own model: load the other one with kengine.load")
return self._session.job(kind, command, {**self._settings, **keywords}, items, arguments)

    def generate(self, items: _items.Items, **keywords: Unpack[_keywords.Generating]) -> Generation:
        """Continues each item, as `kengine run` does."""
        return self._job(Generation, "run", keywords, items)

    def score(self, items: _items.Items, **keywords: Unpack[_keywords.Scoring]) -> Run:
        """Measures how well the model predicts the items, and what the probes do to that."""
        return self._job(Run, "score", keywords, items)

    def sweep(self, items: _items.Items, **keywords: Unpack[_keywords.Sweeping]) -> Run:
        """Measures or estimates what each expert causes."""
        return self._job(Run, "sweep", keywords, items)

    def patch(self, items: _items.Items, **keywords: Unpack[_keywords.Patching]) -> Run:
        """Patches each item's `prompt` with its `donor`, and measures its `target` against its `contrast`."""
        return self._job(Run, "patch", keywords, items)

    def record(self, items: "_items.Items | None" = None, **keywords: Unpack[_keywords.Recording]) -> Run:
        """Saves a greedy run of the items, or a walk on the tokens of the recording `follow`."""
        return self._job(Run, "record", keywords, items)

    def prune(
        self,
        sweep: _items.Path,
        *,
        out: _items.Path,
        held_out: "_items.Items | None" = None,
        **keywords: Unpack[_keywords.Pruning],
    ) -> Run:
        """Writes a checkpoint without the experts that `sweep` ranks lowest. `load` takes `out`."""
        return self._job(Run, "prune", {"out": out, **keywords}, held_out, sweep)

    def explain(self, reference: _items.Path, candidate: _items.Path, **keywords: Unpack[_keywords.Explaining]) -> Run:
        """Finds the operation that makes two recordings of this model diverge."""
        return self._job(Run, "explain", keywords, None, reference, candidate)


def load(name: _items.Path = DEFAULT_MODEL, *, progress: bool = True, **settings: Unpack[_keywords.Settings]) -> Model:
    """Loads a folder, a GGUF file or a hub id. Without `progress`, only warnings are shown."""
    return Model(name, progress, settings)


def compare(
    reference: _items.Path, candidate: _items.Path | None = None, **keywords: Unpack[_keywords.Comparing]
) -> Run:
    """Finds where two runs diverge. The summary's `verdict` says whether that matters."""
    return Session(True).job(
        Run, "compare", keywords, None, [reference] if candidate is None else [reference, candidate]
    )


def _rebuild(
    kind: str, request: dict[str, Any], model: _items.Path | None, out: _items.Path | None, force: bool
) -> tuple[Any, Run]:
    scratch = Scratch() if out is None else None
    folder = Path(scratch or out or ".").expanduser().absolute()
    destination = {"out": folder, "force": force, "command": ["kengine", kind]}
    answer = Session(True).ask(kind, request | {"model": model, "destination": destination})
    return answer, Run(folder, read_record(folder), scratch)


def merge(
    shards: Sequence[_items.Path],
    *,
    model: _items.Path | None = None,
    out: _items.Path | None = None,
    force: bool = False,
) -> Run:
    """Puts the shards of a sweep or a score together. `model` says where their model is now."""
    return _rebuild("merge", {"shards": [*shards]}, model, out, force)[1]


def rerun(
    folder: _items.Path, *, model: _items.Path | None = None, out: _items.Path | None = None, force: bool = False
) -> tuple[dict[str, Any], Run]:
    """Repeats a run. Returns what `kengine rerun --json` prints, whose `same` is the verdict, and the new run."""
    return _rebuild("rerun", {"folder": folder}, model, out, force)
