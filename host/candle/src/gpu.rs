//! An operation on tensors of a GPU, on candle's own stream and memory.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda::CudaDType;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{CudaStorage, DType, Layout, Shape};
use tidegate::{Device, Kernels, Module, Result, Stream};
use typed_arena::Arena;

use crate::call::{Input, from_candle, with_type};
use crate::operation::Operation;

/// CUDA's handle of the per-thread default stream.
const PER_THREAD: usize = 2;

/// An operation's kernels, by their GPU's ordinal.
pub type Bound<K> = Mutex<BTreeMap<u32, Arc<K>>>;

pub fn apply<K>(operation: &Operation<K>, tensors: &[(&CudaStorage, &Layout)]) -> Result<(CudaStorage, Shape)> {
    let their_device = tensors[0].0.device();
    let theirs = their_device.cuda_stream();
    let device = Device::cuda(theirs.context().ordinal() as u32)?;
    let (stream, bound, output) = (adopted(&device, &theirs)?, bound(operation, &device)?, Arena::new());

    let shape = stream.with_cudarc(&theirs, |scope| {
        let mut inputs = Vec::new();
        for &(storage, layout) in tensors {
            let bytes =
                with_type!(storage.dtype(), T => scope.view(T::as_cuda_slice(storage).map_err(from_candle)?)?.cast())?;
            inputs.push(Input { dtype: storage.dtype(), layout, bytes });
        }
        let allocate = |dtype: DType, len: usize| {
            let storage = output.alloc(their_device.zeros_impl(&len.into(), dtype).map_err(from_candle)?);
            with_type!(dtype, T => scope.view_mut(T::as_cuda_slice_mut(storage).map_err(from_candle)?)?.cast())
        };
        operation.run(&bound, &stream, &inputs, &allocate)
    })?;
    Ok((output.into_vec().pop().expect("it has been made"), shape))
}

fn bound<K>(operation: &Operation<K>, device: &Device) -> Result<Arc<K>> {
    match operation.bound.lock().unwrap_or_else(PoisonError::into_inner).entry(device.id().ordinal()) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(place) => {
            Ok(place.insert(Arc::new((operation.bind)(&module(operation.kernels, device)?)?)).clone())
        }
    }
}

/// Unloading a module waits for the whole device, which would spoil any capture. So each is kept for good.
fn module(kernels: Kernels, device: &Device) -> Result<Module> {
    static KEPT: Mutex<Vec<(Kernels, Device, Module)>> = Mutex::new(Vec::new());
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    match kept.iter().find(|(known, on, _)| *known == kernels && on == device) {
        Some((.., module)) => Ok(module.clone()),
        None => device.load_kernels(kernels).inspect(|module| kept.push((kernels, device.clone(), module.clone()))),
    }
}

/// Adopting a stream and letting it go cost more than a launch, and cannot be done during a capture. So each is kept for good.
fn adopted(device: &Device, theirs: &Arc<CudaStream>) -> Result<Stream> {
    static KEPT: Mutex<BTreeMap<(u32, usize), Stream>> = Mutex::new(BTreeMap::new());
    let key @ (_, handle) = (device.id().ordinal(), theirs.cu_stream().addr());
    if handle == PER_THREAD {
        return device.per_thread_default_stream();
    }
    match KEPT.lock().unwrap_or_else(PoisonError::into_inner).entry(key) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(place) => Ok(place.insert(device.adopt_cudarc_stream(theirs)?).clone()),
    }
}
