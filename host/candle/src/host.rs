//! An operation on tensors of the CPU, which are copied to a simulated device and back.

use std::cell::Cell;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Layout, Shape, WithDType};
use tidegate::{Buffer, Device, Result};
use typed_arena::Arena;

use crate::call::{Input, from_candle, with_type};
use crate::operation::Operation;

pub fn apply<K>(operation: &Operation<K>, tensors: &[(&CpuStorage, &Layout)]) -> Result<(CpuStorage, Shape)> {
    // A new one, since a bug that it finds ends it.
    let stream = Device::simulated()?.stream()?;
    let upload = |(storage, _): &(&CpuStorage, _)| with_type!(storage.dtype(), T => stream.upload(bytemuck::cast_slice::<T, u8>(storage.as_slice().map_err(from_candle)?)));
    let copies = tensors.iter().map(upload).collect::<Result<Vec<_>>>()?;
    let input = |(&(storage, layout), copy): (&(&CpuStorage, _), _)| {
        Ok(Input { dtype: storage.dtype(), layout, bytes: Buffer::view(copy, ..)? })
    };
    let inputs = tensors.iter().zip(&copies).map(input).collect::<Result<Vec<_>>>()?;

    let (output, dtype) = (Arena::new(), Cell::new(DType::U8));
    let allocate = |of: DType, len: usize| {
        dtype.set(of);
        output.alloc(stream.alloc_zeroed::<u8>(len * of.size_in_bytes())?).view_mut(..)
    };
    let bound = (operation.bind)(&stream.device().load_kernels(operation.kernels)?)?;
    let shape = operation.run(&bound, &stream, &inputs, &allocate)?;
    stream.synchronize()?;
    let output = output.into_vec().pop().expect("it has been made");
    with_type!(dtype.into_inner(), T => Ok((T::to_cpu_storage_owned(stream.download(&output.view(..)?.cast::<T>()?)?), shape)))
}
