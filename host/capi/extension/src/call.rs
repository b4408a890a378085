//! One call: the checks that take all its arrays, and running it where they are.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use smallvec::SmallVec;
use tidegate::__private::{check_health, stream_by_handle};
use tidegate::{Buffer, Device, DeviceAddress, RawStream, Simulation, SimulationOptions, Stream};

use crate::array::{Array, Framework, Place};
use crate::error::{Name, Result};

/// A GPU's allocations begin at multiples of this, and so do the simulated device's.
const ALIGNMENT: usize = 256;

/// By device and handle. They are never waited for, so it does not matter if a handle has gone to another stream.
static STREAMS: Mutex<BTreeMap<(u32, usize), &Stream>> = Mutex::new(BTreeMap::new());

thread_local! {
    static SIMULATION: RefCell<Settings> = const { RefCell::new((0, 1, false)) };
}

/// The seed, the multiprocessors, and whether it is strict.
type Settings = (u64, u32, bool);

pub struct Operand<'a, 'py> {
    pub name: Name<'a>,
    pub array: Array<'py>,
    pub is_written: bool,
    /// Whether it may have any strides.
    pub is_matrix: bool,
}

/// The bytes of each operand, in order.
pub type Buffers = SmallVec<[Buffer<u8>; 6]>;

/// Checks the operands, and returns where they all are.
pub fn place_of(function: &str, operands: &[Operand<'_, '_>]) -> Result<Place> {
    let Some(first) = operands.first() else {
        return Err(PyTypeError::new_err(format!(
            "`{function}` takes no array, so nothing tells which device to run it on"
        ))
        .into());
    };
    for (position, operand) in operands.iter().enumerate() {
        operand.check_beside(first)?;
        operands[..position].iter().try_for_each(|earlier| operand.check_apart_from(earlier))?;
    }
    Ok(first.array.place)
}

/// Has `work` queue itself on the operands, which have passed `place_of`. On the host, it also waits for that.
pub fn run(
    py: Python<'_>,
    operands: &[Operand<'_, '_>],
    work: impl FnOnce(&Stream, &mut Buffers) -> Result<()> + Send,
) -> Result<()> {
    let spans: SmallVec<[_; 6]> = operands.iter().map(|operand| (operand.array.span(), operand.is_written)).collect();
    match operands[0].array.place {
        Place::Gpu(framework, device) => {
            let stream = stream_of(device, framework.current_stream(py, device)?)?;
            // SAFETY: the call keeps the arrays alive until its work is queued, and their framework orders all that follows on
            // this stream after it. One that is written is apart from the others.
            let adopt = |(span, _): &(Range<usize>, _)| unsafe {
                stream.adopt_memory(DeviceAddress::new(span.start as u64), span.len(), ())
            };
            let mut buffers = spans.iter().map(adopt).collect::<tidegate::Result<_>>()?;
            py.detach(|| work(stream, &mut buffers))?;
        }
        Place::Host => {
            let stream = simulated_device()?.stream()?;
            // SAFETY: each span is an array's memory, which the call keeps alive.
            let before = Vec::from_iter(spans.iter().map(|(span, _)| unsafe { &*host_bytes(span) }.to_vec()));
            let after = py.detach(|| simulate(&stream, &spans, &before, work))?;
            for (((span, _), before), after) in spans.iter().zip(before).zip(after) {
                // Only what has changed, since another thread may have written what lies between a matrix's rows.
                for (offset, (_, after)) in
                    before.into_iter().zip(after).enumerate().filter(|(_, (old, new))| old != new)
                {
                    // SAFETY: as above, and it has been seen to be writable.
                    unsafe { host_bytes(span).cast::<u8>().add(offset).write(after) };
                }
            }
        }
    }
    operands.iter().try_for_each(Operand::note_write)
}

/// Returns what each span that is written holds afterwards.
fn simulate(
    stream: &Stream,
    spans: &[(Range<usize>, bool)],
    contents: &[Vec<u8>],
    work: impl FnOnce(&Stream, &mut Buffers) -> Result<()>,
) -> Result<Vec<Vec<u8>>> {
    // Each copy is aligned as its array is.
    let upload = |((span, _), bytes): (&(Range<usize>, _), &Vec<u8>)| {
        let offset = span.start % ALIGNMENT;
        let mut buffer = stream.alloc(offset + bytes.len())?.split_off(offset)?;
        stream.upload_into(bytes, &mut buffer).map(|()| buffer)
    };
    let mut buffers = spans.iter().zip(contents).map(upload).collect::<tidegate::Result<_>>()?;
    work(stream, &mut buffers)?;
    stream.synchronize()?;
    let download = |(buffer, &(_, is_written))| if is_written { stream.download(buffer) } else { Ok(Vec::new()) };
    Ok(buffers.iter().zip(spans).map(download).collect::<tidegate::Result<_>>()?)
}

fn host_bytes(span: &Range<usize>) -> *mut [u8] {
    let start = if span.is_empty() { ptr::dangling_mut() } else { ptr::with_exposed_provenance_mut(span.start) };
    ptr::slice_from_raw_parts_mut(start, span.len())
}

impl Operand<'_, '_> {
    fn check_beside(&self, first: &Self) -> Result<()> {
        let (Self { name, array, .. }, py) = (self, self.array.object.py());
        static IS_GRAD_ENABLED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let needs_gradient = array.framework == Framework::PyTorch
            && array.object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            && IS_GRAD_ENABLED.import(py, "torch", "is_grad_enabled")?.call0()?.is_truthy()?;
        Err(name.wrong_value(if array.place != first.array.place {
            format!("is {}, and `{}` is {}", array.place, first.name.parameter, first.array.place)
        } else if !self.is_matrix && !array.is_contiguous() {
            format!("must be contiguous, and has the shape {:?} with the strides {:?}", array.shape, array.strides)
        } else if self.is_written && array.is_read_only {
            "is written, and the array is read-only".into()
        } else if needs_gradient {
            "needs a gradient, which this call would lose; make it under `torch.no_grad()`, or in an operator that has a backward".into()
        } else {
            return Ok(());
        }))
    }

    fn check_apart_from(&self, other: &Self) -> Result<()> {
        let (ours, theirs) = (self.array.span(), other.array.span());
        if !(self.is_written || other.is_written) || ours.start.max(theirs.start) >= ours.end.min(theirs.end) {
            return Ok(());
        }
        let (written, other) = if self.is_written { (self, other) } else { (other, self) };
        Err(written.name.wrong_value(format!("is written, and overlaps `{}`", other.name.parameter)))
    }

    /// Lets autograd notice if it has saved the tensor for a backward pass.
    fn note_write(&self) -> Result<()> {
        static INCREMENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let tensor = &self.array.object;
        if self.is_written && self.array.framework == Framework::PyTorch {
            INCREMENT.import(tensor.py(), "torch._C", "_increment_version")?.call1(((tensor,),))?;
        }
        Ok(())
    }
}

/// A new one, since a bug that it finds ends it.
pub fn simulated_device() -> Result<Device> {
    let (seed, multiprocessors, is_strict) = SIMULATION.with_borrow(|settings| *settings);
    let options = SimulationOptions::new().seed(seed).multiprocessors(multiprocessors).strict(is_strict);
    Ok(Simulation::new(options)?.devices()[0].clone())
}

fn stream_of(ordinal: u32, handle: usize) -> Result<&'static Stream> {
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stream) = streams.get(&(ordinal, handle)) {
        return Ok(stream);
    }
    let device = gpu(ordinal)?;
    // SAFETY: it is given work only while it is a framework's current stream on this device, and on buffers of that one call.
    let stream = unsafe { stream_by_handle(&device, RawStream::from_ptr(ptr::without_provenance_mut(handle))) };
    Ok(streams.entry((ordinal, handle)).or_insert(Box::leak(Box::new(stream))))
}

pub fn gpu(ordinal: u32) -> Result<Device> {
    if cfg!(feature = "cuda") {
        return Ok(Device::cuda(ordinal)?);
    }
    let reason = "the package was built where there was no CUDA toolkit; install it again with one, or from a wheel that was built so";
    Err(tidegate::Error::unavailable(format!("cuda:{ordinal}"), reason).into())
}

/// Raises the fault of any GPU that has been used.
#[pyfunction]
pub fn check() -> Result<()> {
    let streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(streams.values().try_for_each(|stream| check_health(stream.device()))?)
}

/// If the stream is being captured, keeps `needed` alive as long as that graph.
#[pyfunction]
pub fn keep_if_captured(device: u32, stream: usize, needed: Py<PyAny>) -> Result<()> {
    keep_with_graph(stream_of(device, stream)?, needed)
}

pub fn keep_with_graph(stream: &Stream, needed: Py<PyAny>) -> Result<()> {
    /// It is dropped on a thread of ours. Left to itself, it would wait for the next call of the extension.
    struct Kept(Option<Py<PyAny>>);

    impl Drop for Kept {
        fn drop(&mut self) {
            Python::try_attach(|_| self.0 = None);
        }
    }

    Ok(tidegate::__private::keep_if_captured(stream, Kept(Some(needed)))?)
}

/// Sets the calling thread's simulations, and returns what they were.
#[pyfunction]
pub fn set_simulation(settings: Settings) -> Settings {
    SIMULATION.replace(settings)
}
