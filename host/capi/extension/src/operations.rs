//! The operations of `tidegate-ops`. `ops.py` has their signatures, and makes their outputs.

use std::cell::RefCell;
use std::ops::Bound::{Excluded, Included, Unbounded};

use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use tidegate::__private::keep_if_captured;
use tidegate::{Buffer, DeviceAddress, Matrix, MatrixMut, PagedMatrix, Pod, Scalar, Stream, bf16, f8e4m3, f8e5m2, f16};
use tidegate_ops::{ArrayOp, AttentionType, Direction, Keep, KeysAndValues, Ops, Reduction, Scan, Scratch};

use crate::array::{Array, Framework, Place};
use crate::call::{self, Operand};
use crate::error::{Failure, Name, Result};
use crate::library::PerGpu;
use crate::number::{Element, FromNumber, Number};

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

/// One array of an operation, on the device.
struct Argument<'a> {
    bytes: &'a mut Buffer<u8>,
    facts: &'a Facts,
}

/// What is known of an array without Python.
struct Facts {
    number: Option<Number>,
    element_bytes: usize,
    /// How many rows it has, along its last dimension.
    rows: usize,
    matrix: ([usize; 4], [usize; 4]),
}

struct Call<'a> {
    name: &'static str,
    ops: &'a Ops,
    stream: &'a Stream,
    place: Place,
    options: &'a [Py<PyAny>],
    /// Makes an array of so many bytes, where the others are.
    allocate: &'a Py<PyAny>,
    /// That array, which must live until the work has been queued.
    scratch: &'a RefCell<Option<Py<PyAny>>>,
}

/// Evaluates `$work` with `$T` as the type of `$number`, which is one of those listed.
macro_rules! with_type {
    ($number:expr, $T:ident => $work:expr) => {
        with_type!($number, $T in U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F16 f16, Bf16 bf16, F32 f32, F64 f64 => $work)
    };
    ($number:expr, $T:ident in $($variant:ident $type:ty),* => $work:expr) => {
        match $number {
            $(Some($variant) => {
                type $T = $type;
                $work
            })*
            _ => unreachable!("the signature has no other"),
        }
    };
}

/// Queues the operation of this name. An array that it can do without is `None`.
#[pyfunction]
pub fn operate<'py>(
    py: Python<'py>,
    name: &str,
    arrays: Vec<Option<Bound<'py, PyAny>>>,
    options: Vec<Py<PyAny>>,
    allocate: Py<PyAny>,
) -> Result<()> {
    let signature =
        SIGNATURES.iter().find(|(own, ..)| *own == name).ok_or_else(|| PyKeyError::new_err(name.to_owned()))?;
    let (name, operands) = (signature.0, operands_of(signature, &arrays)?);
    let place = call::place_of(name, &operands)?;
    let facts = operands.iter().map(Facts::of).collect::<Result<Vec<_>>>()?;
    let (is_given, mut scratch) = (Vec::from_iter(arrays.iter().map(Option::is_some)), RefCell::new(None));
    let scratch = &mut scratch;
    call::run(py, &operands, move |stream, buffers| {
        static LOADED: PerGpu<Ops> = PerGpu::new();
        let (load, simulated) = (|| Ok(Ops::load(stream.device())?), std::cell::OnceCell::new());
        let ops = match place {
            Place::Gpu(_, device) => LOADED.get_or_make(device, load)?,
            Place::Host => load().map(|ops| simulated.get_or_init(|| ops))?,
        };
        let mut given = buffers.iter_mut().zip(&facts).map(|(bytes, facts)| Argument { bytes, facts });
        let mut arguments = Vec::from_iter(is_given.iter().map(|&is_given| is_given.then(|| given.next())?));
        Call { name, ops, stream, place, options: &options, allocate: &allocate, scratch }.dispatch(&mut arguments)
    })
}

fn operands_of<'py>(
    &(function, inputs, outputs): &Signature,
    arrays: &[Option<Bound<'py, PyAny>>],
) -> Result<Vec<Operand<'static, 'py>>> {
    let each = |(matrices, all): Parameters, is_written| {
        all.iter().enumerate().map(move |(nth, it)| (it, nth < matrices, is_written))
    };
    let mut operands = Vec::<Operand<'_, '_>>::new();
    for ((&(parameter, wanted), is_matrix, is_written), array) in
        each(inputs, false).chain(each(outputs, true)).zip(arrays)
    {
        let (name, Some(array)) = (Name { function, parameter }, array) else { continue };
        let (array, first) = (Array::of(name, array)?, operands.first().and_then(|first| first.array.dtype.number));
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
    Ok(operands)
}

impl Facts {
    fn of(Operand { name, array, is_matrix, .. }: &Operand<'_, '_>) -> Result<Self> {
        let matrix = if *is_matrix { array.as_matrix(*name)? } else { Default::default() };
        let rows = array.shape.iter().rev().skip(1).product();
        Ok(Self { number: array.dtype.number, element_bytes: array.dtype.bytes, rows, matrix })
    }
}

/// Binds a name to a view of an argument, as elements of the type that its use needs.
macro_rules! views {
    ($($name:ident $(: $mutable:tt)?),*) => { $(views!(@ $name $($mutable)?);)* };
    (@ $name:ident) => { let $name = &$name.bytes.view(..)?.cast()?; };
    (@ $name:ident mut) => { let $name = &mut $name.bytes.view_mut(..)?.cast()?; };
}

impl Argument<'_> {
    fn view<T: Pod>(&self) -> tidegate::Result<tidegate::View<'_, T>> {
        self.bytes.view(..)?.cast()
    }
}

impl Call<'_> {
    fn dispatch(&self, arguments: &mut [Option<Argument<'_>>]) -> Result<()> {
        let number = arguments[0].as_ref().and_then(|first| first.facts.number);
        match (self.name, arguments) {
            ("matmul", [Some(a), Some(b), rows, columns, Some(out)]) => self.matmul(a, b, [rows, columns], out),
            ("attention", [Some(queries), Some(keys), Some(values), lists @ .., Some(out), log_sums]) => {
                with_type!(number, T in F16 f16, Bf16 bf16 => self.attend::<T>([queries, keys, values], lists, out, log_sums))
            }
            ("sort", [Some(keys), values]) => with_type!(number, T => self.sort::<T>(keys, values)),
            (_, [Some(items), others @ ..]) => with_type!(number, T => self.over_items::<T>(items, others)),
            _ => Err(self.missing()),
        }
    }

    fn matmul(
        &self,
        a: &Argument<'_>,
        b: &Argument<'_>,
        scales: [&Option<Argument<'_>>; 2],
        out: &mut Argument<'_>,
    ) -> Result<()> {
        macro_rules! multiply {
            ($($variant:ident $T:ty),*; $Narrow:ty, $product:ident, $c:ident => $store:expr) => {
                with_type!(a.facts.number, T in $($variant $T),* => with_type!(out.facts.number, U in F32 f32, F16 $Narrow, Bf16 $Narrow => {
                    let (layouts, (shape, strides)) = ([a, b].map(|it| it.facts.matrix), out.facts.matrix);
                    views!(a, b, out: mut);
                    let product = self.ops.plan_matmul::<T>(matrix(a, layouts[0])?, matrix(b, layouts[1])?)?;
                    let mut scratch = self.scratch(product.scratch_bytes())?;
                    let ($product, $c) = (product.with_scratch(&mut scratch), MatrixMut::<U>::strided(out, shape, strides)?);
                    Ok($store?)
                }))
            };
        }
        let narrow = if a.facts.number == Some(F16) { F16 } else { Bf16 };
        if ![Some(F32), Some(narrow)].contains(&out.facts.number) {
            let name = Name { function: self.name, parameter: "out" };
            return Err(
                name.wrong_type(format!("takes elements of float32 or {}, for these operands", narrow.names().1))
            );
        }
        let stream = self.stream;
        match (a.facts.number, scales) {
            (Some(F16), [None, None]) => multiply!(F16 f16; f16, product, c => product.store(stream, c)),
            (_, [None, None]) => {
                multiply!(Bf16 bf16, F8e4m3 f8e4m3, F8e5m2 f8e5m2; bf16, product, c => product.store(stream, c))
            }
            (Some(F8e4m3 | F8e5m2), [Some(rows), Some(columns)]) => {
                multiply!(F8e4m3 f8e4m3, F8e5m2 f8e5m2; bf16, product, c => product.store_scaled(stream, &rows.view()?, &columns.view()?, c))
            }
            _ => Err(PyValueError::new_err(
                "only a product of float8 has scales, and it takes both `row_scales` and `column_scales`",
            )
            .into()),
        }
    }

    fn attend<T: AttentionType>(
        &self,
        [queries, keys, values]: [&Argument<'_>; 3],
        lists: &[Option<Argument<'_>>],
        out: &mut Argument<'_>,
        log_sums: &mut Option<Argument<'_>>,
    ) -> Result<()> {
        let (layouts, (shape, strides)) = ([queries, keys, values].map(|it| it.facts.matrix), out.facts.matrix);
        let lists = lists
            .iter()
            .map(|list| list.as_ref().map(Argument::view).transpose())
            .collect::<tidegate::Result<Vec<_>>>()?;
        views!(queries, keys, values, out: mut);
        let (keys, values) = (matrix::<T>(keys, layouts[1])?, matrix(values, layouts[2])?);
        let keys = match lists[1..] {
            [None, None, None] => KeysAndValues::Plain { keys, values },
            [Some(starts), None, None] => KeysAndValues::Ragged { keys, values, starts },
            [None, Some(tables), Some(lengths)] => KeysAndValues::Paged {
                keys: PagedMatrix::of_batch(keys)?,
                values: PagedMatrix::of_batch(values)?,
                tables,
                lengths,
            },
            _ => {
                return Err(PyValueError::new_err(
                    "attention takes `key_starts`, or `page_tables` with `lengths`, or neither",
                )
                .into());
            }
        };
        let mut attention =
            self.ops.attention(matrix(queries, layouts[0])?, keys).causal(self.option(0, "causal")?.unwrap_or(false));
        attention =
            self.option(1, "scale")?.into_iter().fold(attention, |attention, scale| attention.with_scale(scale));
        attention = lists[0].into_iter().fold(attention, |attention, starts| attention.ragged(starts));
        if let Some(log_sums) = log_sums {
            attention = attention.with_log_sums(log_sums.bytes.view_mut(..)?.cast()?);
        }
        let mut scratch = self.scratch(attention.scratch_bytes())?;
        Ok(attention.with_scratch(&mut scratch).store(self.stream, MatrixMut::strided(out, shape, strides)?)?)
    }

    fn sort<T: Scalar>(&self, keys: &mut Argument<'_>, values: &mut Option<Argument<'_>>) -> Result<()> {
        let (direction, rows) = (self.direction()?, keys.facts.rows);
        views!(keys: mut);
        let Some(values) = values else { return self.queue(self.ops.sort_rows::<T>(direction, rows, keys)?) };
        macro_rules! by_size {
            ($($bytes:literal $V:ty),*) => {
                match values.facts.element_bytes {
                    $($bytes => {
                        views!(values: mut);
                        self.queue(self.ops.sort_pairs_rows::<T, $V>(direction, rows, keys, values)?)
                    })*
                    _ => Err(Name { function: self.name, parameter: "values" }.wrong_type("takes elements of 1, 2, 4 or 8 bytes")),
                }
            };
        }
        by_size!(1 u8, 2 u16, 4 u32, 8 u64)
    }

    /// Those that read one array of items.
    fn over_items<T: Scalar + FromNumber>(
        &self,
        items: &Argument<'_>,
        others: &mut [Option<Argument<'_>>],
    ) -> Result<()> {
        let (ops, rows, items) = (self.ops, items.facts.rows, &items.view::<T>()?);
        match (self.name, others) {
            ("reduce", [Some(out)]) => {
                views!(out: mut);
                self.queue(ops.reduce(self.reduction()?, items, out)?)
            }
            ("scan", [segments, Some(out)]) => {
                let kind = if self.option(1, "exclusive")? == Some(true) { Scan::Exclusive } else { Scan::Inclusive };
                views!(out: mut);
                match segments {
                    None => self.queue(ops.scan(kind, self.reduction()?, items, out)?),
                    Some(segments) => {
                        self.queue(ops.scan_segments(kind, self.reduction()?, &segments.view()?, items, out)?)
                    }
                }
            }
            ("select", [flags, Some(kept), rest, Some(count)]) => {
                let (low, high) = (
                    self.option(0, "low")?.map_or(Unbounded, Included),
                    self.option(1, "high")?.map_or(Unbounded, Excluded),
                );
                let keep =
                    flags.as_ref().map_or(Ok(Keep::Within(low, high)), |flags| flags.view().map(Keep::Flagged))?;
                views!(kept: mut, count: mut);
                let Some(rest) = rest else { return self.queue(ops.select(keep, items, kept, count)?) };
                views!(rest: mut);
                self.queue(ops.partition(keep, items, kept, rest, count)?)
            }
            ("histogram", [Some(counts)]) => {
                let (start, width) =
                    self.option(0, "start")?.zip(self.option(1, "width")?).ok_or_else(|| self.missing())?;
                views!(counts: mut);
                self.queue(ops.histogram(start, width, items, counts)?)
            }
            ("top_k", [Some(found), Some(indices)]) => {
                views!(found: mut, indices: mut);
                self.queue(ops.top_k_rows(self.direction()?, rows, items, found, indices)?)
            }
            _ => Err(self.missing()),
        }
    }

    fn queue(&self, operation: ArrayOp<'_>) -> Result<()> {
        let mut scratch = self.scratch(operation.scratch_bytes())?;
        Ok(operation.with_scratch(&mut scratch).run(self.stream)?)
    }

    /// On a GPU it comes from the framework, which can then use that memory again.
    fn scratch(&self, bytes: usize) -> Result<Scratch> {
        let (stream, Place::Gpu(framework, _), 1..) = (self.stream, self.place, bytes) else {
            return Ok(Scratch::new(self.stream, self.stream.alloc(bytes)?)?);
        };
        let address = Python::attach(|py| -> Result<_> {
            let array = Array::of(
                Name { function: self.name, parameter: "scratch" },
                self.allocate.call1(py, (bytes,))?.bind(py),
            )?;
            // PyTorch keeps a graph's memory in a pool of its own. CuPy would give it to the next array.
            if framework == Framework::CuPy {
                keep_if_captured(stream, array.object.clone().unbind())?;
            }
            self.scratch.replace(Some(array.object.unbind()));
            Ok(DeviceAddress::new(array.address as u64))
        })?;
        // SAFETY: the array is new, and lives until the work has been queued on the stream that it was allocated for.
        Ok(Scratch::new(stream, unsafe { stream.adopt_memory(address, bytes, ()) }?)?)
    }

    fn option<T: FromNumber>(&self, position: usize, parameter: &str) -> Result<Option<T>> {
        Python::attach(|py| {
            let value = self.options.get(position).map(|value| value.bind(py)).filter(|value| !value.is_none());
            let read = |value: &Bound<'_, PyAny>| {
                let (name, element) =
                    (Name { function: self.name, parameter }, Element::new(std::any::type_name::<T>(), size_of::<T>()));
                element.value(name, value).and_then(|_| Ok(T::from_number(value)?))
            };
            value.map(read).transpose()
        })
    }

    fn reduction(&self) -> Result<Reduction> {
        let position = self.option::<u8>(0, "reduction")?.map(usize::from);
        position
            .and_then(|it| [Reduction::Sum, Reduction::Min, Reduction::Max].get(it).copied())
            .ok_or_else(|| self.missing())
    }

    fn direction(&self) -> Result<Direction> {
        Ok(if self.option(0, "descending")? == Some(true) { Direction::Descending } else { Direction::Ascending })
    }

    fn missing(&self) -> Failure {
        pyo3::exceptions::PyTypeError::new_err(format!(
            "`{}` was given `None` for an argument that it needs",
            self.name
        ))
        .into()
    }
}

fn matrix<'a, T: Pod>(
    elements: &'a tidegate::View<'_, T>,
    (shape, strides): ([usize; 4], [usize; 4]),
) -> tidegate::Result<Matrix<'a, T>> {
    Matrix::strided(elements, shape, strides)
}
