"""PyTorch hooks that copy kengine's stages and routes out of a transformers model."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

# Each family is listed by what its top-k compares. A multimodal model has the family of its text config.
_LOGITS = {"gpt_oss", "granitemoe", "granitemoehybrid", "llama"}
_SOFTMAX = {"gemma4_text", "mixtral", "olmoe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"}
_GROUPED_SIGMOID = {"deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "nemotron_h"}
FAMILIES = _LOGITS | _SOFTMAX | _GROUPED_SIGMOID | {"deepseek_v2", "kolibri1", "minimax_m2"}


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _part(module: Any, *names: str) -> Any:
    return next((part for name in names if (part := getattr(module, name, None)) is not None), None)


def decoder_of(model: Any) -> Any:
    """Returns the module that holds the text layers, beside which a multimodal model has its towers."""
    return _part(model.model, "language_model") or model.model


def _block_of(layer: Any) -> Any:
    return _part(layer, "mlp", "block_sparse_moe", "mixer")


def router_of(layer: Any) -> Any:
    """Returns None for a layer without experts. Gemma's router belongs to the layer, and any other to its block."""
    return _part(layer, "router") or _part(_block_of(layer), "gate", "router")


def _reject_groups(scores: Tensor, router: Any, counted: int) -> Tensor:
    """Gives minus infinity to the groups that the router rejects. It ranks them by their `counted` best scores."""
    groups = scores.unflatten(1, (router.num_group, -1))
    kept = groups.topk(counted).values.sum(-1).topk(router.topk_group).indices
    rejected = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
    return groups.masked_fill(rejected[..., None], -torch.inf).flatten(1)


def _selection_scores(family: str, layer: Any, logits: Tensor) -> Tensor:
    """Returns the scores that top-k compares, which the routers keep to themselves."""
    router = router_of(layer)
    if family in _SOFTMAX:
        return logits.softmax(-1)
    if family in _GROUPED_SIGMOID:
        return _reject_groups(logits.sigmoid() + router.e_score_correction_bias, router, counted=2)
    if family == "deepseek_v2":
        scores = logits.softmax(-1)
        return scores if router.topk_method == "greedy" else _reject_groups(scores, router, counted=1)
    if family == "kolibri1":
        return logits + router.e_score_correction_bias
    if family == "minimax_m2":
        return logits.sigmoid() + _block_of(layer).e_score_correction_bias
    return logits


class Watch(ExitStack):
    """While it is open, it collects the rows of every forward by tensor name."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.rows: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._config = model.config.get_text_config()
        decoder = decoder_of(model)
        watch_layer = {
            "gemma4_text": self._watch_gemma_layer,
            "granitemoehybrid": self._watch_granite_hybrid_layer,
            "nemotron_h": self._watch_nemotron_layer,
        }.get(self._config.model_type, self._watch_usual_layer)
        # Granite scales the embedding after the module.
        self._before(decoder.layers[0], "embed")
        for index, layer in enumerate(decoder.layers):
            watch_layer(f"layers.{index}.", layer)
            self._after(layer, f"layers.{index}.resid_out")
        self._after(_part(decoder, "norm", "norm_f"), "final_norm")

    def keep(self, name: str, values: Tensor) -> None:
        self.rows[name].append(values.detach().reshape(-1, values.shape[-1]).to("cpu", copy=True))

    def _hook(self, module: Any, read: Callable[[Any], object]) -> None:
        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            read(output)

        if module is not None:
            self.enter_context(module.register_forward_hook(hook))

    def _after(self, module: Any, name: str) -> None:
        self._hook(module, lambda output: self.keep(name, _first(output)))

    def _before(self, module: Any, name: str) -> None:
        self.enter_context(module.register_forward_pre_hook(lambda _, inputs: self.keep(name, inputs[0])))

    def _watch_usual_layer(self, prefix: str, layer: Any) -> None:
        self._watch_mixer(prefix, layer.input_layernorm, _part(layer, "self_attn", "linear_attn", "mamba"))
        self._after(_part(layer, "post_self_attn_layernorm"), prefix + "attn_post")
        self._before(layer.post_attention_layernorm, prefix + "resid_mid")
        self._watch_block(prefix, layer.post_attention_layernorm, layer)
        self._after(_part(layer, "post_mlp_layernorm"), prefix + "moe_post")

    def _watch_granite_hybrid_layer(self, prefix: str, layer: Any) -> None:
        """The layer runs its shared MLP after the routed experts, if it has any, and adds the two itself."""
        self._watch_usual_layer(prefix, layer)
        if layer.has_experts:
            self._after(layer.shared_mlp, prefix + "moe_shared")
            self._hook(layer.shared_mlp, lambda shared: self._add_shared(prefix))
        else:
            self._after(layer.shared_mlp, prefix + "moe_out")

    def _watch_nemotron_layer(self, prefix: str, layer: Any) -> None:
        """The layer has one norm and one block, which transformers calls `mixer` whatever it does."""
        if layer.block_type in ("full_attention", "linear_attention"):
            self._watch_mixer(prefix, layer.norm, layer.mixer)
        else:
            self._watch_block(prefix, layer.norm, layer)

    def _watch_gemma_layer(self, prefix: str, layer: Any) -> None:
        self._watch_mixer(prefix, layer.input_layernorm, layer.self_attn)
        self._after(layer.post_attention_layernorm, prefix + "attn_post")
        self._before(layer.pre_feedforward_layernorm, prefix + "resid_mid")
        if router := router_of(layer):
            # The router, the experts and the dense MLP each scale this norm's output by weights of their own.
            self._after(router.norm, prefix + "moe_in")
            # This router returns probabilities in place of its logits.
            logits: list[Tensor] = []
            self._hook(router.proj, logits.append)
            self._hook(router, lambda output: self._keep_routes(prefix, layer, logits.pop(), *output[1:]))
            self._after(layer.post_feedforward_layernorm_1, prefix + "moe_shared")
        else:
            self._after(layer.pre_feedforward_layernorm, prefix + "moe_in")
        self._before(layer.post_feedforward_layernorm, prefix + "moe_out")
        self._after(layer.post_feedforward_layernorm, prefix + "moe_post")

    def _watch_mixer(self, prefix: str, norm: Any, mixer: Any) -> None:
        """A mixer is attention, a DeltaNet or a Mamba block."""
        self._after(norm, prefix + "attn_in")
        self._hook(_part(mixer, "indexer"), lambda picks: self._keep_picks(prefix, picks))
        self._after(mixer, prefix + "attn_out")

    def _watch_block(self, prefix: str, norm: Any, layer: Any) -> None:
        """A block is a mixture of experts or a dense MLP."""
        block = _block_of(layer)
        self._after(norm, prefix + "moe_in")
        self._hook(router_of(layer), lambda output: self._keep_routes(prefix, layer, *output))
        self._after(_part(block, "shared_experts", "shared_expert"), prefix + "moe_shared")
        self._hook(_part(block, "shared_expert_gate"), lambda gate: self._weigh_shared(prefix, gate))
        self._after(block, prefix + "moe_out")

    def _keep_routes(self, prefix: str, layer: Any, logits: Tensor, weights: Tensor, experts: Tensor) -> None:
        scores = _selection_scores(self._config.model_type, layer, logits.float())
        best_first = scores.gather(1, experts).argsort(descending=True, stable=True)
        self.keep(prefix + "router", logits)
        self.keep(prefix + "scores", scores)
        self.keep(prefix + "experts", experts.gather(1, best_first))
        self.keep(prefix + "weights", weights.gather(1, best_first))

    def _weigh_shared(self, prefix: str, gate: Tensor) -> None:
        self.rows[prefix + "moe_shared"][-1] *= gate.sigmoid().cpu()

    def _add_shared(self, prefix: str) -> None:
        self.rows[prefix + "moe_out"][-1] += self.rows[prefix + "moe_shared"][-1]

    def _keep_picks(self, prefix: str, picks: Tensor) -> None:
        """transformers fills a short row with positions that the token cannot see."""
        picks = picks.reshape(-1, picks.shape[-1]).cpu().long()
        fed = sum(len(rows) for rows in self.rows[prefix + "attn_picks"])
        unseen = (picks < 0) | (picks > fed + torch.arange(len(picks))[:, None])
        width = min(self._config.index_topk, self._config.max_position_embeddings)
        padding = (0, width - picks.shape[1])
        self.keep(prefix + "attn_picks", torch.nn.functional.pad(picks.masked_fill(unseen, -1), padding, value=-1))
