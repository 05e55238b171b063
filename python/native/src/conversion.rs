//! The WIT's values as Python objects, whose classes are in `python/kengine/_wit_types.py`.

use kengine_host::in_process::Resource;
use kengine_host::in_process::recordings::Recorded;
use kengine_host::in_process::types::{
    Access, Cells, Column, ColumnKind, ColumnSpec, Digest, HookUse, Manifest, OptionKind, OptionSpec, Ranked, Row,
    Summary, Value,
};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyType};

const TYPES: &str = "kengine._wit_types";

type Object<'py> = PyResult<Bound<'py, PyAny>>;

pub trait FromPython: Sized {
    fn read(object: &Bound<'_, PyAny>) -> PyResult<Self>;
}

pub trait ToPython: Sized {
    fn write(self, py: Python<'_>) -> Object<'_>;
}

macro_rules! plain {
    (read $($kind:ty),*; write $($result:ty),*) => {
        $(impl FromPython for $kind {
            fn read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
                object.extract()
            }
        })*
        $(impl ToPython for $result {
            fn write(self, py: Python<'_>) -> Object<'_> {
                self.into_bound_py_any(py)
            }
        })*
    };
}

plain!(read bool, u32, i64, f32, f64, String; write (), bool, u32, i64, f32, f64, String, Vec<u8>, (String, String));

impl<T: FromPython> FromPython for Vec<T> {
    fn read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        object.try_iter()?.map(|element| T::read(&element?)).collect()
    }
}

impl<T: ToPython> ToPython for Vec<T> {
    fn write(self, py: Python<'_>) -> Object<'_> {
        let elements: Vec<_> = self.into_iter().map(|element| element.write(py)).collect::<PyResult<_>>()?;
        Ok(PyList::new(py, elements)?.into_any())
    }
}

impl<T: FromPython> FromPython for Option<T> {
    fn read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        (!object.is_none()).then(|| T::read(object)).transpose()
    }
}

impl<T: ToPython> ToPython for Option<T> {
    fn write(self, py: Python<'_>) -> Object<'_> {
        self.map_or_else(|| Ok(py.None().into_bound(py)), |value| value.write(py))
    }
}

/// A refusal is an exception that the probe may catch.
impl<T: ToPython> ToPython for Result<T, String> {
    fn write(self, py: Python<'_>) -> Object<'_> {
        match self {
            Ok(value) => value.write(py),
            Err(message) => Err(PyErr::from_value(py.import(TYPES)?.call_method1("Err", (message,))?)),
        }
    }
}

impl<T: 'static> FromPython for Resource<T> {
    fn read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        object.getattr("rep")?.extract().map(Self::new_borrow)
    }
}

impl<T: 'static> ToPython for Resource<T> {
    fn write(self, py: Python<'_>) -> Object<'_> {
        self.rep().write(py)
    }
}

macro_rules! records {
    (read $($record:ident { $($field:ident),* })*) => {$(
        impl FromPython for $record {
            fn read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
                Ok(Self { $($field: FromPython::read(&object.getattr(stringify!($field))?)?),* })
            }
        }
    )*};
    (write $($record:ident { $($field:ident),* })*) => {$(
        impl ToPython for $record {
            fn write(self, py: Python<'_>) -> Object<'_> {
                static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
                CLASS.import(py, TYPES, stringify!($record))?.call1(($(self.$field.write(py)?,)*))
            }
        }
    )*};
}

records!(read
    HookUse { hook, access }
    OptionSpec { name, help, kind, fallback, required, choices, per_pass }
    Manifest { name, version, about, options, hooks, row_local }
    ColumnSpec { name, kind }
    Column { cells, nulls }
);

records!(write
    Row { pass, item, position, token }
    Ranked { index, value }
    Summary { minimum, maximum, mean, norm, non_finite }
    Digest { sum, sq, max, hash }
    Recorded { positions, width, values }
);

/// Python gives the name of an enum's or a variant's case in the attribute `name`, and its payload in `value`.
macro_rules! cases {
    ($($kind:ident { $($case:ident $(($payload:ident))?),* })*) => {$(
        impl FromPython for $kind {
            fn read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
                let name: String = object.getattr("name")?.extract()?;
                $(if name.eq_ignore_ascii_case(stringify!($case)) {
                    return Ok(Self::$case $((FromPython::read(&object.getattr(stringify!($payload))?)?))?);
                })*
                Err(PyTypeError::new_err(format!("{name} is no {}", stringify!($kind))))
            }
        }
    )*};
}

cases! {
    Access { Read, Write }
    OptionKind { Boolean, Integer, Number, Text, Integers, Numbers, Texts, File, Recording }
    ColumnKind { Boolean, Int64, Float64, Text, Vector, Integers }
    Value { Boolean(value), Integer(value), Number(value), Text(value), Integers(value), Numbers(value), Texts(value) }
    Cells { Boolean(value), Int64(value), Float64(value), Text(value), Vector(value), Integers(value) }
}

impl ToPython for Value {
    fn write(self, py: Python<'_>) -> Object<'_> {
        let (case, payload) = match self {
            Self::Boolean(value) => ("Boolean", value.write(py)),
            Self::Integer(value) => ("Integer", value.write(py)),
            Self::Number(value) => ("Number", value.write(py)),
            Self::Text(value) => ("Text", value.write(py)),
            Self::Integers(values) => ("Integers", values.write(py)),
            Self::Numbers(values) => ("Numbers", values.write(py)),
            Self::Texts(values) => ("Texts", values.write(py)),
            Self::File(name) => ("File", name.write(py)),
        };
        py.import(TYPES)?.call_method1("Case", (case, payload?))
    }
}
