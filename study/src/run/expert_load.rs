//! Counts the rows of `route-dump`'s table on their way to the file, for the summary.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use kengine_engine::ModelInfo;
use kengine_host::{Cells, Column, ColumnSpec, Outputs, Probe, TableWriter, TensorWriter};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct LayerLoad {
    pub layer: u32,
    /// For each expert, the slots that it filled.
    pub counts: Vec<u64>,
}

#[derive(Clone)]
struct Counts {
    layers: usize,
    experts: usize,
    by_layer: Arc<Mutex<BTreeMap<u32, Vec<u64>>>>,
}

pub(super) struct ExpertLoad {
    counts: Counts,
    tapped: bool,
}

impl ExpertLoad {
    pub fn new(info: &ModelInfo) -> Self {
        Self { counts: Counts { layers: info.layers, experts: info.experts, by_layer: Arc::default() }, tapped: false }
    }

    pub fn tap(&mut self, probe: &Probe, outputs: Box<dyn Outputs>) -> Box<dyn Outputs> {
        if self.tapped || probe.manifest().name != "route-dump" {
            return outputs;
        }
        self.tapped = true;
        Box::new(TappedOutputs { outputs, counts: self.counts.clone() })
    }

    pub fn by_layer(self) -> Option<Vec<LayerLoad>> {
        let counts = std::mem::take(&mut *self.counts.by_layer.lock().unwrap_or_else(PoisonError::into_inner));
        self.tapped.then(|| counts.into_iter().map(|(layer, counts)| LayerLoad { layer, counts }).collect())
    }
}

struct TappedOutputs {
    outputs: Box<dyn Outputs>,
    counts: Counts,
}

impl Outputs for TappedOutputs {
    fn open_table(&mut self, name: &str, columns: &[ColumnSpec]) -> Result<Box<dyn TableWriter>> {
        let table = self.outputs.open_table(name, columns)?;
        let places = ["layer", "expert"].map(|wanted| columns.iter().position(|column| column.name == wanted));
        Ok(match (name, places) {
            ("routes", [Some(layer), Some(expert)]) => {
                Box::new(TappedTable { table, layer, expert, counts: self.counts.clone() })
            }
            _ => table,
        })
    }

    fn open_stream(&mut self, name: &str) -> Result<Box<dyn Write + Send>> {
        self.outputs.open_stream(name)
    }

    fn open_tensors(&mut self, name: &str) -> Result<Box<dyn TensorWriter>> {
        self.outputs.open_tensors(name)
    }

    fn log(&mut self, line: &str) -> Result<()> {
        self.outputs.log(line)
    }
}

struct TappedTable {
    table: Box<dyn TableWriter>,
    layer: usize,
    expert: usize,
    counts: Counts,
}

impl TableWriter for TappedTable {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        if let (Cells::Uint32(layers), Cells::Uint32(experts)) =
            (&columns[self.layer].cells, &columns[self.expert].cells)
        {
            let mut by_layer = self.counts.by_layer.lock().unwrap_or_else(PoisonError::into_inner);
            // Any probe can take the name, so its numbers must not size our memory.
            for (&layer, &expert) in
                layers.iter().zip(experts).filter(|&(&layer, _)| (layer as usize) < self.counts.layers)
            {
                let counts = by_layer.entry(layer).or_insert_with(|| vec![0; self.counts.experts]);
                counts.get_mut(expert as usize).into_iter().for_each(|count| *count += 1);
            }
        }
        self.table.append(columns)
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.table.close()
    }
}
