//! What the benchmarks share. `TIDEGATE_DEVICE` picks the device. Peers run only on a GPU.

pub mod cusparse;
pub mod workloads;

use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUstream};
use tidegate::{Device, Result, Stream};

/// A group of benchmarks of one workload.
pub type Group<'a> = BenchmarkGroup<'a, WallTime>;

/// Runs each of `benches` on the chosen device.
pub fn run(benches: &[fn(&mut Criterion, &Device)]) {
    let device = Device::from_env().unwrap_or_else(|error| panic!("{error}"));
    let caveat = if device.id().is_simulated() { ": these are the host's costs with a simulated driver" } else { "" };
    eprintln!("{device}{caveat}");
    let quick =
        Criterion::default().warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(400));
    let mut criterion = quick.sample_size(10).nresamples(2000).without_plots().configure_from_args();
    for bench in benches {
        bench(&mut criterion, &device);
        device.synchronize().and_then(|()| device.trim()).unwrap();
    }
}

/// A group whose name says when its device is simulated.
pub fn group<'a>(criterion: &'a mut Criterion, device: &Device, name: &str) -> Group<'a> {
    let mut group =
        criterion.benchmark_group(if device.id().is_simulated() { format!("{name} (simulated)") } else { name.into() });
    group.sampling_mode(SamplingMode::Flat);
    group
}

/// Adds a benchmark whose `pass` times itself, and reports the time for each of its `operations`.
pub fn timed(group: &mut Group<'_>, name: &str, operations: usize, mut pass: impl FnMut() -> Duration) {
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|passes| (0..passes).map(|_| pass()).sum::<Duration>() / operations as u32);
    });
}

/// The time between two events around the work that `queue` puts on `stream`.
pub fn time_on_device(stream: &Stream, mut queue: impl FnMut() -> Result<()>) -> Duration {
    let mut pass = || {
        // The GPU is kept busy while the host queues, so that no gap is timed.
        stream.sleep(Duration::from_micros(200))?;
        let start = stream.record_timed_event()?;
        queue()?;
        let end = stream.record_timed_event()?;
        end.synchronize().and_then(|()| end.elapsed_since(&start))
    };
    pass().unwrap()
}

/// Prints the median ratio of passes taken in turn. The driver's own time drifts by a tenth from one
/// benchmark to the next, which would hide a difference of a few percent.
pub fn print_paired_ratio(name: &str, mut ours: impl FnMut() -> Duration, mut theirs: impl FnMut() -> Duration) {
    let mut ratios: Vec<_> = (0..301).map(|_| ours().div_duration_f64(theirs())).collect();
    ratios.sort_by(f64::total_cmp);
    println!("{name}: {:.3}", ratios[ratios.len() / 2]);
}

/// The time on one of the system's clocks.
pub fn clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Makes the device's context current on this thread, for peers that call the driver themselves.
pub fn enter_context(device: &Device) {
    // Making one binds it to the thread.
    std::mem::forget(CudaContext::new(device.id().ordinal() as usize).unwrap());
}

/// A non-blocking stream of the driver's own.
#[derive(Debug)]
pub struct DriverStream(usize);

impl DriverStream {
    /// The thread must have a context.
    pub fn create() -> Self {
        let mut stream = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32) }
            .result()
            .unwrap();
        Self(stream as usize)
    }

    /// The handle.
    pub fn raw(&self) -> CUstream {
        self.0 as _
    }

    /// Blocks until its work has finished.
    pub fn synchronize(&self) {
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.raw()) }.result().unwrap();
    }

    /// Orders its later work after `event`.
    pub fn wait(&self, event: &DriverEvent) {
        // SAFETY: both are alive.
        unsafe { sys::cuStreamWaitEvent(self.raw(), event.raw(), 0) }.result().unwrap();
    }
}

impl Drop for DriverStream {
    fn drop(&mut self) {
        // SAFETY: the stream is this value's.
        unsafe { sys::cuStreamDestroy_v2(self.raw()) }.result().unwrap();
    }
}

/// An untimed event of the driver's own.
#[derive(Debug)]
pub struct DriverEvent(usize);

impl DriverEvent {
    /// The thread must have a context. A thread that waits for a `blocking` event sleeps.
    pub fn create(blocking: bool) -> Self {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            | if blocking { CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 } else { 0 };
        let mut event = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuEventCreate(&mut event, flags) }.result().unwrap();
        Self(event as usize)
    }

    fn raw(&self) -> CUevent {
        self.0 as _
    }

    /// # Safety
    /// `stream` must be alive.
    pub unsafe fn record(&self, stream: CUstream) {
        // SAFETY: the event is alive, and the caller vouches for the stream.
        unsafe { sys::cuEventRecord(self.raw(), stream) }.result().unwrap();
    }

    /// Blocks until it has finished.
    pub fn synchronize(&self) {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.raw()) }.result().unwrap();
    }
}

impl Drop for DriverEvent {
    fn drop(&mut self) {
        // SAFETY: the event is this value's.
        unsafe { sys::cuEventDestroy_v2(self.raw()) }.result().unwrap();
    }
}
