"""Tiny random checkpoints. No size is a multiple of a vector's width, and no norm is all ones."""

import shutil

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GraniteMoeConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

VOCABULARY = 301
TRAINING_TEXT = "the river runs to the sea and the rain returns to the hills in the night " * 3 + (
    "a heron stands in the shallow water and waits for the light of the morning " * 2
)
CHAT_TEMPLATE = """{{ bos_token }}{{ strftime_now('%B %d, %Y') }}
{% for message in messages %}
  {% if message.role not in ['user', 'assistant'] %}{{ raise_exception('unknown role') }}{% endif %}
[{{ message.role }}] {{ message.content.strip() }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant] {% endif %}"""

COMMON = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 400,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.3,
    "logits_scaling": 1.5,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "num_local_experts",
    "num_experts_per_tok",
)
# The type, the sizes, other settings, and the size of a shard.
VARIANTS = {
    "tiny": (torch.bfloat16, (3, 36, 6, 2, 21, 7, 3), {"tie_word_embeddings": True}, "1GB"),
    "tiny-f16-shards": (torch.float16, (2, 54, 3, 3, 11, 5, 5), {"attention_bias": True}, "50KB"),
    "tiny-f32": (torch.float32, (2, 10, 5, 1, 35, 3, 1), {"rope_theta": 500.0}, "1GB"),
}


def make_tokenizer():
    """Byte-level, and it adds a BOS, which the chat template writes too."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def write(name, folder):
    dtype, sizes, settings, shard_size = VARIANTS[name]
    torch.manual_seed(1)
    config = GraniteMoeConfig(**COMMON, **dict(zip(SIZES, sizes, strict=True)), **settings)
    model = AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        if "norm" in key:
            parameter.data.uniform_(0.5, 1.5)
        else:
            # Small embeddings keep a tied head from predicting the token that it was fed.
            parameter.data.normal_(0, (0.6 if "embed" in key else 2.0) / parameter.shape[-1] ** 0.5)
    if "tie_word_embeddings" in settings:
        model.model.norm.weight.data *= 4
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if name == "tiny":
        make_tokenizer().save_pretrained(folder)


def config_from(settings):
    """transformers knows `kimi_k2` only inside Kimi K2.5, where it too reads it as `deepseek_v3`."""
    model_type = "deepseek_v3" if settings["model_type"] == "kimi_k2" else settings["model_type"]
    return AutoConfig.for_model(**settings | {"model_type": model_type})


def auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def load_with_report(name_or_folder, dtype=torch.float32):
    """The model, and the tensors that were missing, unexpected or misshapen."""
    config = config_from(PreTrainedConfig.get_config_dict(name_or_folder)[0])
    if config.model_type == "kimi_k25" and hasattr(config.text_config, "quantization_config"):
        # The published list covers only the text model, so transformers would look for a quantised tower.
        config.text_config.quantization_config["ignore"] += ["re:.*vision_tower.*", "re:.*mm_projector.*"]
    model, report = auto_class(config).from_pretrained(
        name_or_folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
        output_loading_info=True,
    )
    return model.eval(), report


def load(name_or_folder, dtype=torch.float32):
    return load_with_report(name_or_folder, dtype)[0]
