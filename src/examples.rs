//! The examples at the end of each command's help.

use clap::Command;

/// Each is shown for every command on its path.
const EXAMPLES: &[&str] = &[
    "run --chat --prompt 'Name three rivers.' --probe route-dump",
    "run --input prompts.csv --field prompt=question --probe ablate --set ablate.cells=5:4",
    "score --input corpus.jsonl --probe ablate --set ablate.cells=5:4",
    "score --input mmlu.parquet --field prompt=question --join ' ' --limit 200 --shuffle",
    "score --input chats.json --field messages=conversations --show-tokens",
    "score --input book.txt --window 1024",
    "score --input corpus.jsonl --model granite-24 --against ibm-granite/granite-3.1-1b-a400m-instruct",
    "ablate --manifest manifest.txt --out logits.jsonl",
    "sweep --input corpus.jsonl --layers 22 --by domain",
    "sweep --input corpus.jsonl --method gradient --mode mask --audit 20 --out map",
    "sweep --model Qwen/Qwen3-30B-A3B --dry-run",
    "sweep --input corpus.jsonl --mode mask --scope token --shard 0/4 --out shards/0",
    "patch --prompt 'Bonn is in' --donor 'Lyon is in' --target ' France' --contrast ' Germany'",
    "patch --input pairs.jsonl --sites attn_out,experts --layers 12-23 --positions -1",
    "merge shards/0 shards/1 shards/2 shards/3 --out map",
    "prune map --keep 24 --out granite-24",
    "prune map --keep 16 --rounds 8 --held-out other.jsonl --out granite-16",
    "record --prompt 'The capital of Peru is' --out f32",
    "record --follow f32 --precision bf16 --out bf16",
    "compare f32 bf16",
    "explain f32 bf16 --repair norms+router",
    "report map",
    "rerun map",
    "model inspect Qwen/Qwen3-30B-A3B",
    "probe new mine --lang python",
    "probe build mine",
    "probe check mine/mine.wasm",
    "probe list",
    "probe inspect ablate",
    "probe pack mine --out mine.kprobe",
    "probe push mine.kprobe registry.example.org/lab/mine:1",
    "probe pull registry.example.org/lab/mine:1",
    "completions bash",
];

/// For the help of kengine itself.
const FIRST_STEPS: [&str; 3] = ["run", "sweep", "probe new"];

pub fn added_to(command: Command) -> Command {
    let first = FIRST_STEPS.iter().filter_map(|path| of(path).next());
    below(command, "").after_help(listed(first))
}

fn below(command: Command, path: &str) -> Command {
    command.mut_subcommands(|command| {
        let path = format!("{path} {}", command.get_name()).trim_start().to_owned();
        below(command, &path).after_help(listed(of(&path)))
    })
}

fn of(path: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES
        .iter()
        .copied()
        .filter(move |example| example.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with(' ')))
}

fn listed(examples: impl Iterator<Item = &'static str>) -> String {
    examples.fold("Examples:".into(), |text, example| format!("{text}\n  kengine {example}"))
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::commands::Arguments;

    #[test]
    fn every_command_has_an_example_that_parses() {
        let mut waiting = vec![added_to(Arguments::command())];
        while let Some(command) = waiting.pop() {
            assert!(command.get_after_help().unwrap().to_string().contains("\n  kengine "), "{}", command.get_name());
            waiting.extend(command.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
        }
        for example in EXAMPLES {
            let parts = example.split('\'').enumerate();
            let words =
                parts.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
            Arguments::try_parse_from(["kengine"].into_iter().chain(words))
                .unwrap_or_else(|error| panic!("{example}: {error}"));
        }
    }
}
