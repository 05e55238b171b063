//! Reads Parquet files, which may come from any program and may be damaged.

use std::cell::Cell;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kengine_host::{Cells, Column, ColumnKind, ColumnSpec};
use parquet::basic::Type as Physical;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::{Map, Value as Json};

type Spelling = fn(f64) -> Json;

thread_local! {
    static EXPECTS_PANIC: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` and turns a panic into an error, because the `parquet` crate panics on some damaged files and on types
/// that it does not support.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !EXPECTS_PANIC.get() {
                usual(panic)
            }
        }));
    });
    EXPECTS_PANIC.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    EXPECTS_PANIC.set(false);
    outcome.unwrap_or_else(|_| Err(anyhow!("the file is damaged, or has a type of column that kengine cannot read")))
}

pub struct ParquetRows(SerializedFileReader<File>);

impl ParquetRows {
    pub fn new(file: File) -> Result<Self> {
        guarded(|| Ok(Self(SerializedFileReader::new(file)?)))
    }

    pub fn count(&self) -> u64 {
        self.0.metadata().file_metadata().num_rows().max(0) as u64
    }

    /// Returns the name and kind of each column. It fails on a physical type that kengine does not write.
    pub fn specs(&self) -> Result<Vec<ColumnSpec>> {
        let columns = self.0.metadata().file_metadata().schema_descr().columns().iter();
        let spec = |column: &std::sync::Arc<parquet::schema::types::ColumnDescriptor>| {
            let kind = match (column.physical_type(), column.max_rep_level()) {
                (Physical::BOOLEAN, 0) => ColumnKind::Boolean,
                (Physical::INT32, 0) => ColumnKind::Uint32,
                (Physical::INT64, 0) => ColumnKind::Int64,
                (Physical::FLOAT, 0) => ColumnKind::Float32,
                (Physical::DOUBLE, 0) => ColumnKind::Float64,
                (Physical::BYTE_ARRAY, 0) => ColumnKind::Text,
                (Physical::FLOAT, 1) => ColumnKind::Vector,
                (Physical::INT64, 1) => ColumnKind::Integers,
                _ => bail!("kengine did not write the column {}", column.path()),
            };
            Ok(ColumnSpec { name: column.path().parts().first().cloned().unwrap_or_default(), kind })
        };
        columns.map(spec).collect()
    }

    pub fn rows(self) -> impl Iterator<Item = Result<Row>> {
        let (mut reader, mut rows) = (Some(self.0), None);
        std::iter::from_fn(move || {
            guarded(|| {
                rows = reader.take().map(IntoIterator::into_iter).or(rows.take());
                Ok(rows.as_mut().and_then(Iterator::next).transpose()?)
            })
            .transpose()
        })
    }

    /// Returns each row as a JSON object. `number` converts the floats, since JSON has no NaN or infinity.
    pub fn json(self, number: Spelling) -> impl Iterator<Item = Result<Map<String, Json>>> {
        self.rows().map(move |row| row.and_then(|row| guarded(|| object(&row, number))))
    }

    /// Returns each row as columns of one cell, of the kinds in `specs`.
    pub fn cells(self, specs: &[ColumnSpec]) -> impl Iterator<Item = Result<Vec<Column>>> {
        self.rows().map(|row| {
            row?.into_columns().into_iter().zip(specs.iter()).map(|((_, field), spec)| cell(field, spec.kind)).collect()
        })
    }

    /// Calls `visit` with the named numeric columns of each row, which is far faster than reading whole rows. A null is
    /// passed as NaN.
    pub fn scan<const N: usize>(&self, names: [&str; N], mut visit: impl FnMut([f64; N]) -> Result<()>) -> Result<()> {
        let specs = self.specs()?;
        for group in 0..self.0.num_row_groups() {
            let read = |name: &&str| {
                let column = specs
                    .iter()
                    .position(|spec| spec.name == *name)
                    .with_context(|| format!("it has no column {name}"))?;
                guarded(|| match self.0.get_row_group(group)?.get_column_reader(column)? {
                    ColumnReader::Int32ColumnReader(reader) => numbers(reader, |value| value.cast_unsigned().into()),
                    ColumnReader::Int64ColumnReader(reader) => numbers(reader, |value| value as f64),
                    ColumnReader::FloatColumnReader(reader) => numbers(reader, f64::from),
                    ColumnReader::DoubleColumnReader(reader) => numbers(reader, |value| value),
                    _ => bail!("its column {name} holds no numbers"),
                })
            };
            let columns: Vec<Vec<f64>> = names.iter().map(read).collect::<Result<_>>()?;
            ensure!(columns.iter().all(|column| column.len() == columns[0].len()), "its columns differ in length");
            (0..columns[0].len()).try_for_each(|row| visit(std::array::from_fn(|column| columns[column][row])))?;
        }
        Ok(())
    }
}

fn numbers<T: DataType>(mut reader: ColumnReaderImpl<T>, widen: impl Fn(T::T) -> f64) -> Result<Vec<f64>> {
    let (mut levels, mut values) = (Vec::new(), Vec::new());
    while reader.read_records(1 << 16, Some(&mut levels), None, &mut values)?.0 > 0 {}
    // A column that allows no null has no levels.
    levels.resize(levels.len().max(values.len()), 1);
    let mut values = values.into_iter().map(widen);
    Ok(levels.into_iter().map(|level| if level > 0 { values.next() } else { None }.unwrap_or(f64::NAN)).collect())
}

fn object(row: &Row, number: Spelling) -> Result<Map<String, Json>> {
    row.get_column_iter()
        .map(|(name, field)| Ok((name.clone(), json(field, number).with_context(|| format!("the column {name}"))?)))
        .collect()
}

fn json(field: &Field, number: Spelling) -> Result<Json> {
    let json = |field: &Field| json(field, number);
    Ok(match field {
        Field::Null => Json::Null,
        &Field::Bool(value) => value.into(),
        &Field::Byte(value) => value.into(),
        &Field::Short(value) => value.into(),
        &Field::Int(value) => value.into(),
        &Field::Long(value) => value.into(),
        &Field::UByte(value) => value.into(),
        &Field::UShort(value) => value.into(),
        &Field::UInt(value) => value.into(),
        &Field::ULong(value) => value.into(),
        &Field::Float16(value) => number(value.into()),
        &Field::Float(value) => number(value.into()),
        &Field::Double(value) => number(value),
        Field::Str(text) => text.as_str().into(),
        // Binary data that is not UTF-8, such as a picture, is reduced to its size, since a label cannot hold it.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| serde_json::json!({"bytes": bytes.len()}), Json::from),
        Field::Group(row) => object(row, number)?.into(),
        Field::ListInternal(list) => list.elements().iter().map(json).collect::<Result<_>>()?,
        Field::MapInternal(map) => {
            let entry = |(key, value): &(Field, Field)| Ok((crate::label_text(&json(key)?), json(value)?));
            map.entries().iter().map(entry).collect::<Result<Map<_, _>>>()?.into()
        }
        dated_or_decimal => dated_or_decimal.to_string().into(),
    })
}

fn cell(field: Field, kind: ColumnKind) -> Result<Column> {
    macro_rules! list {
        ($list:ident, $variant:ident) => {{
            let element = |field: &Field| if let &Field::$variant(value) = field { Some(value) } else { None };
            vec![$list.elements().iter().map(element).collect::<Option<_>>().context("a list holds a null")?]
        }};
    }
    let cells = match (field, kind) {
        (Field::Null, kind) => return Ok(super::schema::null_cell(kind)),
        (Field::Bool(value), ColumnKind::Boolean) => Cells::Boolean(vec![value]),
        (Field::UInt(value), ColumnKind::Uint32) => Cells::Uint32(vec![value]),
        (Field::Long(value), ColumnKind::Int64) => Cells::Int64(vec![value]),
        (Field::Float(value), ColumnKind::Float32) => Cells::Float32(vec![value]),
        (Field::Double(value), ColumnKind::Float64) => Cells::Float64(vec![value]),
        (Field::Str(text), ColumnKind::Text) => Cells::Text(vec![text]),
        (Field::ListInternal(list), ColumnKind::Vector) => Cells::Vector(list!(list, Float)),
        (Field::ListInternal(list), ColumnKind::Integers) => Cells::Integers(list!(list, Long)),
        _ => bail!("a cell is not of its column's kind"),
    };
    Ok(Column { cells, nulls: Vec::new() })
}
