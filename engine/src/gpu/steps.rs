//! Operations that stay within a row, which the queue fuses into launches of `run_steps`.

use anyhow::Result;

use super::queue::{Queue, Tensor, Uses, address_of};
use super::records::{self, Address, Kernel, Operation, View};
use crate::Precision;

/// An operation with its arguments. [`Operation`] says what each of them means.
pub(super) struct Step<'a> {
    record: records::Step,
    inputs: Vec<&'a Tensor>,
    others: Vec<&'a Tensor>,
}

impl<'a> Step<'a> {
    pub fn new<const N: usize>(operation: Operation, inputs: [impl Into<Option<&'a Tensor>>; N]) -> Self {
        let (inputs, mut record) =
            (inputs.map(Into::into), records::Step { operation: operation as u32, ..Default::default() });
        record
            .inputs
            .iter_mut()
            .zip(inputs)
            .for_each(|(view, input)| *view = input.map(Tensor::view).unwrap_or_default());
        Self { record, inputs: inputs.into_iter().flatten().collect(), others: Vec::new() }
    }

    pub fn without_inputs(operation: Operation) -> Self {
        Self::new(operation, [None::<&Tensor>; 0])
    }

    /// Copies `count` columns in each of `periods` periods. Each side is its period and its first column.
    pub fn copy_columns(input: &'a Tensor, from: [usize; 2], to: [usize; 2], count: usize, periods: usize) -> Self {
        Self::new(Operation::CopyColumns, [input]).sizes([from[0], from[1], to[0], to[1], count, periods])
    }

    pub fn factors<const N: usize>(mut self, factors: [f32; N]) -> Self {
        self.record.factors[..N].copy_from_slice(&factors);
        self
    }

    pub fn sizes<const N: usize>(mut self, sizes: [usize; N]) -> Self {
        self.record.sizes[..N].copy_from_slice(&sizes.map(|size| size as u32));
        self
    }

    pub fn rounding(mut self, precision: Precision) -> Self {
        self.record.rounds = rounds(precision);
        self
    }

    pub fn table(mut self, table: &'a Tensor) -> Self {
        self.record.table = address_of(Some(table));
        self.reading([table])
    }

    /// Names tensors of which the step reads other rows than its own, such as through a table of addresses.
    pub fn reading(mut self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        self.others.extend(tensors);
        self
    }
}

pub(super) fn rounds(precision: Precision) -> u32 {
    (precision == Precision::Bf16).into()
}

impl Queue {
    /// Runs steps that write to `writes`, with `output` as the output of each.
    pub fn run_into<'a>(&self, output: View, writes: Vec<&'a Tensor>, steps: impl IntoIterator<Item = Step<'a>>) {
        let (mut uses, mut records) = (Uses { writes, ..Uses::default() }, Vec::new());
        for Step { record, inputs, others } in steps {
            let (own_rows, repeated): (Vec<_>, Vec<_>) =
                inputs.into_iter().partition(|input| input.rows == output.rows as usize);
            uses.own_rows.extend(own_rows);
            uses.reads.extend(repeated.into_iter().chain(others));
            records.push(records::Step { output, ..record });
        }
        self.enqueue(Kernel::RunSteps, uses, |launch| {
            launch.blocks = launch.blocks.max(output.rows as usize);
            records.into_iter().for_each(|record| launch.push(record));
        });
    }

    /// Runs steps that together fill a new tensor.
    pub fn run<'a>(&self, rows: usize, width: usize, steps: impl IntoIterator<Item = Step<'a>>) -> Result<Tensor> {
        let output = self.allocate(rows, width)?;
        self.run_into(output.view(), vec![&output], Vec::from_iter(steps));
        Ok(output)
    }

    /// Runs a step whose output has the shape of `like`.
    pub fn map(&self, like: &Tensor, step: Step) -> Result<Tensor> {
        self.run(like.rows, like.width, [step])
    }

    /// Copies rows of `width` values. Each copy is a destination in `writes`, and a source in `reads` or null for zeros.
    pub fn copy_rows(
        &self,
        copies: &[[Address; 2]],
        width: usize,
        reads: Vec<&Tensor>,
        writes: Vec<&Tensor>,
    ) -> Result<()> {
        let (table, shape) = (self.upload(copies)?, View { values: 0, rows: copies.len() as u32, width: width as u32 });
        self.run_into(shape, writes, [Step::without_inputs(Operation::CopyRows).table(&table).reading(reads)]);
        Ok(())
    }

    /// Builds a tensor from single rows of others.
    pub fn gather(&self, rows: &[(&Tensor, usize)], width: usize) -> Result<Tensor> {
        let output = self.allocate(rows.len(), width)?;
        let copies: Vec<_> =
            rows.iter().enumerate().map(|(to, &(tensor, row))| [output.at(to, 0), tensor.at(row, 0)]).collect();
        self.copy_rows(&copies, width, rows.iter().map(|&(tensor, _)| tensor).collect(), vec![&output])?;
        Ok(output)
    }

    /// Uploads a list of entries for each row. Returns the bounds of the rows' lists, and all entries.
    pub fn upload_lists(&self, lists: &[Vec<[u64; 2]>]) -> Result<[Tensor; 2]> {
        let ends = lists.iter().scan(0, |end, list| {
            *end += list.len() as u32;
            Some(*end)
        });
        Ok([self.upload(&Vec::from_iter([0].into_iter().chain(ends)))?, self.upload(&lists.concat())?])
    }
}
