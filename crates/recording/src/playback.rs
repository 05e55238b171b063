//! Lets probes read a recorded run.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kengine_host::{Recorded, Recording, RecordingOpener};

use crate::{Hints, Run, Shape};

/// Returns an opener for the run at `path`. The run is read only once the model is known.
pub fn opener(path: &Path) -> Result<RecordingOpener> {
    path.metadata().with_context(|| format!("cannot open {}", path.display()))?;
    let path = path.to_owned();
    Ok(Arc::new(move |info| {
        let mut run = Run::open(&path, Hints::default())?;
        run.number_layers(info.layers, &info.expert_layers)?;
        opener_of(Arc::new(run))(info)
    }))
}

pub fn opener_of(run: Arc<Run>) -> RecordingOpener {
    Arc::new(move |info| {
        run.shape.check_same(&Shape::from(info), [&run.name, "the model"])?;
        Ok(run.clone())
    })
}

impl Recording for Run {
    fn item_count(&self) -> usize {
        self.walks.last_key_value().map_or(0, |(last, _)| last + 1)
    }

    fn tokens(&self, item: usize) -> Option<Vec<u32>> {
        self.walks.get(&item)?.tokens.clone()
    }

    fn read(&self, item: usize, tensor: &str, positions: Range<u32>, max_values: usize) -> Result<Option<Recorded>> {
        let Some(series) = self.trace(item)?.series(tensor)? else { return Ok(None) };
        let rows = series.rows_in(positions);
        ensure!(
            rows.len() * series.width <= max_values,
            "it asked for more than {max_values} values of {tensor} at once"
        );
        let positions = series.positions[rows.clone()].to_vec();
        Ok(Some(Recorded { positions, width: series.width as u32, values: series.read(rows)? }))
    }
}
