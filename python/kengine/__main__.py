"""Records a greedy run of a transformers model, for `kengine compare` and `kengine explain`."""

import argparse
from pathlib import Path

from kengine._extras import require
from kengine._terminal import fail, note


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kengine-record", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub id or a folder")
    parser.add_argument("--precision", choices=("f32", "bf16", "f16"), default="f32")
    parser.add_argument("--device", default="cpu", help="any PyTorch device")
    parser.add_argument("--attention", help="transformers' attn_implementation, such as eager or sdpa")
    parser.add_argument("--experts", default="eager", help="its experts_implementation (default: eager)")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="the text to continue")
    source.add_argument("--input", type=Path, help="a JSON Lines file of items")
    source.add_argument("--follow", type=Path, help="a recording or a goldens file, whose tokens are walked")
    parser.add_argument("--chat", action="store_true", help="send text as a user's message")
    parser.add_argument("--max-tokens", type=int, help="after each prompt (default: 32, or all that are followed)")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past an end token")
    parser.add_argument("--out", type=Path, required=True, help="the recording's folder")
    parser.add_argument("--force", action="store_true", help="replace an earlier recording there")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    require("record")
    from kengine._files import check_destination, read_lines
    from kengine._recorder import PRECISIONS, load, load_tokenizer, record

    check_destination(arguments.out, arguments.force, arguments.follow)
    prompts = [] if arguments.prompt is None else [{"text": arguments.prompt}]
    if arguments.input and not (prompts := read_lines(arguments.input)):
        raise ValueError(f"{arguments.input} holds no items")
    has_text = any(prompt.get("input_ids") is None for prompt in prompts)
    tokenizer = load_tokenizer(arguments.model) if has_text else None
    model = load(
        arguments.model,
        dtype=next(dtype for dtype, name in PRECISIONS.items() if name == arguments.precision),
        attn_implementation=arguments.attention,
        experts_implementation=arguments.experts,
    )
    record(
        model.to(arguments.device),
        arguments.out,
        prompts,
        follow=arguments.follow,
        tokenizer=tokenizer,
        chat=arguments.chat,
        max_tokens=arguments.max_tokens,
        ignore_eos=arguments.ignore_eos,
        force=arguments.force,
    )


def main() -> None:
    arguments = _parser().parse_args()
    try:
        _run(arguments)
    # PyTorch asserts that a device exists, and transformers' cache lacks methods for some orders of layers.
    except (
        OSError,
        EOFError,
        TypeError,
        ValueError,
        RuntimeError,
        AssertionError,
        AttributeError,
        ImportError,
    ) as error:
        fail(error)
    note(f"The recording is in {arguments.out}")


if __name__ == "__main__":
    main()
