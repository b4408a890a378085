//! The types of number that Rust and Python's arrays both have, and a kernel's types in terms of them.

use std::fmt;

use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt};
use smallvec::SmallVec;
use tidegate::{bf16, f8e4m3, f8e5m2, f16};

use crate::error::{Name, Result};

/// The bytes of a value.
pub type Bytes = SmallVec<[u8; 16]>;

/// One of them, from a Python number. An integer must be in its range, and a finite float must stay finite.
pub trait FromNumber: Sized {
    fn from_number(number: &Bound<'_, PyAny>) -> PyResult<Self>;
}

macro_rules! numbers {
    ($($variant:ident $type:ident $dtype:literal $(from $convert:expr)?;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Number {
            $($variant,)*
        }

        impl Number {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in Rust, and in NumPy, CuPy and PyTorch.
            pub fn names(self) -> (&'static str, &'static str) {
                match self {
                    $(Self::$variant => (stringify!($type), $dtype),)*
                }
            }

            pub fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }

            fn push(self, number: &Bound<'_, PyAny>, bytes: &mut Bytes) -> PyResult<()> {
                match self {
                    $(Self::$variant => bytes.extend_from_slice(bytemuck::bytes_of(&$type::from_number(number)?)),)*
                }
                Ok(())
            }
        }

        $(impl FromNumber for $type {
            fn from_number(number: &Bound<'_, PyAny>) -> PyResult<Self> {
                numbers!(@ number $($convert)?)
            }
        })*
    };
    (@ $number:ident) => { $number.extract() };
    (@ $number:ident $convert:expr) => {{
        let wide: f64 = $number.extract()?;
        let (narrow, is_finite) = $convert(wide);
        if is_finite || !wide.is_finite() { Ok(narrow) } else { Err(PyOverflowError::new_err("it is too large")) }
    }};
}

macro_rules! float {
    ($narrow:expr) => {
        |wide: f64| {
            let narrow = $narrow(wide);
            (narrow, f64::from(narrow).is_finite())
        }
    };
}

numbers! {
    Bool bool "bool";
    U8 u8 "uint8"; U16 u16 "uint16"; U32 u32 "uint32"; U64 u64 "uint64";
    I8 i8 "int8"; I16 i16 "int16"; I32 i32 "int32"; I64 i64 "int64";
    F16 f16 "float16" from float!(f16::from_f64);
    Bf16 bf16 "bfloat16" from float!(bf16::from_f64);
    F32 f32 "float32" from float!(|wide| wide as f32);
    F64 f64 "float64";
    // These saturate.
    F8e4m3 f8e4m3 "float8_e4m3fn" from |wide| (f8e4m3::from_f32(wide as f32), true);
    F8e5m2 f8e5m2 "float8_e5m2" from |wide| (f8e5m2::from_f32(wide as f32), true);
}

impl Number {
    fn is_float(self) -> bool {
        self.names().1.contains("float")
    }
}

/// The type of a kernel's value, or of its elements.
#[derive(Clone, Copy, Debug)]
pub struct Element {
    /// As `type_name` spells it.
    name: &'static str,
    bytes: usize,
    /// What it is, or is an array of. Python knows any other type only as bytes.
    pub number: Option<Number>,
}

impl Element {
    pub fn new(name: &'static str, bytes: usize) -> Self {
        let inner = name.trim_start_matches('[').split(';').next().unwrap_or(name);
        let inner = match inner.split_once('<') {
            Some((outer, inner))
                if outer.starts_with("tidegate_device::")
                    && ["::Pair", "::Wide"].iter().any(|it| outer.ends_with(it)) =>
            {
                inner.trim_end_matches('>')
            }
            _ => inner,
        };
        let is_known = ["half::", "tidegate_device::"].iter().any(|home| inner.starts_with(home));
        let word = match if is_known { inner.rsplit("::").next().unwrap_or(inner) } else { inner } {
            "usize" => "u64",
            "isize" => "i64",
            word => word,
        };
        Self { name, bytes, number: Number::ALL.iter().copied().find(|number| number.names().0 == word) }
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    fn is_single(self) -> bool {
        self.number.is_some_and(|number| number.bytes() == self.bytes) && !self.name.starts_with('[')
    }

    /// The type of a value in the schema of a PyTorch operator.
    pub fn schema(self) -> &'static str {
        match (self.number, self.is_single()) {
            (Some(Number::Bool), _) => "bool",
            (Some(number), true) => ["SymInt", "float"][usize::from(number.is_float())],
            (Some(number), false) if number.is_float() => "float[]",
            _ => "SymInt[]",
        }
    }

    /// Takes a number, a flat sequence of them, or whatever `bytes` takes.
    pub fn value(self, name: Name<'_>, value: &Bound<'_, PyAny>) -> Result<Bytes> {
        let mut bytes = Bytes::new();
        let read = match self.number {
            Some(number) if self.is_single() => number.push(value, &mut bytes),
            Some(number) => value.try_iter().and_then(|mut all| all.try_for_each(|it| number.push(&it?, &mut bytes))),
            // `bytes` would take it for a length.
            None if value.is_instance_of::<PyInt>() => Ok(()),
            None => (value.py().get_type::<PyBytes>().call1((value,)))
                .and_then(|all| Ok(all.cast_into::<PyBytes>()?))
                .map(|all| bytes.extend_from_slice(all.as_bytes())),
        };
        let problem = |cause: &dyn fmt::Display| format!("is of the type `{self}`, and cannot be {value:?}: {cause}");
        match read {
            Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
                Err(name.wrong_value(problem(&"that is out of range")))
            }
            Err(error) => Err(name.wrong_type(problem(&error.value(value.py())))),
            Ok(()) if bytes.len() != self.bytes => {
                let (unit, what) = self.number.map_or((1, "bytes"), |number| (number.bytes(), "numbers"));
                Err(name.wrong_value(problem(&format!("it takes {} {what}", self.bytes / unit))))
            }
            Ok(()) => Ok(bytes),
        }
    }
}

/// Without its paths.
impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = self.name.split_inclusive(['[', '<', ' ']);
        parts.try_for_each(|part| f.write_str(part.rsplit("::").next().unwrap_or(part)))
    }
}
