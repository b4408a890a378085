//! Kernels that were written for rust-cuda.

use test_kernels::rust_cuda::{self as kernels, KERNELS};
use tidegate::{Device, KernelBug, LaunchConfig, Result, Simulation, SimulationOptions};

use crate::helpers::{assert_refused, on_module};
use crate::support::{on_device, with_deadline};

#[test]
fn slices_and_raw_pointers_are_passed_as_rust_cuda_passes_them() {
    on_module(KERNELS, |module, stream| {
        // SAFETY: the output is as long as the inputs.
        let add = unsafe { module.get_unchecked(kernels::add) }?;
        let (a, b, mut c) = (stream.upload(&[1.0, 2.0])?, stream.upload(&[-10.0, 20.0])?, stream.alloc(2)?);
        stream.launch(&add, LaunchConfig::for_elements(2), (&a, &b, &mut c))?;
        assert_eq!(stream.download(&c)?, [11.0, 22.0]);
        Ok(())
    });
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn the_ptx_launches_from_plain_cust() {
    use cust::prelude::*;

    /// As `kernels::Padded`.
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Padded(u8, u64);
    // SAFETY: it is plain data.
    unsafe impl cust::memory::DeviceCopy for Padded {}

    let run = || -> cust::error::CudaResult<()> {
        let (module, stream) = (Module::from_ptx(KERNELS.ptx(), &[])?, Stream::new(StreamFlags::NON_BLOCKING, None)?);
        let [a, b, c] =
            [[1f32, 2.0], [-10.0, 20.0], [0.0; 2]].map(|numbers| DeviceBuffer::from_slice(&numbers).unwrap());
        let wide = DeviceBuffer::from_slice(&[0f64])?;
        // SAFETY: the parameters are the kernels', and the buffers outlive the launches.
        unsafe {
            launch!(module.add<<<1, 32, 0, stream>>>(a.as_device_ptr(), a.len(), b.as_device_ptr(), b.len(), c.as_device_ptr()))?;
            launch!(module.take_struct<<<1, 1, 0, stream>>>(Padded(7, wide.as_device_ptr().as_raw())))?;
        }
        stream.synchronize()?;
        assert_eq!((c.as_host_vec()?, wide.as_host_vec()?), (vec![11.0, 22.0], vec![7.0]));
        Ok(())
    };
    // This call makes the device's context current.
    crate::support::on_gpu(move |device| device.free_memory().map(|_| run().unwrap()));
}

fn reverse(device: &Device, is_careful: bool) -> Result<Vec<u32>> {
    // SAFETY: each block has 64 threads, and each buffer an element for each. Tests expect the race without care.
    let (kernel, stream) =
        (unsafe { device.load_kernels(KERNELS)?.get_unchecked(kernels::reverse) }?, device.stream()?);
    let (x, mut out) = (stream.upload(&Vec::from_iter(0..192))?, stream.alloc(192)?);
    stream.launch(&kernel, LaunchConfig::new(3, 64), (&x, &mut out, is_careful))?;
    stream.download(&out)
}

#[test]
fn shared_statics_belong_to_a_block_and_can_be_passed_around() {
    on_device(|device| {
        assert!(reverse(&device, true)?.into_iter().eq((0..192).map(|i| i ^ 63)));
        let (module, stream) = (device.load_kernels(KERNELS)?, device.stream()?);
        // SAFETY: there is one block, an input for each of its threads, and five outputs.
        let histogram = unsafe { module.get_unchecked(kernels::histogram) }?;
        let (x, mut out) = (stream.upload(&[9, 1, 2, 3, 5, 6])?, stream.alloc(5)?);
        for (from_shared, expected) in [(true, [0, 6, 4, 2, 1]), (false, [9, 1, 2, 3, 0])] {
            stream.launch(&histogram, LaunchConfig::new(1, 6), (&x, &mut out, from_shared))?;
            assert_eq!(stream.download(&out)?, expected);
        }
        Ok(())
    });
}

#[test]
fn simulations_on_several_threads_keep_out_of_one_anothers_statics() {
    let rounds = || (0..50).all(|_| reverse(&Device::simulated().unwrap(), true).unwrap()[0] == 63);
    assert!(std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(rounds)).into_iter().all(|it| it.join().unwrap())));
}

#[test]
fn a_missing_barrier_between_uses_of_a_static_gives_poison_or_when_strict_a_report() {
    with_deadline(|| {
        assert!(reverse(&Device::simulated()?, false)?.contains(&u32::MAX));
        let error = reverse(&Simulation::new(SimulationOptions::new().strict(true))?.devices()[0], false).unwrap_err();
        let report = error.kernel_report().unwrap();
        assert!(report.bug == KernelBug::UnwrittenRead && report.problem.contains("shared memory"), "{report}");
        assert_eq!(report.threads.len(), 1);
        Ok(())
    });
}

fn sum_roots(device: &Device, shared_floats: usize) -> Result<Vec<f32>> {
    // SAFETY: there is an input for each thread. Tests expect too little shared memory to be caught.
    let (kernel, stream) =
        (unsafe { device.load_kernels(KERNELS)?.get_unchecked(kernels::sum_roots) }?, device.stream()?);
    let (x, mut total) = (stream.upload(&[9.0; 120])?, stream.alloc_zeroed(1)?);
    stream.launch(&kernel, LaunchConfig::new(3, 40).with_shared_memory(4 * shared_floats), (&x, &mut total))?;
    stream.download(&total)
}

#[test]
fn dynamic_shared_memory_floats_and_atomics_work_and_too_little_memory_is_reported() {
    on_device(|device| {
        assert_eq!(sum_roots(&device, 40)?, [360.0]);
        assert_refused(sum_roots(&Device::simulated()?, 39), "thread 39 of block ");
        Ok(())
    });
}

#[test]
fn each_warp_function_gives_what_ptx_defines() {
    on_module(KERNELS, |module, stream| {
        // SAFETY: there is one whole warp, and an output for each lane.
        let (kernel, mut out) = (unsafe { module.get_unchecked(kernels::warp_functions) }?, stream.alloc(32)?);
        stream.launch(&kernel, LaunchConfig::new(1, 32), (&mut out,))?;
        let expected = (0..32).map(|lane: u32| {
            let read = |is_read: bool, from: u32| if is_read { from + 100 } else { lane };
            let (up, down) = (read(lane % 8 >= 2, lane.wrapping_sub(2)), read(lane % 8 < 6, lane + 2));
            let (index, xor, half) =
                (read(true, lane / 8 * 8 + 1), read(lane & 8 != 0, lane ^ 8), 0xffff << (lane & 16));
            [1, index, up, down, xor, lane ^ 1, 7, 1, 496, -31i32 as u32, half, 1]
        });
        assert_eq!(stream.download(&out)?, Vec::from_iter(expected));
        Ok(())
    });
}
