//! Packs the tables `cells` and `cells_by_label`, and notes which figure counts for a cell that was measured twice.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use kengine_store::{Basis, Figure, StoredTable};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::packed::{Packed, Packer};
use crate::summaries::Effect;

/// The columns that are copied to the page. One that an earlier release lacks is null there.
const COPIED: [&str; 20] = [
    "layer",
    "expert",
    "replacement",
    "unobserved",
    "routed",
    "changed",
    "rerun",
    "kl",
    "kl_low",
    "kl_high",
    "delta_nll",
    "delta_nll_low",
    "delta_nll_high",
    "first_order_nll",
    "flips",
    "noise_kl",
    "frequency",
    "mean_gate",
    "mean_norm",
    "reap",
];

/// The columns that are added. The last two are null in a cell's first row, and say in its second row whether that
/// row's figure is the one that counts.
const ADDED: [&str; 3] = ["is_estimate", "kl_counts", "delta_nll_counts"];

/// What the choice between a cell's two rows depends on.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Row {
    pub layer: usize,
    pub expert: usize,
    pub reap: Option<Figure>,
    #[serde(flatten)]
    pub basis: Basis,
    #[serde(flatten)]
    pub effect: Effect,
}

impl Row {
    pub fn kl(&self) -> Option<f64> {
        self.effect.kl.map(|Figure(kl)| kl)
    }

    fn delta_nll(&self) -> Option<f64> {
        self.effect.delta_nll.map(|Figure(change)| change)
    }

    fn gives_way(&self, check: &Self, figure: fn(&Self) -> Option<f64>) -> bool {
        self.basis.gives_way(figure(self), figure(check))
    }
}

/// The indices of a cell's rows in the table `cells`.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub first: usize,
    /// The row of a confirmation or an audit.
    pub check: Option<usize>,
}

/// The table `cells`.
pub(super) struct Cells {
    pub rows: Vec<Row>,
    places: HashMap<(usize, usize), Place>,
}

impl Cells {
    pub fn read(table: &StoredTable) -> Result<Self> {
        let rows: Vec<Row> = table.rows()?.map(|row| parse(table, &row?.into())).collect::<Result<_>>()?;
        let mut places = HashMap::new();
        for (index, row) in rows.iter().enumerate() {
            let known = places.entry((row.layer, row.expert));
            known
                .and_modify(|place: &mut Place| place.check = Some(index))
                .or_insert(Place { first: index, check: None });
        }
        Ok(Self { rows, places })
    }

    pub fn place(&self, layer: usize, expert: usize) -> Result<Place> {
        self.places.get(&(layer, expert)).copied().with_context(|| format!("the cell {layer}:{expert} was not swept"))
    }

    /// Returns a cell's first row, and its second if it has one.
    pub fn rows_of(&self, cell: &Row) -> (&Row, Option<&Row>) {
        let Place { first, check } = self.places[&(cell.layer, cell.expert)];
        (&self.rows[first], check.map(|check| &self.rows[check]))
    }

    /// Returns the row whose KL counts for a cell.
    pub fn counting_kl(&self, cell: &Row) -> &Row {
        self.counting(cell, Row::kl)
    }

    /// Returns the row whose change in NLL counts for a cell.
    pub fn counting_delta_nll(&self, cell: &Row) -> &Row {
        self.counting(cell, Row::delta_nll)
    }

    fn counting(&self, cell: &Row, figure: fn(&Row) -> Option<f64>) -> &Row {
        let (first, check) = self.rows_of(cell);
        check.filter(|check| first.gives_way(check, figure)).unwrap_or(first)
    }

    pub fn pack_whole(&self, table: &StoredTable) -> Result<Packed> {
        self.pack(table, Packer::new(&columns()), 1, 0)
    }

    pub fn pack_labelled(&self, table: &StoredTable, shown: usize, omitted: usize) -> Result<Packed> {
        self.pack(table, Packer::for_rows(&columns(), self.rows.len() * shown), shown, omitted)
    }

    /// For each row of `cells`, the table has `shown` rows that are packed, and then `omitted` rows that are not.
    fn pack(&self, table: &StoredTable, mut packer: Packer, shown: usize, omitted: usize) -> Result<Packed> {
        let (parts, mut unchecked) = (shown + omitted, HashMap::new());
        for (index, fields) in table.rows()?.enumerate().filter(|(index, _)| index % parts < shown) {
            let fields = Json::Object(fields?);
            let row = parse(table, &fields)?;
            let Place { first, check } = self.place(row.layer, row.expert)?;
            ensure!(first == index / parts || check == Some(index / parts), "{} is out of order", table.path.display());
            let earlier = check.and_then(|_| unchecked.insert((first, index % parts), row));
            let counts = [Row::kl, Row::delta_nll].map(|figure| earlier.map(|first| first.gives_way(&row, figure)));
            let added = [Some(row.basis.is_estimate())].into_iter().chain(counts).map(|flag| flag.map(f64::from));
            packer.push(COPIED.iter().map(|&name| number(&fields[name])).chain(added))?;
        }
        packer.finish()
    }
}

fn columns() -> Vec<&'static str> {
    [&COPIED[..], &ADDED].concat()
}

fn parse(table: &StoredTable, fields: &Json) -> Result<Row> {
    Row::deserialize(fields).with_context(|| format!("{} is damaged", table.path.display()))
}

/// Reads a figure, or a truth value as 0 or 1.
pub(super) fn number(value: &Json) -> Option<f64> {
    match value {
        Json::Null => None,
        &Json::Bool(flag) => Some(flag.into()),
        figure => Figure::deserialize(figure).ok().map(|Figure(value)| value),
    }
}
