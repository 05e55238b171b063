"""What llama.cpp's tools and our recorder write for tiny models, and what transformers computes for the same tokens."""

import copy
import re
import shutil
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import ablation
import families
import llama_cpp
import numpy as np
import random_models
import torch
from fixtures import ROOT, greedy, logits_of, save
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

OUT, PASSAGE = ROOT / "llama.cpp", ROOT / "passage.txt"
MORE_TYPES = llama_cpp.VARIANTS["granitemoe"][0] | {"hidden_size": 256, "num_hidden_layers": 2}
QUANTISATION = (
    "--tensor-type attn_q=q2_k --tensor-type attn_k=q3_k --tensor-type attn_v=iq4_nl --tensor-type attn_output=mxfp4 "
    "--tensor-type ffn_gate_exps=iq4_xs --tensor-type blk.0.ffn_up_exps=q2_k --tensor-type blk.1.ffn_up_exps=q3_k "
    "--tensor-type blk.0.ffn_down_exps=iq4_nl --tensor-type blk.1.ffn_down_exps=mxfp4 --token-embedding-type iq4_xs "
    "Q8_0"
)
REMOVED = [(0, 1), (0, 4), (1, 0), (1, 5)]
ITEMS = [families.TOKENS[:50], families.TOKENS[50:57], families.TOKENS[57:]]
# Mixtral adds a BOS, and its odd window shows which way half of a window is rounded.
WINDOWS = {"granitemoe": 32, "mixtral": 33}
CHUNKS = 3
# llama-results aborts unless the prompt is a multiple of 4 tokens long.
RESULTS_TOKENS = 16
# With these flags, the inputs of products are all that llama.cpp rounds.
EXACT_ATTENTION = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
# The model, the number of generated tokens, and llama.cpp's flags.
RECORDINGS = {
    "correct": ("granitemoe", 12, []),
    "wrong-rope": ("granitemoe", 12, ["--rope-freq-base", "1000"]),
    "wrong-logit-scale": ("granitemoe", 12, ["--override-kv", "granitemoe.logit_scale=float:2"]),
    "correct-more-types": ("more-types", 6, []),
}


def run(program, *arguments):
    """Runs a program of llama.cpp's, by its name or its path, and returns all that it prints."""
    command = [llama_cpp.TOOLS / "build/bin" / program, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-2000:]}"
    return done.stdout


def figure(printed, label):
    """The number that follows `label` in what llama-perplexity printed."""
    return float(re.search(re.escape(label) + r"\s*[:=]\s*(-?[\d.]+)", printed)[1])


def build_recorder(folder):
    """Builds it in `folder`, on links to the libraries that bench/setup has built."""
    (folder / "bin").mkdir(parents=True)
    for library in (llama_cpp.TOOLS / "build/bin").glob("lib*"):
        (folder / "bin" / library.name).symlink_to(library.resolve())
    command = [ROOT.parent.parent / "recorders/llama.cpp/build", llama_cpp.source(), folder]
    return Path(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip())


def prompt_of(tokenizer, tokens):
    """The shortest beginning of the passage that has this many tokens."""
    text = PASSAGE.read_text()
    return next(text[:end] for end in range(len(text)) if len(tokenizer.encode(text[:end])) == tokens)


def read_results(file):
    """The tokens and the log-probabilities in a file of llama-results."""
    llama_cpp.source()
    import gguf

    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    logits = torch.from_numpy(tensors["logits"].reshape(len(tensors["tokens"]), -1).copy())
    return tensors["tokens"].tolist(), logits.double().log_softmax(-1)


def read_base(file):
    """Each chunk's tokens, and the log-probabilities of all rows, in a file of --kl-divergence-base."""
    window, vocabulary, count = np.fromfile(file, "<i4", 3, offset=8).tolist()
    chunks = np.fromfile(file, "<i4", count * window, offset=20).reshape(count, window)
    row = [("scale", "<f4", (1,)), ("lowest", "<f4", (1,)), ("steps", "<u2", (vocabulary + vocabulary % 2,))]
    rows = np.fromfile(file, row, offset=20 + chunks.nbytes)
    return chunks.tolist(), torch.from_numpy(rows["scale"] * rows["steps"][:, :vocabulary] + rows["lowest"]).double()


def model_file(name):
    return OUT / f"{name}.gguf" if name == "more-types" else ROOT / f"models/gguf/{name}.gguf"


def random_model(name, settings):
    """The model that `llama_cpp.write_gguf` gives to the converter, from the same seed."""
    torch.manual_seed(len(name))
    config = AutoConfig.for_model(name, **copy.deepcopy(llama_cpp.COMMON | settings))
    model = AutoModelForCausalLM.from_config(config).eval()
    random_models.randomise(model)
    return model


def load(name):
    model = random_model(name, llama_cpp.VARIANTS[name][0])
    llama_cpp.take_values(model, model_file(name))
    return model


def log_probabilities(model, tokens):
    return logits_of(model, tokens).double().log_softmax(-1)


def kls(reference, candidate):
    return (reference.exp() * (reference - candidate)).sum(-1)


def distance(reference, candidate):
    return {
        "compared": len(reference),
        "kl": kls(reference, candidate).mean().item(),
        "largest_difference": (reference - candidate).abs().max().item(),
    }


def write_more_types(folder, tensors):
    file, model = model_file("more-types"), random_model("granitemoe", MORE_TYPES)
    # `take_values` refuses an error of 20%, and Q2_K leaves 30% of normal weights. So these lie near four levels.
    for key, weights in model.named_parameters():
        if "q_proj" in key or "gate_up_proj" in key:
            step = weights.std()
            weights.copy_(step * (torch.randint(4, weights.shape) - 1.5 + 0.1 * torch.randn(weights.shape)))
    model.save_pretrained(folder)
    llama_cpp.write_tokenizer(GPT2Tokenizer, folder)
    llama_cpp.convert(folder, folder / "plain.gguf", "f32", "refact")
    llama_cpp.quantise(folder / "plain.gguf", file, QUANTISATION)
    types = llama_cpp.take_values(model, file)

    def predictions():
        return torch.cat([log_probabilities(model, tokens)[:-1] for tokens in ITEMS])

    tensors["more-types"], whole = families.nlls(model), predictions()
    with ablation.ablate(model, "mask", [(*cell, 0) for cell in REMOVED]):
        tensors["more-types pruned"], pruned = families.nlls(model), predictions()
    facts = {"types": types, "generated_ids": greedy(model, families.TOKENS, 4)[0], "removed": REMOVED}
    return facts | {"items": ITEMS, "against": against(whole, pruned)}


def write_results(name, model, tokenizer):
    prompt, file = prompt_of(tokenizer, RESULTS_TOKENS), OUT / f"{name}.results"
    # The file holds the model's path as it was given.
    with chdir(model_file(name).parent):
        run("llama-results", "-m", f"{name}.gguf", "-p", prompt, "-t", 1, "-o", file, *EXACT_ATTENTION)
    tokens, theirs = read_results(file)
    assert tokens == tokenizer.encode(prompt)
    return {"tokens": tokens} | distance(log_probabilities(model, tokens), theirs)


def write_base(name, model, tokenizer, folder, tensors):
    window, file, whole = WINDOWS[name], OUT / f"{name}.kld", folder / "whole.kld"
    flags = ["-m", model_file(name), "-f", PASSAGE, "-c", window, "-b", window, "-t", 1, *EXACT_ATTENTION]
    run("llama-perplexity", *flags, "--chunks", CHUNKS, "--kl-divergence-base", file)
    printed = run("llama-perplexity", *flags, "--kl-divergence-base", whole)

    # llama-perplexity replaces each chunk's first token if the model adds a BOS, and scores the chunk's second half.
    start = tokenizer.encode("")
    chunks = [start + chunk[len(start) :] for chunk in read_base(whole)[0]]
    ours = torch.cat([log_probabilities(model, chunk)[window // 2 : -1] for chunk in chunks])
    gold = torch.tensor([token for chunk in chunks for token in chunk[window // 2 + 1 :]])
    nlls, theirs = -ours.gather(1, gold[:, None])[:, 0], read_base(file)[1]
    tensors[f"{name} perplexity"] = nlls.float()
    facts = {"window": window, "chunks": chunks[:CHUNKS], "all_chunks": len(chunks)}
    facts["perplexity"] = figure(printed, "Final estimate: PPL")
    assert abs(nlls.mean().exp() / facts["perplexity"] - 1) < 2e-3, "this is not llama-perplexity's protocol"
    return facts | distance(ours[: len(theirs)], theirs)


def against(whole, pruned):
    """The figures of `score --against`."""
    quantiles = np.quantile(kls(whole, pruned).numpy(), [0.5, 0.99, 0.999]).tolist()
    same_top = (whole.argmax(-1) == pruned.argmax(-1)).double().mean().item()
    return dict(zip(["kl_median", "kl_p99", "kl_p999", "same_top"], [*quantiles, same_top], strict=True))


def write_drafting():
    """Adds a multi-token prediction layer to Qwen3.5's file, and pads the lists by layer as the converter does."""
    llama_cpp.source()
    import gguf

    reader = gguf.GGUFReader(ROOT / "models/gguf-families/qwen3_5_moe.gguf")
    name = reader.fields["general.architecture"].contents()
    writer, layers = gguf.GGUFWriter(OUT / "drafting.gguf", name), reader.fields[f"{name}.block_count"].contents()
    additions = {f"{name}.block_count": 1, f"{name}.attention.recurrent_layers": [False]}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = field.contents() + additions.pop(key) if key in additions else field.contents()
            writer.add_key_value(key, value, field.types[0], sub_type=field.types[1] if field.types[1:] else None)
    assert not additions
    writer.add_uint32(f"{name}.nextn_predict_layers", 1)
    for tensor in reader.tensors:
        for own in dict.fromkeys([tensor.name, tensor.name.replace(f"blk.{layers - 1}.", f"blk.{layers}.")]):
            writer.add_tensor(own, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama_tools():
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    write_drafting()
    tensors = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        facts = {"more-types": write_more_types(folder / "more-types", tensors)}
        for name in WINDOWS:
            (folder / name).mkdir()
            model, tokenizer = load(name), llama_cpp.write_tokenizer(llama_cpp.VARIANTS[name][1][0], folder / name)
            facts[f"{name}.results"] = write_results(name, model, tokenizer)
            facts[f"{name}.kld"] = write_base(name, model, tokenizer, folder, tensors)
        recorder = build_recorder(folder / "build")
        for name, (model, tokens, flags) in RECORDINGS.items():
            prompt = ["-p", "the river runs to the sea", "-n", tokens, "--ignore-eos"]
            run(recorder, "-m", model_file(model), *prompt, "-t", 1, "--out", OUT / name, *flags)
    save("llama_tools", facts, tensors)


if __name__ == "__main__":
    with torch.no_grad():
        write_llama_tools()
