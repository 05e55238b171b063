//! colibri's manifest. A line is `item T n_prompt mode ncells`, then `layer expert swap` for each cell,
//! then T tokens.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_base::hex;
use kengine_corpus::check_token;
use kengine_engine::ModelInfo;
use kengine_store::plan::Mode;
use kengine_store::{Lines, Spool};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Schema;
use crate::Cell;
use crate::ablation::{check_expert, check_together};

/// Our mode for each of colibri's mode numbers. colibri's mode 0 has no cells, so any of our modes will do for it.
const MODES: [Mode; 4] = [Mode::Zero, Mode::Zero, Mode::RouteAround, Mode::Swap];

const DIGEST_PREFIX: &str = "coli-ablate-manifest/2\n";
/// colibri's limit on the cells of an item.
const COLIBRI_CELLS: usize = 16;
const QUOTED_CHARACTERS: usize = 40;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub item: i64,
    pub n_prompt: usize,
    pub mode: usize,
    pub cells: Vec<Cell>,
    pub tokens: Vec<u32>,
}

impl Entry {
    pub fn our_mode(&self) -> Mode {
        MODES[self.mode]
    }

    /// Returns the index of the first scored token. It is at least 1, since nothing predicts the first token.
    pub fn first_scored(&self) -> usize {
        self.n_prompt.max(1)
    }

    fn parse(line: &str, schema: Schema, info: &ModelInfo) -> Result<Self> {
        let numbers: Vec<i64> = line.split_whitespace().map(integer).collect::<Result<_>>()?;
        let (&[item, length, n_prompt, mode, cell_count], rest) =
            numbers.split_first_chunk().context("a line begins with five numbers: item T n_prompt mode ncells")?;
        let context = info.context_length as i64;
        ensure!(item >= 0, "item is {item}, but must be 0 or more");
        ensure!(
            (2..=context).contains(&length),
            "T is {length}, but must be from 2 to the model's context of {context}"
        );
        let least = i64::from(schema == Schema::Two);
        ensure!((least..length).contains(&n_prompt), "n_prompt is {n_prompt}, but must be from {least} to T - 1");
        ensure!((0..=3).contains(&mode), "mode is {mode}, but must be 0, 1, 2 or 3");
        ensure!(mode != 0 || cell_count == 0, "ncells is {cell_count}, but mode 0 takes no cells");
        ensure!(mode == 0 || cell_count > 0, "ncells is {cell_count}, but mode {mode} needs a cell");
        let expected = 5 + 3 * i128::from(cell_count) + i128::from(length);
        ensure!(
            numbers.len() as i128 == expected,
            "there are {} fields, but ncells {cell_count} and T {length} make {expected}",
            numbers.len()
        );

        let (cells, tokens) = rest.split_at(3 * cell_count as usize);
        let cell = |&[layer, expert, swap]: &[i64; 3]| {
            ensure!(mode == 3 || swap == -1, "swap is {swap}, but must be -1 in mode {mode}");
            let replacement = (mode == 3).then(|| check_expert(swap, info)).transpose().context("swap")?;
            Ok(Cell { replacement, ..Cell::checked(layer, expert, info)? })
        };
        let cells: Vec<Cell> = cells.as_chunks().0.iter().map(cell).collect::<Result<_>>()?;
        check_together(MODES[mode as usize], &cells, info)?;
        let tokens = tokens.iter().map(|&token| check_token(token.into(), info)).collect::<Result<_>>()?;
        Ok(Self { item, n_prompt: n_prompt as usize, mode: mode as usize, cells, tokens })
    }
}

fn integer(field: &str) -> Result<i64> {
    field.parse().ok().filter(|number: &i64| number.to_string() == field).with_context(|| {
        let shown: String = field.chars().take(QUOTED_CHARACTERS).collect();
        format!("\"{shown}\" is not a plain 64-bit integer, without a plus sign or leading zeros")
    })
}

pub(super) struct Manifest {
    pub entries: Spool<Entry>,
    pub totals: Totals,
}

#[derive(Default)]
pub(super) struct Totals {
    /// The digest of the manifest in colibri's canonical form, whatever the file's spacing and encoding.
    pub sha256: String,
    pub items: usize,
    pub targets: usize,
    pub tokens: usize,
    /// The first line with more cells than colibri takes.
    crowded_line: Option<u64>,
}

impl Totals {
    /// Says why colibri's checker will refuse the manifest, which was read from `path` unless it came through a pipe.
    pub fn objection(&self, path: Option<&Path>) -> Result<Option<String>> {
        if let Some(line) = self.crowded_line {
            return Ok(Some(format!("line {line} has more than {COLIBRI_CELLS} cells")));
        }
        let Some(path) = path.filter(|path| path.is_file()) else { return Ok(None) };
        let mut digest = Sha256::new_with_prefix(DIGEST_PREFIX);
        for line in BufReader::new(File::open(path)?).split(b'\n') {
            let line = line?;
            digest.update([line.strip_suffix(b"\r").unwrap_or(&line), b"\n"].concat());
        }
        Ok((hex(&digest.finalize()) != self.sha256)
            .then(|| "it takes only single spaces, no blank lines and no byte-order mark".into()))
    }
}

impl Manifest {
    pub fn read(name: &str, mut lines: Lines, schema: Schema, info: &ModelInfo) -> Result<Self> {
        let (mut entries, mut totals, mut first_lines) = (Spool::new()?, Totals::default(), HashMap::new());
        let mut digest = Sha256::new_with_prefix(DIGEST_PREFIX);
        let mut read_all = || {
            while let Some(line) = lines.next_filled()? {
                let entry = Entry::parse(&line, schema, info)?;
                let first = *first_lines.entry(entry.item).or_insert(lines.number());
                ensure!(first == lines.number(), "item {} is already on line {first}", entry.item);
                digest.update(line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n");
                totals.items += 1;
                totals.crowded_line = totals.crowded_line.or((entry.cells.len() > COLIBRI_CELLS).then_some(first));
                totals.targets += entry.tokens.len() - entry.first_scored();
                totals.tokens += entry.tokens.len();
                entries.push(&entry)?;
            }
            Ok(())
        };
        read_all().with_context(|| format!("{name}, line {}", lines.number()))?;
        ensure!(totals.items > 0, "{name} holds no items");
        Ok(Self { entries, totals: Totals { sha256: hex(&digest.finalize()), ..totals } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::statistics::{Draws, Use};

    /// colibri's rules, written out apart from the parser.
    fn is_valid(numbers: &[i64]) -> bool {
        let [item, length, n_prompt, mode, count, rest @ ..] = numbers else { return false };
        if !(0..9).contains(count) || !(2..=6).contains(length) || rest.len() as i64 != 3 * count + length {
            return false;
        }
        let (cells, tokens) = rest.split_at(3 * *count as usize);
        let cells: Vec<&[i64]> = cells.chunks(3).collect();
        let is_cell = |(at, cell): (usize, &&[i64])| {
            let swap = if *mode == 3 { (0..4).contains(&cell[2]) && cell[2] != cell[1] } else { cell[2] == -1 };
            let is_new = cells[..at].iter().all(|other| other[..2] != cell[..2]);
            (1..3).contains(&cell[0]) && (0..4).contains(&cell[1]) && swap && is_new
        };
        *item >= 0
            && (1..*length).contains(n_prompt)
            && (0..4).contains(mode)
            && (*mode == 0) == (*count == 0)
            && cells.iter().enumerate().all(is_cell)
            && tokens.iter().all(|token| (0..5).contains(token))
    }

    #[test]
    fn a_damaged_line_is_accepted_only_if_it_still_keeps_the_rules() {
        let info = ModelInfo {
            family: "any".into(),
            expert_groups: 1,
            layers: 3,
            expert_layers: vec![1, 2],
            experts: 4,
            top_k: 2,
            renormalises: true,
            couples_experts: false,
            hidden_size: 1,
            vocab_size: 5,
            context_length: 6,
            stages: Vec::new(),
            layer_stages: Vec::new(),
        };
        let sound: [&[i64]; 3] =
            [&[0, 2, 1, 0, 0, 4, 0], &[7, 3, 2, 1, 2, 1, 3, -1, 2, 3, -1, 1, 2, 3], &[1, 2, 1, 3, 1, 2, 0, 3, 1, 1]];
        let values = [-1, 0, 1, 2, 3, 4, 5, 7, i64::MIN, i64::MAX];
        let (mut draws, mut accepted) = (Draws::new(0, Use::Set, [0, 0]), 0);
        for _ in 0..20_000 {
            let mut numbers = sound[draws.below(3)].to_vec();
            for _ in 0..1 + draws.below(2) {
                let (at, value) = (draws.below(numbers.len()), values[draws.below(values.len())]);
                match draws.below(8) {
                    0 => numbers.insert(at, value),
                    1 => drop(numbers.remove(at)),
                    _ => numbers[at] = value,
                }
            }
            let line = numbers.iter().map(i64::to_string).collect::<Vec<_>>().join([" ", "\t", "  "][draws.below(3)]);
            assert_eq!(Entry::parse(&line, Schema::Two, &info).is_ok(), is_valid(&numbers), "{line}");
            accepted += usize::from(is_valid(&numbers));
        }
        assert!(accepted > 2000, "{accepted}");
    }
}
