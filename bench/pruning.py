"""Prunes Granite for maths by each ranking, and sets its generated answers to GSM8K beside its held-out KL.

It times nothing. Give it a folder, in which every job is kept, and is resumed or reused. DATA holds GSM8K's
`gsm8k-train.jsonl` and `gsm8k-test.jsonl`.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

from harness import MODEL, stored_job

# Granite's template would otherwise begin every item with the same long system message.
SYSTEM = {"role": "system", "content": "Solve briefly."}
RESAMPLES = 2000


def problems(path: Path, count: int) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_text().splitlines()[:count]]


def write_chats(path: Path, questions: list[dict[str, str]], answers: list[str] | None) -> str:
    with path.open("w") as file:
        for index, problem in enumerate(questions):
            answer = [{"role": "assistant", "content": answers[index]}] if answers else []
            print(
                json.dumps({"messages": [SYSTEM, {"role": "user", "content": problem["question"]}, *answer]}), file=file
            )
    return str(path)


def worked_answers(questions: list[dict[str, str]]) -> list[str]:
    """Returns the data set's answers without the notes for a calculator, which no model writes."""
    return [re.sub(r"<<.*?>>", "", problem["answer"]).replace("####", "The answer is") for problem in questions]


def generate(folder: Path, model: str, prompts: str) -> list[Any]:
    stored_job(folder, "run", "--model", model, "--input", prompts, "--max-tokens", "256")
    return [json.loads(line) for line in (folder / "generations.jsonl").open()]


def last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def paired_interval(ours: list[bool], theirs: list[bool]) -> str:
    """Returns the 95% percentile bootstrap of the difference in accuracy, in points."""
    differences, dice = [a - b for a, b in zip(ours, theirs, strict=True)], random.Random(0)
    means = sorted(100 * sum(dice.choices(differences, k=len(ours))) / len(ours) for _ in range(RESAMPLES))
    low, high = means[RESAMPLES // 40], means[-1 - RESAMPLES // 40]
    return f"{100 * sum(differences) / len(ours):+.0f} ({low:+.0f} to {high:+.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calibration", type=int, default=190, help="the number of training problems to sweep")
    parser.add_argument("--own-answers", action="store_true", help="calibrate on the model's own answers to them")
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--keep", default="24")
    parser.add_argument("--rounds", default="2")
    parser.add_argument("--rankings", nargs="+", default=["rounds", "kl", "reap", "mean-norm"])
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    training = problems(arguments.data / "gsm8k-train.jsonl", arguments.calibration)
    tests = problems(arguments.data / "gsm8k-test.jsonl", arguments.tests)

    answers, name = worked_answers(training), f"{'own' if arguments.own_answers else 'gold'}-{len(training)}"
    if arguments.own_answers:
        prompts = write_chats(folder / f"{name}-prompts.jsonl", training, None)
        answers = [row["text"] for row in generate(folder / f"{name}-answers", MODEL, prompts)]
    corpus = write_chats(folder / f"{name}.jsonl", training, answers)
    swept = stored_job(
        folder / name, "sweep", "--method", "gradient", "--mode", "mask", "--draws", "1", "--input", corpus
    )
    fed = sum(len(json.loads(line)["input_ids"]) for line in (folder / name / "corpus.jsonl").open())
    print(f"calibrated on {fed} tokens, of which {swept['tokens']} are scored", flush=True)
    prompts = write_chats(folder / "prompts.jsonl", tests, None)
    held_out = write_chats(folder / "held-out.jsonl", tests[:25], worked_answers(tests))

    def grade(model: str, title: str) -> tuple[list[bool], str]:
        rows = generate(folder / f"{title}-tests-{len(tests)}", model, prompts)
        right = [last_number(row["text"]) == last_number(test["answer"]) for row, test in zip(rows, tests, strict=True)]
        cut = sum(len(row["generated_ids"]) == 256 for row in rows)
        return right, f"{sum(right)} of {len(right)} right, {cut} cut off"

    untouched, verdict = grade(MODEL, "untouched")
    print(f"untouched: {verdict}", flush=True)
    results: dict[str, list[bool]] = {"untouched": untouched}
    for ranking in arguments.rankings:
        flags = ["--rounds", arguments.rounds] if ranking == "rounds" else ["--by", ranking]
        title = f"{name}-{arguments.keep}-{ranking}"
        job = ["prune", str(folder / name), "--keep", arguments.keep, "--held-out", held_out, *flags]
        pruned = stored_job(folder / title, *job)
        right, verdict = grade(str(folder / title), title)
        print(
            f"{ranking}: KL {pruned['kl']:.3f}, NLL {pruned['delta_nll']:+.3f} "
            f"({pruned['delta_nll_low']:.3f} to {pruned['delta_nll_high']:.3f}), {verdict}",
            *(f"  against {other}: {paired_interval(right, theirs)}" for other, theirs in results.items()),
            sep="\n",
            flush=True,
        )
        results[ranking] = right


if __name__ == "__main__":
    main()
