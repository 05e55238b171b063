"""Runs the manual's Slurm example, with a stand-in for sbatch that runs each task at once."""

import re
import shutil
import subprocess

from machines import ROOT
from results import assert_same

SBATCH = r"""#!/bin/bash
set -eu
script=${!#}
last=$(sed -n 's/^#SBATCH --array=0-//p' "$script")
for task in $(seq 0 "${last:-0}"); do
    SLURM_ARRAY_TASK_ID=$task SLURM_CPUS_PER_TASK=1 bash "$script" >&2
done
echo 7
"""


def test_the_array_and_its_merge_give_the_unsharded_result(driver, out):
    manual = (ROOT / "docs/clusters.md").read_text().partition("## Slurm")[2]
    array, merge, submit = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    for name, text in {"shards.sh": array, "merge.sh": merge, "sbatch": SBATCH}.items():
        (out / name).write_text(text)
        (out / name).chmod(0o755)
    shutil.copytree(driver.disk / "tiny", out / "model")
    shutil.copy(driver.disk / "short.jsonl", out / "corpus.jsonl")
    environment = driver.environment | {"PATH": f"{out}:{driver.disk}:{driver.environment['PATH']}"}
    for script in (submit, "kengine sweep --model model --input corpus.jsonl --out whole"):
        subprocess.run(["bash", "-ec", script], cwd=out, env=environment, check=True)
    assert_same(out / "whole", out / "runs/map")
