"""What a probe adds to start-up and to decoding, with warm caches. Run scripts/toolchains first."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import BINARY, ROOT, describe_machine, kengine, tokens

ROUNDS = 21
DECODE_ROUNDS = 5
DECODE = 64
START_LIMITS_MS = {"rust": 20, "python": 200}
DECODE_LIMIT = 0.05


def start_ms(folder: Path, flags: list[str]) -> float:
    """On a tiny model, whose own start-up does not drown the probe's."""
    command = [str(BINARY), "run", "--model", str(ROOT / "tests/fixtures/models/tiny"), "--max-tokens", "1"]
    start = time.perf_counter()
    subprocess.run([*command, "--out", "out", "--force", *flags], cwd=folder, check=True, capture_output=True)
    return 1000 * (time.perf_counter() - start)


def main() -> int:
    os.environ["PATH"] += f":{ROOT}/.tools/probes/bin"
    os.environ.setdefault("CARGO_TARGET_DIR", str(ROOT / "target/tmp/scaffolds"))
    decode, passed = f"run --max-tokens {DECODE + 1} --ignore-eos", True
    print(describe_machine(kengine(decode, [tokens(1)])))
    for language in ["rust", "c", "python", "js"]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for command in [f"new counter --lang {language}", "build counter"]:
                subprocess.run([BINARY, "probe", *command.split()], cwd=folder, check=True, capture_output=True)
            probe = folder / "counter/counter.wasm"
            added = median(start_ms(folder, ["--probe", str(probe)]) - start_ms(folder, []) for _ in range(ROUNDS))
            rounds = [
                [kengine(decode + flag, [tokens(1)]).summary for flag in ["", f" --probe {probe}"]]
                for _ in range(DECODE_ROUNDS)
            ]
            share = median(probed["probe_seconds"]["counter"] / probed["decode_seconds"] for _, probed in rounds)
            ratio = median(probed["decode_seconds"] / plain["decode_seconds"] for plain, probed in rounds)
            size = probe.stat().st_size
        print(
            f"{language}, {size / 1e3:.0f} kB: start-up +{added:.0f} ms, "
            f"{share:.2%} of decode in its hooks, decode takes {ratio:.3f}x"
        )
        passed &= added < START_LIMITS_MS.get(language, added + 1) and (language != "python" or share < DECODE_LIMIT)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
