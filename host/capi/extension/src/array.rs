//! Reads what a PyTorch tensor, a CuPy array or a NumPy array is. None of the three is imported unless the program has done so.
//!
//! It goes by their attributes. DLPack would serve all three, but an export takes longer than a launch.

use std::fmt;
use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use smallvec::{SmallVec, smallvec};

use crate::error::{Name, Result};
use crate::number::Number;

type Dimensions<T> = SmallVec<[T; 4]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    PyTorch,
    CuPy,
    NumPy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Host,
    /// The framework's current stream on this device is the one to use.
    Gpu(Framework, u32),
}

/// The type of an array's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Dtype {
    pub number: Option<Number>,
    pub bytes: usize,
    /// Whether it is one of NumPy's structured types, and has no Python objects.
    pub is_record: bool,
}

pub struct Array<'py> {
    pub object: Bound<'py, PyAny>,
    pub framework: Framework,
    pub place: Place,
    pub address: usize,
    pub dtype: Dtype,
    pub shape: Dimensions<usize>,
    /// In elements.
    pub strides: Dimensions<usize>,
    pub is_read_only: bool,
}

impl Framework {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        static TYPES: [PyOnceLock<Py<PyAny>>; 3] = [const { PyOnceLock::new() }; 3];
        let (py, all) = (object.py(), [(Self::PyTorch, "Tensor"), (Self::CuPy, "ndarray"), (Self::NumPy, "ndarray")]);
        let own = object.get_type();
        for ((framework, _), known) in all.iter().zip(&TYPES) {
            if known
                .get(py)
                .map_or(Ok(false), |class| Ok::<_, PyErr>(own.is(class) || own.is_subclass(class.bind(py))?))?
            {
                return Ok(Some(*framework));
            }
        }
        let modules = py.import("sys")?.getattr("modules")?;
        for ((framework, class), known) in all.into_iter().zip(&TYPES) {
            // Another thread may be half way through its import.
            if let Ok(class) = modules.get_item(framework.module()).and_then(|module| module.getattr(class))
                && own.is_subclass(known.get_or_init(py, || class.unbind()).bind(py))?
            {
                return Ok(Some(framework));
            }
        }
        Ok(None)
    }

    fn module(self) -> &'static str {
        ["torch", "cupy", "numpy"][self as usize]
    }

    /// The handle of its current stream on a device.
    pub fn current_stream(self, py: Python<'_>, device: u32) -> PyResult<usize> {
        static TORCH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        static CUPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        match self {
            Self::PyTorch => TORCH.import(py, "torch._C", "_cuda_getCurrentRawStream")?.call1((device,)),
            _ => CUPY.import(py, "cupy.cuda", "get_current_stream")?.call1((device,))?.getattr(intern!(py, "ptr")),
        }?
        .extract()
    }
}

impl<'py> Array<'py> {
    /// Unless it `needs_shape`, a contiguous one may be given as having one dimension, which is quicker to read.
    pub fn of(name: Name<'_>, object: &Bound<'py, PyAny>, needs_shape: bool) -> Result<Self> {
        let Some(framework) = Framework::of(object)? else {
            let found = object.get_type().name()?;
            return Err(name.wrong_type(format!("takes a PyTorch tensor, or a CuPy or NumPy array, and not `{found}`")));
        };
        match Self::read(framework, object, needs_shape) {
            Ok(Ok(array)) => Ok(array),
            Ok(Err(problem)) => Err(name.wrong_value(problem)),
            Err(error) => Err(name.wrong_type(format!("is no plain array in memory: {}", error.value(object.py())))),
        }
    }

    fn read(
        framework: Framework,
        object: &Bound<'py, PyAny>,
        needs_shape: bool,
    ) -> PyResult<std::result::Result<Self, String>> {
        let py = object.py();
        let dtype = Dtype::of(&object.getattr(intern!(py, "dtype"))?)?;
        let (place, address, is_read_only) = match framework {
            Framework::PyTorch => {
                let place = if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
                    Place::Gpu(framework, object.call_method0(intern!(py, "get_device"))?.extract()?)
                } else if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
                    Place::Host
                } else {
                    return Ok(Err(format!(
                        "is on the device {}, which is neither CUDA nor the CPU",
                        object.getattr("device")?
                    )));
                };
                if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
                    return Ok(Err("is negated lazily; call `resolve_neg()`".into()));
                }
                (place, object.call_method0(intern!(py, "data_ptr"))?.extract()?, false)
            }
            Framework::CuPy => {
                let data = object.getattr(intern!(py, "data"))?;
                let place = Place::Gpu(framework, data.getattr(intern!(py, "device_id"))?.extract()?);
                (place, data.getattr(intern!(py, "ptr"))?.extract()?, false)
            }
            Framework::NumPy => {
                let (address, is_read_only) = object.getattr("__array_interface__")?.get_item("data")?.extract()?;
                (Place::Host, address, is_read_only)
            }
        };
        let is_tensor = framework == Framework::PyTorch;
        let (shape, strides) = if is_tensor
            && !needs_shape
            && object.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
        {
            (smallvec![object.call_method0(intern!(py, "numel"))?.extract()?], smallvec![1])
        } else {
            let shape = dimensions(&object.getattr(intern!(py, "shape"))?)?;
            let (given, unit) = match is_tensor {
                true => (object.call_method0(intern!(py, "stride"))?, 1),
                false => (object.getattr(intern!(py, "strides"))?, dtype.bytes),
            };
            let in_elements = |(stride, &extent): (isize, &usize)| match extent > 1 && !shape.contains(&0) {
                true => usize::try_from(stride).ok().filter(|stride| stride.is_multiple_of(unit))?.checked_div(unit),
                false => Some(0),
            };
            let Some(strides) = dimensions(&given)?.into_iter().zip(&shape).map(in_elements).collect() else {
                return Ok(Err(format!(
                    "has the strides {given}, which go backwards or split its elements; pass a contiguous copy"
                )));
            };
            (shape, strides)
        };
        if address == 0 && !shape.contains(&0) {
            return Ok(Err(format!("is a `{}` with no memory of its own", object.get_type().name()?)));
        }
        Ok(Ok(Self { object: object.clone(), framework, place, address, dtype, shape, strides, is_read_only }))
    }

    /// The addresses from its first element to the end of its last.
    pub fn span(&self) -> Range<usize> {
        let last = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(extent, stride)| extent.saturating_sub(1) * stride)
            .sum::<usize>();
        self.address..self.address + if self.shape.contains(&0) { 0 } else { (last + 1) * self.dtype.bytes }
    }

    /// Whether its elements lie one after another, in the order of its shape.
    pub fn is_contiguous(&self) -> bool {
        let step = |len, (&extent, &stride): (&usize, &usize)| (extent == 1 || stride == len).then_some(len * extent);
        self.shape.contains(&0) || self.shape.iter().zip(&self.strides).rev().try_fold(1, step).is_some()
    }

    /// Its shape and its strides, as those of a batch of matrices.
    pub fn as_matrix(&self, name: Name<'_>) -> Result<([usize; 4], [usize; 4])> {
        let (mut shape, mut strides, count) = ([1; 4], [0; 4], self.shape.len());
        if !(2..=4).contains(&count) {
            return Err(
                name.wrong_value(format!("is a matrix or a batch of them, so it has 2 to 4 dimensions, not {count}"))
            );
        }
        shape[4 - count..].copy_from_slice(&self.shape);
        strides[4 - count..].copy_from_slice(&self.strides);
        // That of a dimension with one place is the caller's to choose, and a dense one suits the most kernels.
        for nth in (0..4).rev().filter(|&nth| shape[nth] == 1) {
            strides[nth] = if nth == 3 { 1 } else { strides[nth + 1] * shape[nth + 1] };
        }
        Ok((shape, strides))
    }

    pub fn dtype_name(&self) -> String {
        self.object.getattr("dtype").map_or_else(|error| error.to_string(), |dtype| dtype.to_string())
    }
}

impl Dtype {
    fn of(dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        static KNOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let known = KNOWN.get_or_init(dtype.py(), || PyDict::new(dtype.py()).unbind()).bind(dtype.py());
        if let Some(index) = known.get_item(dtype)? {
            let number = Number::ALL[index.extract::<usize>()?];
            return Ok(Self { number: Some(number), bytes: number.bytes(), is_record: false });
        }
        // One of the other byte order has no such name.
        let name = dtype.to_string();
        if let Some(index) = Number::ALL.iter().position(|number| number.names().1 == name.trim_start_matches("torch."))
        {
            return known.set_item(dtype, index).and_then(|()| Self::of(dtype));
        }
        let has_fields = dtype.getattr_opt("names")?.is_some_and(|names| !names.is_none());
        let is_record = has_fields && !dtype.getattr("hasobject")?.is_truthy()?;
        Ok(Self { number: None, bytes: dtype.getattr("itemsize")?.extract()?, is_record })
    }
}

fn dimensions<'py, T: FromPyObjectOwned<'py>>(tuple: &Bound<'py, PyAny>) -> PyResult<Dimensions<T>> {
    tuple.cast::<PyTuple>()?.iter().map(|number| number.extract().map_err(Into::into)).collect()
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("on the CPU"),
            Self::Gpu(framework, device) => write!(f, "{framework:?}'s, on cuda:{device}"),
        }
    }
}
