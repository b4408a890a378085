//! The arrays that each operation takes.

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::Operand;
use crate::error::{Name, Result};
use crate::number::Number;

/// What one of an operation's arrays must be.
#[derive(Clone, Copy)]
enum Type {
    /// Of the first one's type.
    Same,
    OneOf(&'static [Number]),
    /// Of any type, whose elements are only moved.
    Any,
}

use Number::*;
use Type::{Any, OneOf, Same};

const SCALARS: Type = OneOf(&[U8, U16, U32, U64, I8, I16, I32, I64, F16, Bf16, F32, F64]);
/// A negative one is as far out of bounds as any other.
const INDICES: Type = OneOf(&[I32, U32]);
const COUNTS: Type = OneOf(&[I64, U64]);
const FLAGS: Type = OneOf(&[Bool, U8]);
const FLOATS: Type = OneOf(&[F32]);

/// An operation's name, its inputs and its outputs. So many of each are matrices, and the rest are contiguous.
type Signature = (&'static str, Parameters, Parameters);
type Parameters = (usize, &'static [(&'static str, Type)]);

const SIGNATURES: &[Signature] = &[
    (
        "matmul",
        (
            2,
            &[
                ("a", OneOf(&[F16, Bf16, F8e4m3, F8e5m2])),
                ("b", Same),
                ("row_scales", FLOATS),
                ("column_scales", FLOATS),
            ],
        ),
        (1, &[("out", OneOf(&[F16, Bf16, F32]))]),
    ),
    (
        "attention",
        (
            3,
            &[
                ("queries", OneOf(&[F16, Bf16])),
                ("keys", Same),
                ("values", Same),
                ("query_starts", INDICES),
                ("key_starts", INDICES),
                ("page_tables", INDICES),
                ("lengths", INDICES),
            ],
        ),
        (1, &[("out", Same), ("log_sums", FLOATS)]),
    ),
    ("reduce", (0, &[("items", SCALARS)]), (0, &[("out", Same)])),
    ("scan", (0, &[("items", SCALARS), ("segments", INDICES)]), (0, &[("out", Same)])),
    ("select", (0, &[("items", SCALARS), ("flags", FLAGS)]), (0, &[("kept", Same), ("rest", Same), ("count", COUNTS)])),
    ("histogram", (0, &[("items", SCALARS)]), (0, &[("counts", COUNTS)])),
    ("sort", (0, &[]), (0, &[("keys", SCALARS), ("values", Any)])),
    ("top_k", (0, &[("items", SCALARS)]), (0, &[("found", Same), ("indices", COUNTS)])),
];

/// The operation's name, and those of `arrays` that are given, if they have the right types.
pub fn check<'py>(
    name: &str,
    arrays: &[Option<Bound<'py, PyAny>>],
) -> Result<(&'static str, Vec<Operand<'static, 'py>>)> {
    let signature = SIGNATURES.iter().find(|(own, ..)| *own == name);
    let &(function, inputs, outputs) = signature.ok_or_else(|| PyKeyError::new_err(name.to_owned()))?;
    let each = |(matrices, all): Parameters, is_written| {
        all.iter().enumerate().map(move |(nth, it)| (it, nth < matrices, is_written))
    };
    let mut operands = Vec::<Operand<'_, '_>>::new();
    for ((&(parameter, wanted), is_matrix, is_written), array) in
        each(inputs, false).chain(each(outputs, true)).zip(arrays)
    {
        let (name, Some(array)) = (Name { function, parameter }, array) else { continue };
        let (array, first) =
            (Array::of(name, array, true)?, operands.first().and_then(|first| first.array.dtype.number));
        let wanted = match wanted {
            Same => first.as_slice(),
            OneOf(numbers) => numbers,
            Any if array.dtype.is_record => &[],
            Any => Number::ALL,
        };
        if !wanted.is_empty() && array.dtype.number.is_none_or(|number| !wanted.contains(&number)) {
            let wanted = Vec::from_iter(wanted.iter().map(|number| number.names().1)).join(" or ");
            return Err(name.wrong_type(format!("takes elements of {wanted}, not {}", array.dtype_name())));
        } else if array.dtype.number.is_some_and(|number| !array.address.is_multiple_of(number.bytes())) {
            return Err(name.wrong_value("is not aligned for its elements"));
        }
        operands.push(Operand { name, array, is_written, is_matrix });
    }
    Ok((function, operands))
}
