"""Where each family keeps, in transformers, the modules and stages for which kengine has one name."""

from contextlib import ExitStack


def child(module, *names):
    """The first of those children that the module has, or None."""
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def layers(model):
    return getattr(model.model, "language_model", model.model).layers


def is_gemma(layer):
    return hasattr(layer, "post_feedforward_layernorm_2")


def mixer(layer):
    """Its attention, DeltaNet or Mamba. Nemotron calls a layer's only block a mixer even if it is feed-forward."""
    if getattr(layer, "block_type", None) in ["moe", "mlp"]:
        return None
    return child(layer, "self_attn", "linear_attn", "mamba", "mixer")


def recurrent_mixers(model):
    return {index: mixer(layer) for index, layer in enumerate(layers(model)) if hasattr(mixer(layer), "A_log")}


def feed_forward(layer):
    """Gemma's router and experts belong to the layer itself."""
    return layer if is_gemma(layer) else child(layer, "block_sparse_moe", "mlp", "mixer")


def moe_blocks(model):
    return {index: block for index, block in enumerate(map(feed_forward, layers(model))) if hasattr(block, "experts")}


def router(block):
    return child(block, "router", "gate")


def expert_count(block):
    return len(getattr(router(block), "proj", router(block)).weight)


def is_deepseek_v2(router):
    return type(router).__name__ == "DeepseekV2TopkRouter"


def renormalises(router):
    """A router without the setting always renormalises, except DeepSeek-V2's, which never does."""
    return getattr(router, "norm_topk_prob", not is_deepseek_v2(router))


def first(output):
    return output[0] if isinstance(output, tuple) else output


def keep_input(module, seen, key):
    def keep(_, arguments, keywords):
        seen[key] = arguments[0] if arguments else keywords["hidden_states"]

    return module.register_forward_pre_hook(keep, with_kwargs=True)


def keep_output(module, seen, key):
    return module.register_forward_hook(lambda _, __, output: seen.update({key: first(output)}))


def keep_stages(layer, seen):
    """Where no module gives a stage, this keeps its terms: Qwen's `shared_gate`, and Granite's `routed`."""
    block = feed_forward(layer)
    inputs = {"attn_in": mixer(layer)}
    outputs = {"attn_out": mixer(layer), "resid_out": layer}
    if is_gemma(layer):
        inputs["moe_out"] = layer.post_feedforward_layernorm
        outputs |= {
            "attn_post": layer.post_attention_layernorm,
            "moe_in": layer.router.norm,
            "moe_shared": layer.post_feedforward_layernorm_1,
            "moe_post": layer.post_feedforward_layernorm,
        }
    elif hasattr(layer, "shared_mlp"):
        inputs["moe_in"] = block
        outputs |= {"moe_shared": layer.shared_mlp, "routed": block}
    else:
        inputs["moe_in"] = block
        outputs |= {
            "attn_post": child(layer, "post_self_attn_layernorm"),
            "moe_shared": child(block, "shared_experts", "shared_expert"),
            "shared_gate": child(block, "shared_expert_gate"),
            "moe_out": block,
            "moe_post": child(layer, "post_mlp_layernorm"),
        }
    stack = ExitStack()
    for keep, modules in [(keep_input, inputs), (keep_output, outputs)]:
        for stage, module in modules.items():
            if module is not None:
                stack.enter_context(keep(module, seen, stage))
    return stack
