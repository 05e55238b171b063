//! Option values as Rust types.

use crate::{Pass, Result, Setup, Value};

/// A type that an option can be read as. `Option<T>` reads one that may have no value.
pub trait FromValue: Sized {
    fn from_value(value: Option<Value>) -> Result<Self>;
}

macro_rules! from_value {
    ($($kind:ty: $variant:ident($inner:ident) => $convert:expr;)*) => {$(
        impl FromValue for $kind {
            fn from_value(value: Option<Value>) -> Result<Self> {
                match value {
                    Some(Value::$variant($inner)) => $convert,
                    Some(_) => Err(concat!("it is not of the kind that ", stringify!($kind), " reads").into()),
                    None => Err("it has no value".into()),
                }
            }
        }
    )*};
}

from_value! {
    bool: Boolean(value) => Ok(value);
    i64: Integer(value) => Ok(value);
    u32: Integer(value) => index(value);
    f64: Number(value) => Ok(value);
    String: Text(value) => Ok(value);
    Vec<i64>: Integers(values) => Ok(values);
    Vec<u32>: Integers(values) => values.into_iter().map(index).collect();
    Vec<f64>: Numbers(values) => Ok(values);
    Vec<String>: Texts(values) => Ok(values);
}

fn index(value: i64) -> Result<u32> {
    value.try_into().map_err(|_| format!("{value} is not from 0 to {}", u32::MAX))
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Option<Value>) -> Result<Self> {
        value.map(|value| T::from_value(Some(value))).transpose()
    }
}

fn read<T: FromValue>(name: &str, value: Option<Value>) -> Result<T> {
    T::from_value(value).map_err(|error| format!("option {name}: {error}"))
}

impl Setup {
    /// The run's value of a declared option.
    pub fn option<T: FromValue>(&self, name: &str) -> Result<T> {
        read(name, self.get_option(name))
    }
}

impl Pass {
    /// The pass's own value of a declared option, or else the run's.
    pub fn option<T: FromValue>(&self, name: &str) -> Result<T> {
        read(name, self.get_option(name))
    }
}
