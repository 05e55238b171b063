import json
import shutil
import sys

import pytest
import torch
from conftest import MODELS, PROMPTS
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import kengine
from kengine.__main__ import main


def lines(folder):
    return [json.loads(line) for line in (folder / "generations.jsonl").read_text().splitlines()]


def command(monkeypatch, line, model=MODELS / "tiny"):
    monkeypatch.setattr(sys, "argv", ["kengine-record", "--model", str(model), *line.split()])
    main()


def test_compare_gives_the_figures_that_torch_does(bench):
    bench = bench("tiny")
    exact, model = bench.load(), bench.load()
    model.model.layers[1].block_sparse_moe.experts.down_proj.data *= 3
    followed = lines(bench.follow(model))

    kls, gaps, hard, free = [], [], 0, 0
    for prompt, line in zip(PROMPTS, followed, strict=True):
        gold = torch.tensor(line["followed_ids"])
        tokens = torch.tensor([prompt + line["followed_ids"][:-1]])
        ours, theirs = (side(tokens).logits[0, len(prompt) - 1 :].double().detach() for side in (exact, model))
        kls += (ours.softmax(-1) * (ours.log_softmax(-1) - theirs.log_softmax(-1))).sum(-1).tolist()
        own = theirs.gather(1, gold[:, None])
        gap, above = theirs.max(-1).values - own[:, 0], (theirs > own).sum(-1)
        gaps += gap[above > 0].tolist()
        hard += int(((gap > 2.5) | (above >= 5)).sum())
        own_tokens = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=None)
        assert own_tokens[0, len(prompt) :].tolist() == line["generated_ids"]
        free += int((own_tokens[0, len(prompt) :] != gold).sum())
    assert 0 < hard < len(gaps) < free

    summary = bench.run("compare reference candidate", code=1)
    counts = [summary[key] for key in ["verdict", "flips", "hard", "near_ties", "free_divergences"]]
    assert counts == ["fail", len(gaps), hard, len(gaps) - hard, free]
    assert [summary["worst_gap"], summary["kl"]] == pytest.approx([max(gaps), sum(kls) / 16], rel=1e-4)
    assert [summary["first_beyond_rounding"][key] for key in ["layer", "stage", "position"]] == [1, "moe_out", 0]


@pytest.mark.parametrize(
    "name",
    [
        *["glm4_moe", "kolibri1-fused", "olmoe", "gpt_oss", "deepseek_v2", "deepseek_v2-groups", "minimax_m2"],
        *["qwen3_5_moe", "qwen3_next", "gemma4", "granitemoehybrid", "nemotron_h"],
    ],
)
def test_routes_and_scores_are_kengines(bench, name):
    bench = bench(name)
    bench.follow(bench.load())
    ours, theirs = (
        load_file(bench.folder / side / "route-dump/pass-0.safetensors") for side in ["reference", "candidate"]
    )
    assert len(ours) >= 12
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)


def test_the_command_records_text_that_kengine_can_follow(bench, monkeypatch):
    bench = bench("tiny")
    monkeypatch.chdir(bench.folder)
    text = '{"id": "a", "text": "the river"}\r\n\r\n{"prompt": "a heron"}\r\n'
    (bench.folder / "text.jsonl").write_text(text, encoding="utf-16")
    command(monkeypatch, "--input text.jsonl --max-tokens 5 --ignore-eos --out theirs")
    bench.run(f"record --model {bench.checkpoint} --input text.jsonl --max-tokens 5 --goldens goldens.json --out ours")
    bench.run(f"record --model {bench.checkpoint} --follow theirs --out followed")
    command(monkeypatch, "--follow goldens.json --precision bf16 --out rounded")
    for pair in ["theirs ours", "theirs followed", "goldens.json rounded"]:
        assert bench.run(f"compare {pair}")["compared"] == 10
    assert [line["id"] for line in lines(bench.folder / "followed")] == ["a", 1]


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe", "kimi_k2", "nemotron_h"])
def test_the_command_loads_a_checkpoint_as_published_and_runs_none_of_its_code(bench, monkeypatch, name):
    bench = bench(name)
    monkeypatch.chdir(bench.folder)
    model = shutil.copytree(bench.checkpoint, bench.folder / "model")
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (model / "config.json").write_text(json.dumps(config))
    (model / "own.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    command(monkeypatch, "--follow reference --out candidate", model)
    summary = bench.run("compare reference candidate")
    assert (summary["compared"], summary["not_compared"]) == (16, []) and summary["kl"] < 1e-9
    ours, theirs = (json.loads((bench.folder / side / "run.json").read_text()) for side in ["reference", "candidate"])
    for size in ["layers", "expert_layers", "experts", "top_k", "hidden_size", "vocab_size"]:
        assert theirs["model"][size] == ours["model"][size]


def test_a_checkpoint_that_transformers_would_fill_at_random_is_refused(tmp_path, monkeypatch, capsys):
    model = shutil.copytree(MODELS / "mixtral", tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, model / "model.safetensors")
    (tmp_path / "in.jsonl").write_text('{"input_ids": [1, 2]}')
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, f"--input {tmp_path / 'in.jsonl'} --out {tmp_path / 'out'}", model)
    assert "finds no model.norm.weight" in capsys.readouterr().err


def test_text_is_refused_where_transformers_would_split_it_wrongly(tmp_path, monkeypatch, capsys):
    (tmp_path / "tiktoken.model").write_text("YQ== 0\n")
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, f"--prompt a --out {tmp_path / 'out'}", tmp_path)
    assert "only a tiktoken file" in capsys.readouterr().err


def test_a_chats_tools_documents_and_variables_reach_its_template(bench):
    bench = bench("tiny")
    model = shutil.copytree(bench.checkpoint, bench.folder / "model")
    (model / "chat_template.jinja").write_text("{{ tools | tojson }} {{ documents | tojson }} {{ tone }}")
    chat = {"messages": [{"role": "user", "content": "why?"}]}
    extras = {"tools": [{"name": "tide"}], "documents": [{"text": "sea"}], "chat_template_kwargs": {"tone": "dry"}}
    items, tokenizer = [chat | extras, chat | dict.fromkeys(extras)], AutoTokenizer.from_pretrained(model)
    theirs = kengine.record(bench.load(), bench.folder / "theirs", items, tokenizer=tokenizer, max_tokens=1)
    ids = [line["input_ids"] for line in lines(theirs)]
    assert tokenizer.batch_decode(ids) == ['[{"name": "tide"}] [{"text": "sea"}] dry', "null null "]
    (bench.folder / "chats.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    bench.run("record --model model --input chats.jsonl --max-tokens 1 --out ours")
    assert [line["input_ids"] for line in lines(bench.folder / "ours")] == ids


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--prompt x --out reference --force", "did not write"),
        ("--prompt x --out own", "force replaces it"),
        ("--follow own --out own --force", "would destroy"),
        ("--follow in.jsonl --out new", "is not JSON"),
        ("--input bad.jsonl --out new", "item 0 needs one or more token ids from 0 to 300"),
        ("--prompt x --max-tokens 0 --out new", "1 or more"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(bench, monkeypatch, capsys, line, message):
    bench = bench("tiny")
    monkeypatch.chdir(bench.folder)
    kengine.record(bench.load(), "own", [[1, 2]], max_tokens=1)
    (bench.folder / "bad.jsonl").write_text('{"input_ids": [301]}')

    def contents():
        return {path: path.read_bytes() for path in bench.folder.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, line)
    assert message in capsys.readouterr().err and contents() == before
