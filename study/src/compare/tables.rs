//! The tables of a comparison.

use anyhow::Result;
use kengine_host::ColumnKind::{self, Boolean, Float64, Int64, Text, Uint32};

use crate::Format;
use crate::folder::RunFolder;
use crate::table::Table;

type Columns = &'static [(&'static str, ColumnKind)];

pub(crate) const FLIP_FIGURES: Columns =
    &[("flips", Uint32), ("near_ties", Uint32), ("hard", Uint32), ("worst_gap", Float64), ("kl", Float64)];
const PLACE: Columns = &[("item", Uint32), ("position", Uint32), ("decode_position", Int64)];

const TABLES: [(&str, &[Columns]); 5] = [
    (
        "prompts",
        &[
            &[("item", Uint32), ("id", Text), ("compared", Uint32), ("free_divergences", Uint32)],
            FLIP_FIGURES,
            &[("in_band", Boolean), ("final_logits_gap", Float64)],
        ],
    ),
    (
        "flips",
        &[
            PLACE,
            &[("expected", Uint32), ("chosen", Uint32), ("gap", Float64), ("above", Uint32), ("hard", Boolean)],
            &[("head_margin", Float64), ("layers_rerouted", Uint32), ("least_cut_margin", Float64)],
            &[("median_cut_margin", Float64), ("narrow_cut_margins", Uint32)],
        ],
    ),
    (
        "routes",
        &[
            PLACE,
            &[("layer", Uint32), ("overlap", Uint32), ("agrees", Boolean)],
            &[("reference_cut_margin", Float64), ("candidate_cut_margin", Float64)],
        ],
    ),
    (
        "stages",
        &[
            &[("layer", Uint32), ("stage", Text), ("rows", Int64), ("differing", Int64)],
            &[("ulps", Float64), ("error", Float64), ("sum_drift", Float64)],
        ],
    ),
    (
        "layers",
        &[
            &[("layer", Uint32), ("stage", Text), ("differing", Float64), ("ulps", Float64), ("error", Float64)],
            &[("sum_drift", Float64), ("overlap", Float64), ("full_agreement", Float64)],
        ],
    ),
];

pub(crate) struct Tables {
    pub prompts: Table,
    pub flips: Table,
    pub routes: Table,
    pub stages: Table,
    pub layers: Table,
}

impl Tables {
    pub fn files(format: Format) -> Vec<String> {
        TABLES.iter().map(|(name, _)| format.file_name(name)).chain([crate::report::WORDS_FILE.into()]).collect()
    }

    pub fn create(folder: &RunFolder) -> Result<Self> {
        let [prompts, flips, routes, stages, layers] =
            TABLES.map(|(name, columns)| folder.table(name, &columns.concat()));
        Ok(Self { prompts: prompts?, flips: flips?, routes: routes?, stages: stages?, layers: layers? })
    }

    pub fn close(self) -> Result<()> {
        [self.prompts, self.flips, self.routes, self.stages, self.layers].into_iter().try_for_each(Table::close)
    }
}
