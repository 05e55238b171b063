//! Tables that are written row by row, and sent to the engine by columns when a hook returns.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use crate::bindings::kengine::probe::output;
use crate::bindings::kengine::probe::types::{Cells, Column, ColumnSpec};
use crate::{ColumnKind, Result};

/// A table is also sent once it holds this many values, to keep a probe's memory small.
const FLUSH_VALUES: usize = 1 << 18;

thread_local! {
    static OPEN: RefCell<Vec<Weak<RefCell<Buffer>>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn flush_all() {
    OPEN.with_borrow_mut(|open| open.retain(|table| table.upgrade().map(|table| table.borrow_mut().flush()).is_some()));
}

/// One value of a row. `.into()` makes it from the matching Rust type, or from an `Option` of one.
#[derive(Clone, Debug)]
pub enum Cell<'a> {
    Null,
    Boolean(bool),
    Uint32(u32),
    Int64(i64),
    Float32(f32),
    Float64(f64),
    Text(&'a str),
    Vector(&'a [f32]),
    Integers(&'a [i64]),
}

impl<'a, T: Into<Cell<'a>>> From<Option<T>> for Cell<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

macro_rules! cell_kinds {
    ($($variant:ident($kind:ty)),*) => {
        $(impl<'a> From<$kind> for Cell<'a> {
            fn from(value: $kind) -> Self {
                Self::$variant(value)
            }
        })*

        fn no_cells(kind: ColumnKind) -> Cells {
            match kind {
                $(ColumnKind::$variant => Cells::$variant(Vec::new()),)*
            }
        }

        fn fits(kind: ColumnKind, cell: &Cell) -> bool {
            matches!((kind, cell), (_, Cell::Null) $(| (ColumnKind::$variant, Cell::$variant(_)))*)
        }

        /// A null takes a placeholder.
        fn push_cell(cells: &mut Cells, cell: &Cell) {
            match (cells, cell) {
                $((Cells::$variant(cells), &Cell::$variant(value)) => cells.push(value.into()),)*
                $((Cells::$variant(cells), _) => cells.push(Default::default()),)*
            }
        }

        fn clear(cells: &mut Cells) {
            match cells {
                $(Cells::$variant(cells) => cells.clear(),)*
            }
        }
    };
}

cell_kinds!(
    Boolean(bool),
    Uint32(u32),
    Int64(i64),
    Float32(f32),
    Float64(f64),
    Text(&'a str),
    Vector(&'a [f32]),
    Integers(&'a [i64])
);

struct Buffer {
    handle: output::Table,
    specs: Vec<ColumnSpec>,
    columns: Vec<Column>,
    rows: u32,
    values: usize,
}

impl Buffer {
    fn flush(&mut self) {
        if self.rows == 0 {
            return;
        }
        self.handle.append(&self.columns);
        for column in &mut self.columns {
            clear(&mut column.cells);
            column.nulls.clear();
        }
        (self.rows, self.values) = (0, 0);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.flush();
    }
}

/// A table in the probe's folder, in the format that the user chose.
pub struct Table(Rc<RefCell<Buffer>>);

impl Table {
    pub fn open(name: &str, columns: &[(&str, ColumnKind)]) -> Result<Self> {
        let specs: Vec<_> = columns.iter().map(|&(name, kind)| ColumnSpec { name: name.into(), kind }).collect();
        let columns = specs.iter().map(|spec| Column { cells: no_cells(spec.kind), nulls: Vec::new() }).collect();
        let handle = output::open_table(name, &specs)?;
        let buffer = Rc::new(RefCell::new(Buffer { handle, specs, columns, rows: 0, values: 0 }));
        OPEN.with_borrow_mut(|open| open.push(Rc::downgrade(&buffer)));
        Ok(Self(buffer))
    }

    /// Adds a row: one cell for each column, of its kind or null.
    pub fn push(&mut self, row: &[Cell]) -> Result {
        let buffer = &mut *self.0.borrow_mut();
        if row.len() != buffer.specs.len() {
            return Err(format!("a row has {} cells, but its table has {} columns", row.len(), buffer.specs.len()));
        }
        if let Some((spec, cell)) = buffer.specs.iter().zip(row).find(|(spec, cell)| !fits(spec.kind, cell)) {
            return Err(format!("column {} is {:?}, but was given {cell:?}", spec.name, spec.kind));
        }
        for (column, cell) in buffer.columns.iter_mut().zip(row) {
            push_cell(&mut column.cells, cell);
            buffer.values += 1;
            match cell {
                Cell::Null => column.nulls.push(buffer.rows),
                Cell::Text(text) => buffer.values += text.len(),
                Cell::Vector(values) => buffer.values += values.len(),
                Cell::Integers(values) => buffer.values += values.len(),
                _ => {}
            }
        }
        buffer.rows += 1;
        if buffer.values >= FLUSH_VALUES {
            buffer.flush();
        }
        Ok(())
    }
}
