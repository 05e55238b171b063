use anyhow::{Result, ensure};
use wasmtime::component::Resource;

use crate::bindings::host::{HostTensor, Tensor, Vector};
use crate::bindings::output::{ByteStream, TensorFile};
use crate::bindings::types::{Digest, Ranked, Row, Summary};
use crate::digest::digest;
use crate::state::{State, check_finite};

fn summary(row: &[f32]) -> Summary {
    let (mut minimum, mut maximum, mut sum, mut squares, mut count) = (f32::NAN, f32::NAN, 0.0, 0.0, 0);
    for &value in row.iter().filter(|value| value.is_finite()) {
        (minimum, maximum) = (minimum.min(value), maximum.max(value));
        sum += f64::from(value);
        squares += f64::from(value) * f64::from(value);
        count += 1;
    }
    let norm = if count == 0 { f64::NAN } else { f64::sqrt(squares) };
    Summary { minimum, maximum, mean: sum / f64::from(count), norm, non_finite: row.len() as u32 - count }
}

impl HostTensor for State {
    fn row_count(&mut self, _: Resource<Tensor>) -> Result<u32> {
        Ok(self.rows.len() as u32)
    }

    fn width(&mut self, _: Resource<Tensor>) -> Result<u32> {
        Ok(self.lent.matrix()?.width() as u32)
    }

    fn rows(&mut self, _: Resource<Tensor>) -> Result<Vec<Row>> {
        Ok(self.lent_rows())
    }

    fn read(&mut self, _: Resource<Tensor>, first: u32, count: u32) -> Result<Vec<f32>> {
        Ok(self.lent.values(self.row_range(first, count as usize)?)?.to_vec())
    }

    fn read_bytes(&mut self, _: Resource<Tensor>, first: u32, count: u32) -> Result<Vec<u8>> {
        Ok(self
            .lent
            .values(self.row_range(first, count as usize)?)?
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .collect())
    }

    fn write(&mut self, _: Resource<Tensor>, first: u32, values: Vec<f32>) -> Result<()> {
        self.check_writable()?;
        let width = self.lent.matrix()?.width();
        for (row, values) in self.rows_filled(first, values.len(), width)?.zip(values.chunks_exact(width)) {
            check_finite(values, self.rows[row])?;
            self.lent.matrix_mut()?.row_mut(row).copy_from_slice(values);
        }
        Ok(())
    }

    fn scale(&mut self, _: Resource<Tensor>, mut rows: Vec<u32>, factor: f32) -> Result<()> {
        self.check_writable()?;
        ensure!(factor.is_finite(), "it scaled by {factor}");
        rows.sort_unstable();
        ensure!(rows.windows(2).all(|pair| pair[0] != pair[1]), "it listed a row twice to be scaled");
        for row in rows {
            let row = self.row_index(row)?;
            let values = self.lent.matrix_mut()?.row_mut(row);
            // Zero leaves the row out, even one that had overflowed.
            values.iter_mut().for_each(|value| *value = if factor == 0.0 { 0.0 } else { *value * factor });
            check_finite(values, self.rows[row])?;
        }
        Ok(())
    }

    fn top(&mut self, _: Resource<Tensor>, row: u32, count: u32) -> Result<Vec<Ranked>> {
        let best = kengine_engine::top(self.lent.matrix()?.row(self.row_index(row)?), count as usize);
        Ok(best.into_iter().map(|(value, index)| Ranked { index, value }).collect())
    }

    fn lens(&mut self, _: Resource<Tensor>, first: u32, count: u32, best: u32) -> Result<Vec<Vec<Ranked>>> {
        let (model, width) = (self.model()?, self.lent.matrix()?.width());
        ensure!(
            width == model.info.hidden_size,
            "it sent rows of {width} to the head, which takes {}",
            model.info.hidden_size
        );
        self.likeliest(self.lent.values(self.row_range(first, count as usize)?)?, best as usize)
    }

    fn summarize(&mut self, _: Resource<Tensor>) -> Result<Vec<Summary>> {
        Ok(self.lent.matrix()?.map_rows(summary))
    }

    fn digest(&mut self, _: Resource<Tensor>) -> Result<Vec<Digest>> {
        Ok(self.lent.matrix()?.map_rows(digest))
    }

    fn dump(&mut self, tensor: Resource<Tensor>, first: u32, count: u32, to: Resource<ByteStream>) -> Result<()> {
        let bytes = self.read_bytes(tensor, first, count)?;
        self.outputs.append_bytes(&to, &bytes)
    }

    fn save(
        &mut self,
        _: Resource<Tensor>,
        first: u32,
        count: u32,
        to: Resource<TensorFile>,
        name: String,
    ) -> Result<()> {
        let rows = self.row_range(first, count as usize)?;
        let positions: Vec<i64> = self.rows[rows.clone()].iter().map(|row| row.position.into()).collect();
        self.outputs.append_tensor(&to, &name, self.lent.matrix()?.width(), self.lent.values(rows)?, Some(&positions))
    }

    fn sum(&mut self, _: Resource<Tensor>, rows: Option<Vec<u32>>) -> Result<Vec<f64>> {
        Ok(self.sum_rows(rows)?.0)
    }

    fn mean(&mut self, _: Resource<Tensor>, rows: Option<Vec<u32>>) -> Result<Vec<f64>> {
        let (total, count) = self.sum_rows(rows)?;
        ensure!(count > 0, "it asked for the mean of no rows");
        Ok(total.into_iter().map(|sum| sum / count as f64).collect())
    }

    fn sum_into(&mut self, _: Resource<Tensor>, rows: Option<Vec<u32>>, total: Resource<Vector>) -> Result<()> {
        self.sum_rows_into(rows, &total)
    }

    fn dot(&mut self, _: Resource<Tensor>, rows: Option<Vec<u32>>, other: Resource<Vector>) -> Result<Vec<f64>> {
        self.dot_rows(rows, &other)
    }

    fn add(
        &mut self,
        _: Resource<Tensor>,
        rows: Option<Vec<u32>>,
        other: Resource<Vector>,
        factors: Vec<f64>,
    ) -> Result<()> {
        self.add_to_rows(rows, &other, &factors)
    }

    fn drop(&mut self, _: Resource<Tensor>) -> Result<()> {
        Ok(())
    }
}
