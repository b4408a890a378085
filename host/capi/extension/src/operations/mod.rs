//! The operations of `tidegate-ops`. `ops.py` has their signatures, and makes their outputs.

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

/// Binds a name to a view of an argument, as elements of the type that its use needs.
macro_rules! views {
    ($($name:ident $(: $mutable:tt)?),*) => { $(views!(@ $name $($mutable)?);)* };
    (@ $name:ident) => { let $name = &$name.bytes.view(..)?.cast()?; };
    (@ $name:ident mut) => { let $name = &mut $name.bytes.view_mut(..)?.cast()?; };
}

mod arrays;
mod products;
mod signatures;

use std::cell::RefCell;

use pyo3::prelude::*;
use tidegate::{Buffer, DeviceAddress, Pod, Stream, bf16, f16};
use tidegate_ops::{Ops, Scratch};

use crate::array::{Array, Framework, Place};
use crate::call::{self, Operand};
use crate::error::{Failure, Name, Result};
use crate::library::PerGpu;
use crate::number::Number::{self, *};
use crate::number::{Element, FromNumber};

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

/// Queues the operation of this name. An array that it can do without is `None`.
#[pyfunction]
pub fn operate<'py>(
    py: Python<'py>,
    name: &str,
    arrays: Vec<Option<Bound<'py, PyAny>>>,
    options: Vec<Py<PyAny>>,
    allocate: Py<PyAny>,
) -> Result<()> {
    let (name, operands) = signatures::check(name, &arrays)?;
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

impl Facts {
    fn of(Operand { name, array, is_matrix, .. }: &Operand<'_, '_>) -> Result<Self> {
        let matrix = if *is_matrix { array.as_matrix(*name)? } else { Default::default() };
        let rows = array.shape.iter().rev().skip(1).product();
        Ok(Self { number: array.dtype.number, element_bytes: array.dtype.bytes, rows, matrix })
    }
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

    /// On a GPU it comes from the framework, which can then use that memory again.
    fn scratch(&self, bytes: usize) -> Result<Scratch> {
        let (stream, Place::Gpu(framework, _), 1..) = (self.stream, self.place, bytes) else {
            return Ok(Scratch::new(self.stream, self.stream.alloc(bytes)?)?);
        };
        let address = Python::attach(|py| -> Result<_> {
            let array = Array::of(
                Name { function: self.name, parameter: "scratch" },
                self.allocate.call1(py, (bytes,))?.bind(py),
                false,
            )?;
            // PyTorch keeps a graph's memory in a pool of its own. CuPy would give it to the next array.
            if framework == Framework::CuPy {
                call::keep_with_graph(stream, array.object.clone().unbind())?;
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
                let bytes = element.value(name, value)?;
                // It would move a bound by up to a two-hundredth, and a histogram's last bin by many times that.
                let rounded = match element.number {
                    Some(F16) => bytemuck::pod_read_unaligned::<f16>(&bytes).to_f64(),
                    Some(Bf16) => bytemuck::pod_read_unaligned::<bf16>(&bytes).to_f64(),
                    _ => return Ok(T::from_number(value)?),
                };
                match value.eq(rounded)? {
                    true => Ok(T::from_number(value)?),
                    false => Err(name
                        .wrong_value(format!("is {value}, which `{element}` cannot hold; the nearest is {rounded}"))),
                }
            };
            value.map(read).transpose()
        })
    }

    fn missing(&self) -> Failure {
        pyo3::exceptions::PyTypeError::new_err(format!(
            "`{}` was given `None` for an argument that it needs",
            self.name
        ))
        .into()
    }
}
