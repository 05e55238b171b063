use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kengine_host::{Cells, Column, ColumnKind, ColumnSpec, TableWriter};
use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FloatType, Int32Type, Int64Type};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

/// Rows are held until they take about this much memory, and then written as a row group.
const GROUP_BYTES: usize = 16 << 20;

/// The estimated memory that a cell takes beyond its value, for its levels.
const CELL_BYTES: usize = 4;

pub(super) struct Writer {
    file: SerializedFileWriter<File>,
    columns: Vec<Pending>,
    bytes: usize,
}

/// A column's buffered values that are not null, with Parquet's definition and repetition levels.
struct Pending {
    values: Values,
    /// The definition levels: 0 is a null, 1 a value or an empty list, and 2 an element of a list.
    definitions: Vec<i16>,
    /// The repetition levels, which only lists have: 0 begins a row, and 1 continues it.
    repetitions: Vec<i16>,
}

enum Values {
    Boolean(Vec<bool>),
    Int32(Vec<i32>),
    Int64(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    /// The bytes of all strings one after another, and the offset at which each string ends.
    Text(Vec<u8>, Vec<usize>),
}

fn field(spec: &ColumnSpec) -> Result<(Arc<Type>, Values)> {
    let (physical, logical, values) = match spec.kind {
        ColumnKind::Boolean => (Physical::BOOLEAN, None, Values::Boolean(Vec::new())),
        ColumnKind::Uint32 => (Physical::INT32, Some(LogicalType::integer(32, false)), Values::Int32(Vec::new())),
        ColumnKind::Int64 | ColumnKind::Integers => (Physical::INT64, None, Values::Int64(Vec::new())),
        ColumnKind::Float32 | ColumnKind::Vector => (Physical::FLOAT, None, Values::Float(Vec::new())),
        ColumnKind::Float64 => (Physical::DOUBLE, None, Values::Double(Vec::new())),
        ColumnKind::Text => (Physical::BYTE_ARRAY, Some(LogicalType::String), Values::Text(Vec::new(), Vec::new())),
    };
    let leaf = |name, repetition| {
        Type::primitive_type_builder(name, physical).with_logical_type(logical).with_repetition(repetition).build()
    };
    let group = |name, repetition, child| {
        Type::group_type_builder(name).with_repetition(repetition).with_fields(vec![Arc::new(child)])
    };
    let field = if matches!(spec.kind, ColumnKind::Vector | ColumnKind::Integers) {
        let list = group("list", Repetition::REPEATED, leaf("element", Repetition::REQUIRED)?).build()?;
        group(&spec.name, Repetition::OPTIONAL, list).with_logical_type(Some(LogicalType::List)).build()?
    } else {
        leaf(&spec.name, Repetition::OPTIONAL)?
    };
    Ok((Arc::new(field), values))
}

impl Writer {
    pub fn new(file: File, specs: &[ColumnSpec]) -> Result<Self> {
        let (fields, values): (Vec<_>, Vec<_>) = specs.iter().map(field).collect::<Result<_>>()?;
        let schema = Type::group_type_builder("schema").with_fields(fields).build()?;
        // No page index is written, since it would stay in memory until the file is closed.
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let pending = |values| Pending { values, definitions: Vec::new(), repetitions: Vec::new() };
        Ok(Self {
            file: SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties.build()))?,
            columns: values.into_iter().map(pending).collect(),
            bytes: 0,
        })
    }

    fn write_group(&mut self) -> Result<()> {
        if std::mem::take(&mut self.bytes) == 0 {
            return Ok(());
        }
        let mut group = self.file.next_row_group()?;
        for pending in &mut self.columns {
            let mut column = group.next_column()?.context("the schema lacks a column")?;
            pending.drain_into(&mut column)?;
            column.close()?;
        }
        group.close()?;
        Ok(())
    }
}

impl Pending {
    fn add(&mut self, column: &Column) -> Result<()> {
        let Self { values, definitions, repetitions } = self;
        let mut nulls = column.nulls.iter().peekable();
        let first = definitions.len();
        let rows =
            (0..column.cells.count()).map(|row| nulls.next_if(|&&null| null as usize == row).is_none().then_some(row));
        macro_rules! scalars {
            (|$row:ident| $push:expr) => {{
                definitions.resize(first + column.cells.count(), 0);
                for $row in rows.flatten() {
                    definitions[first + $row] = 1;
                    $push;
                }
            }};
        }
        macro_rules! lists {
            ($values:ident, $cells:ident) => {
                for row in rows {
                    let list = row.map_or(&[][..], |row| &$cells[row]);
                    let level = if list.is_empty() { row.is_some().into() } else { 2 };
                    definitions.extend(std::iter::repeat_n(level, list.len().max(1)));
                    repetitions.extend((0..list.len().max(1)).map(|index| i16::from(index > 0)));
                    $values.extend_from_slice(list);
                }
            };
        }
        match (values, &column.cells) {
            (Values::Boolean(values), Cells::Boolean(cells)) => scalars!(|row| values.push(cells[row])),
            (Values::Int32(values), Cells::Uint32(cells)) => scalars!(|row| values.push(cells[row].cast_signed())),
            (Values::Int64(values), Cells::Int64(cells)) => scalars!(|row| values.push(cells[row])),
            (Values::Float(values), Cells::Float32(cells)) => scalars!(|row| values.push(cells[row])),
            (Values::Double(values), Cells::Float64(cells)) => scalars!(|row| values.push(cells[row])),
            (Values::Text(text, ends), Cells::Text(cells)) => scalars!(|row| {
                text.extend_from_slice(cells[row].as_bytes());
                ends.push(text.len());
            }),
            (Values::Float(values), Cells::Vector(cells)) => lists!(values, cells),
            (Values::Int64(values), Cells::Integers(cells)) => lists!(values, cells),
            _ => bail!("the cells are not of their column's kind"),
        }
        Ok(())
    }

    fn drain_into(&mut self, column: &mut SerializedColumnWriter) -> Result<()> {
        fn write<T: DataType>(
            column: &mut SerializedColumnWriter,
            values: &mut Vec<T::T>,
            levels: [&[i16]; 2],
        ) -> Result<()> {
            let [definitions, repetitions] = levels.map(|levels| Some(levels).filter(|levels| !levels.is_empty()));
            column.typed::<T>().write_batch(values, definitions, repetitions)?;
            values.clear();
            Ok(())
        }
        let levels = [&self.definitions[..], &self.repetitions[..]];
        match &mut self.values {
            Values::Boolean(values) => write::<BoolType>(column, values, levels),
            Values::Int32(values) => write::<Int32Type>(column, values, levels),
            Values::Int64(values) => write::<Int64Type>(column, values, levels),
            Values::Float(values) => write::<FloatType>(column, values, levels),
            Values::Double(values) => write::<DoubleType>(column, values, levels),
            Values::Text(text, ends) => {
                let (text, mut start) = (ByteArray::from(std::mem::take(text)), 0);
                let cut = |end: usize| {
                    let first = std::mem::replace(&mut start, end);
                    text.slice(first, end - first)
                };
                write::<ByteArrayType>(column, &mut ends.drain(..).map(cut).collect(), levels)
            }
        }?;
        self.definitions.clear();
        self.repetitions.clear();
        Ok(())
    }
}

impl TableWriter for Writer {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        for (pending, column) in self.columns.iter_mut().zip(columns) {
            pending.add(column)?;
            self.bytes += column.cells.bytes() + CELL_BYTES * column.cells.count();
        }
        if self.bytes >= GROUP_BYTES { self.write_group() } else { Ok(()) }
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.write_group()?;
        self.file.close()?;
        Ok(())
    }
}
