//! Exposes an indexer's picked positions as a stage, so that probes can record and replay them.

use anyhow::{Context, Result, ensure};

use super::Step;
use crate::backend::Backend;
use crate::batch::Selection;
use crate::{Access, Matrix, Site, Stage};

const UNUSED: f32 = -1.0;

impl<B: Backend> Step<'_, B> {
    pub(super) fn lend_picks(&mut self, layer: usize, top_k: usize, picks: &mut [Selection]) -> Result<()> {
        let site = Site::Stage { stage: Stage::AttnPicks, layer: Some(layer) };
        let Some(access) = self.hooks.access(site) else { return Ok(()) };
        let mut values = Matrix::zeros(picks.len(), top_k.min(self.architecture.info.context_length));
        for ((values, picks), row) in values.rows_mut().zip(&*picks).zip(self.rows) {
            let mut picked = picks.as_deref().map_or_else(|| (0..=row.position).collect(), <[u32]>::to_vec);
            picked.sort_unstable();
            values.fill(UNUSED);
            values.iter_mut().zip(picked).for_each(|(value, position)| *value = position as f32);
        }
        self.hooks.matrix(site, self.rows, &mut values)?;
        if access == Access::Write {
            for ((values, picks), row) in values.rows().zip(picks).zip(self.rows) {
                *picks =
                    read(values, row.position).with_context(|| format!("attn_picks of layer {layer}, at {row}"))?;
            }
        }
        Ok(())
    }
}

fn read(values: &[f32], position: u32) -> Result<Selection> {
    let mut picked = Vec::new();
    for &value in values.iter().filter(|&&value| value != UNUSED) {
        let is_seen = value.fract() == 0.0 && (0.0..=position as f32).contains(&value);
        ensure!(is_seen, "{value} is neither -1 nor a position that the token can see");
        picked.push((value as u32).min(position));
    }
    picked.sort_unstable();
    picked.dedup();
    ensure!(!picked.is_empty(), "no position is picked");
    Ok((picked.len() <= position as usize).then(|| picked.into()))
}
