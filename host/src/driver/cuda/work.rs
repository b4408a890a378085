//! CUDA's modules, launches and copies.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use cust::sys::{CUfunction, CUjit_option, CUmodule};
use tidegate_device::__private::{Geometry, PanicRecord};

use super::device::{Cuda, attribute};
use super::ffi::{self, Status};
use super::scope::{Scope, call};
use super::{attributes, panics};
use crate::driver::handles::RawFunctions;
use crate::driver::{DriverCall, Function, Launch, Location, Origin, RawModule, RawStream, WorkCalls};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;

const LOG_BYTES: usize = 16 << 10;

impl WorkCalls for Cuda {
    fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        // The driver wants PTX to end in NUL, and a binary to be aligned.
        let mut padded = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut padded)[..image.len()].copy_from_slice(image);
        let mut log = vec![0u8; LOG_BYTES];
        let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(LOG_BYTES - 1)];

        let (probe, text) = (self.probe()?, str::from_utf8(image).unwrap_or_default());
        let (scope, mut module) = (self.enter(DriverCall::Load)?, ptr::null_mut());
        // SAFETY: the pointers are to locals, and the log is as long as its option says.
        let loaded = unsafe {
            call!(
                scope,
                cuModuleLoadDataEx(&mut module, padded.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
            )
        };
        if let Err(Error::Driver { message, code, .. }) = &loaded
            && *code != Error::OUT_OF_MEMORY
        {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            return Err(Error::BadModule { log: format!("{message} (code {code})\n{log}").trim_end().into() });
        }
        loaded?;
        // SAFETY: the module is new, and the probe is never destroyed.
        unsafe { self.connect_panics(&scope, module, probe).inspect_err(|_| _ = ffi::cuModuleUnload(module)) }?;
        if text.contains("vprintf") {
            self.may_print.store(true, Ordering::SeqCst);
        }
        Ok(RawModule(module as usize))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        let scope = self.enter(DriverCall::Other)?;
        // SAFETY: the caller gives a live module whose launches have finished.
        unsafe { call!(scope, cuModuleUnload(module.0 as _)) }
    }

    unsafe fn load_function(
        &self,
        module: RawModule,
        name: &str,
        call_bytes: Option<usize>,
    ) -> Result<Option<Function>> {
        let scope = self.enter(DriverCall::Load)?;
        // SAFETY: the caller gives a live module.
        let load = |symbol: &str| unsafe { self.load_entry(&scope, module, symbol) };
        let Some(mut function) = load(name)? else { return Ok(None) };
        // `tidegate-build` makes such a copy where it would be quicker.
        let copy = load(&format!("{name}$along_x"))?;
        if let Some(copy) = copy.filter(|copy| copy.max_block_threads >= function.max_block_threads) {
            function.raw.along_x = copy.raw.any;
        }
        // SAFETY: both copies are of the live module.
        call_bytes.map_or(Ok(()), |bytes| unsafe { grow_stacks(&scope, function.raw, bytes) })?;
        Ok(Some(function))
    }

    unsafe fn blocks_per_multiprocessor(&self, function: &Function, threads: u32, shared_memory: usize) -> Result<u32> {
        let scope = self.enter(DriverCall::Other)?;
        if attribute(self.device, ffi::DEVICE_COOPERATIVE_LAUNCH) == 0 {
            return Err(Error::unavailable("a cooperative launch", "the driver has none for this card"));
        }
        let blocks_of = |copy: usize| {
            let (mut blocks, copy, threads) = (0, copy as _, threads.cast_signed());
            // SAFETY: the caller gives a live function, and the pointer is to a local.
            unsafe {
                call!(scope, cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, copy, threads, shared_memory))
            }
            .map(|()| blocks.cast_unsigned())
        };
        // The grid's shape picks the copy, and either may have more registers.
        Ok(blocks_of(function.raw.any)?.min(blocks_of(function.raw.along_x)?))
    }

    fn encode_tensor_map(&self, geometry: &Geometry) -> Result<[u64; 16]> {
        let encode = ffi::TENSOR_MAP_ENCODE_TILED
            .ok_or_else(|| Error::unavailable("a tensor map", "it needs a driver for CUDA 12"))?;
        // The driver lists the columns first, and takes their stride from the type. Those for 1, 2 and 4 plain bytes are 0, 1 and 2.
        let Geometry { address, extents, strides: [outer, inner, row, element_bytes], box_rows, .. } = *geometry;
        let (extents, strides) = ([3, 2, 1, 0].map(|nth| u64::from(extents[nth])), [row, inner, outer]);
        let (kind, sides, steps) = (element_bytes.ilog2(), [128 / element_bytes as u32, box_rows, 1, 1], [1; 4]);
        let (swizzle, promotion, [no_interleave, zeros_outside]) =
            (ffi::TENSOR_MAP_SWIZZLE_128B, ffi::TENSOR_MAP_L2_PROMOTION_128B, [0; 2]);
        let (scope, mut map) = (self.enter(DriverCall::Other)?, ffi::TensorMap([0; 16]));
        let (extents, strides, sides, steps) = (extents.as_ptr(), strides.as_ptr(), sides.as_ptr(), steps.as_ptr());
        // SAFETY: the pointers are to locals, which are as long as four dimensions need.
        let status = unsafe {
            encode(
                &mut map,
                kind,
                4,
                address,
                extents,
                strides,
                sides,
                steps,
                no_interleave,
                swizzle,
                promotion,
                zeros_outside,
            )
        };
        scope.check("cuTensorMapEncodeTiled", status).map(|()| map.0)
    }

    unsafe fn launch(&self, origin: Origin, launch: &Launch<'_>) -> Result<()> {
        let scope = self.enter(DriverCall::Launch)?;
        if launch.overlaps || launch.config.cluster_blocks() > 1 || launch.config.is_cooperative() {
            // SAFETY: the caller vouches for the kernel, and for its overlapping.
            return unsafe { attributes::launch(&scope, origin, code_for(launch), launch) };
        }
        let ([gx, gy, gz], [bx, by, bz]) = (launch.config.grid(), launch.config.block());
        let (function, stream) = (code_for(launch), origin.raw.0 as _);
        let (shared, parameters) = (launch.config.shared_memory() as u32, launch.parameters.as_ptr() as _);
        // SAFETY: the caller vouches for the kernel and its parameters, which the driver only reads.
        unsafe {
            call!(scope, cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, ptr::null_mut()))
        }
    }

    unsafe fn copy(&self, origin: Origin, from: Location, to: Location, bytes: usize) -> Result<()> {
        let scope = self.enter(DriverCall::Copy)?;
        let (source, target, stream) = (from.address.get(), to.address.get(), origin.raw.0 as _);
        if from.place.on_host || to.place.on_host || from.place == to.place {
            // SAFETY: the caller vouches for both ends.
            return unsafe { call!(scope, cuMemcpyAsync(target, source, bytes, stream)) };
        }
        // This goes directly if the ends are open to each other, and otherwise through the host.
        let context = |end: Location| self.platform.context_of(end.place.device).0;
        // SAFETY: the caller vouches for both ends, and primary contexts are never released.
        unsafe { call!(scope, cuMemcpyPeerAsync(target, context(to), source, context(from), bytes, stream)) }
    }

    unsafe fn write_words(&self, origin: Origin, words: &[(DeviceAddress, u32)]) -> Result<()> {
        let write = ffi::STREAM_BATCH_MEM_OP
            .ok_or_else(|| Error::unavailable("a set of pages", "it needs a driver for CUDA 11.7"))?;
        let scope = self.enter(DriverCall::Copy)?;
        words.chunks(ffi::STREAM_BATCH_LIMIT).try_for_each(|words| {
            let describe = |&(address, value): &(DeviceAddress, u32)| ffi::WriteWord {
                operation: ffi::STREAM_MEM_OP_WRITE_VALUE_32,
                address: address.get(),
                value: value.into(),
                flags: 0,
                reserved: [0; 2],
            };
            let mut batch: Vec<_> = words.iter().map(describe).collect();
            // SAFETY: the caller vouches for the words, and the batch is as long as it is said to be.
            scope.check("cuStreamBatchMemOp", unsafe {
                write(origin.raw.0 as _, batch.len() as u32, batch.as_mut_ptr(), 0)
            })
        })
    }
}

impl Cuda {
    /// Tells a module where the record is, if it can panic.
    ///
    /// # Safety
    /// The module and the stream must be alive, and no kernel of the module launched.
    unsafe fn connect_panics(&self, scope: &Scope, module: CUmodule, stream: RawStream) -> Result<()> {
        let Some(record) = panics::record_of(self.info.id).map(|record| record.device.get()) else { return Ok(()) };
        let (name, stream, mut variable, mut bytes) = (PanicRecord::VARIABLE.as_ptr(), stream.0 as _, 0, 0);
        // SAFETY: the pointers are to locals, which outlive the copy, and the variable is of their size.
        unsafe {
            let found = call!(scope, cuModuleGetGlobal_v2(&mut variable, &mut bytes, module, name) unless NOT_FOUND)?;
            if found.is_some() && bytes == size_of_val(&record) {
                call!(scope, cuMemcpyHtoDAsync_v2(variable, ptr::from_ref(&record).cast(), bytes, stream))?;
                call!(scope, cuStreamSynchronize(stream))?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The module must be alive.
    unsafe fn load_entry(&self, scope: &Scope, module: RawModule, name: &str) -> Result<Option<Function>> {
        let Ok(symbol) = CString::new(name) else { return Ok(None) };
        let (mut function, mut threads, mut fixed_shared) = (ptr::null_mut(), 0, 0);
        // SAFETY: the caller gives a live module, the function is from it, and the pointers are to locals.
        unsafe {
            if call!(scope, cuModuleGetFunction(&mut function, module.0 as _, symbol.as_ptr()) unless NOT_FOUND)?
                .is_none()
            {
                return Ok(None);
            }
            call!(scope, cuFuncGetAttribute(&mut threads, ffi::FUNCTION_MAX_THREADS_PER_BLOCK, function))?;
            call!(scope, cuFuncGetAttribute(&mut fixed_shared, ffi::FUNCTION_SHARED_SIZE_BYTES, function))?;
            // More than 48 KiB must be asked for. Asking now costs a launch that uses less nothing.
            let shared = attribute(self.device, ffi::DEVICE_MAX_SHARED_MEMORY_OPTIN) - fixed_shared;
            call!(scope, cuFuncSetAttribute(function, ffi::FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared))?;
            let [has_clusters, can_overlap] = attributes::abilities(scope, function)?;
            Ok(Some(Function {
                raw: RawFunctions { any: function as usize, along_x: function as usize },
                name: name.into(),
                parameter_sizes: parameter_sizes(function),
                max_block_threads: threads as u32,
                max_shared_memory: shared as usize,
                can_overlap,
                has_clusters,
            }))
        }
    }
}

/// The copy of the kernel that suits the launch's shape.
#[inline(always)]
pub(super) fn code_for(launch: &Launch<'_>) -> CUfunction {
    let ([_, gy, gz], [_, by, bz]) = (launch.config.grid(), launch.config.block());
    let RawFunctions { any, along_x } = launch.function.raw;
    (if gy | gz | by | bz == 1 { along_x } else { any }) as _
}

/// Makes every thread's stack hold the kernel's own frame and `call_bytes` more. The driver sets that much aside for each thread
/// that can be resident.
///
/// # Safety
/// The functions must be alive.
unsafe fn grow_stacks(scope: &Scope, RawFunctions { any, along_x }: RawFunctions, call_bytes: usize) -> Result<()> {
    // Or a smaller size could be set after a larger.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_alone, mut limit, mut frames) = (ONE_AT_A_TIME.lock(), 0, [0; 2]);
    // SAFETY: the caller gives live functions, and the pointers are to locals.
    unsafe {
        for (frame, function) in frames.iter_mut().zip([any, along_x]) {
            call!(scope, cuFuncGetAttribute(frame, ffi::FUNCTION_LOCAL_SIZE_BYTES, function as _))?;
        }
        let bytes = frames[0].max(frames[1]) as usize + call_bytes;
        call!(scope, cuCtxGetLimit(&mut limit, ffi::LIMIT_STACK_SIZE))?;
        if limit < bytes { call!(scope, cuCtxSetLimit(ffi::LIMIT_STACK_SIZE, bytes)) } else { Ok(()) }
    }
}

unsafe fn parameter_sizes(function: CUfunction) -> Option<Vec<usize>> {
    let describe = (*ffi::FUNC_GET_PARAM_INFO)?;
    // The driver has no count: it refuses the first index past the end.
    let size_of_parameter = |index| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the caller gives a live function, and the pointers are to locals.
        (unsafe { describe(function, index, &mut offset, &mut size) } == Status::SUCCESS).then_some(size)
    };
    Some((0..).map_while(size_of_parameter).collect())
}
