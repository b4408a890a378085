//! Replaying a graph, beside the driver's own capture of the same launches on one stream.

pub mod support;

use std::ffi::CString;
use std::ptr;
use std::time::{Duration, Instant};

use criterion::Criterion;
use cudarc::driver::{result, sys};
use support::{DriverStream, enter_context, group, print_paired_ratio, timed};
use tidegate::{Device, In, LaunchConfig, Out, WaitMode};

const PTX: &str = include_str!("../host/kernels.ptx");
const BYTES: usize = 256;

/// Launches of a tiny kernel, in chains that are captured in turn. Each copies its chain's last buffer to a new one.
#[derive(Clone, Copy)]
struct Shape {
    launches: usize,
    chains: usize,
}

/// How long a replay took until the call returned, and until its work had finished.
type Times = [Duration; 2];

fn times(replay: impl FnOnce(), finish: impl FnOnce()) -> Times {
    let start = Instant::now();
    replay();
    let queued = start.elapsed();
    finish();
    [queued, start.elapsed()]
}

fn tidegate(device: &Device, Shape { launches, chains }: Shape) -> tidegate::Result<impl Fn() -> Times> {
    // SAFETY: these are the parameters of `copy`, which stays within both lengths.
    let copy = unsafe { device.load_module(PTX)?.kernel::<(In<u8>, Out<u8>)>("copy") }?;
    let (copy, stream) = (copy.with_simulated_body(|_, (from, to)| to.copy_from_slice(from)), device.stream()?);
    let mut buffers = (0..launches + chains).map(|_| stream.alloc_zeroed(BYTES)).collect::<Result<Vec<_>, _>>()?;
    let (graph, ()) = stream.capture(|stream| {
        (0..launches).try_for_each(|number| {
            let [from, to] = buffers.get_disjoint_mut([number, number + chains]).unwrap();
            stream.launch(&copy, LaunchConfig::new(1, 32), (&*from, to))
        })
    })?;
    Ok(move || {
        let _alive = &buffers;
        times(|| stream.replay(&graph).unwrap(), || stream.synchronize().unwrap())
    })
}

fn driver(device: &Device, Shape { launches, chains }: Shape) -> impl Fn() -> Times {
    enter_context(device);
    let (stream, ptx) = (DriverStream::create(), CString::new(PTX).unwrap());
    let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the PTX ends in NUL, the parameters are those of `copy`, and the memory is never freed.
    unsafe {
        let copy =
            result::module::get_function(result::module::load_data(ptx.as_ptr().cast()).unwrap(), c"copy".into());
        let (copy, base) = (copy.unwrap(), result::malloc_sync((launches + chains) * BYTES).unwrap());
        result::stream::begin_capture(stream.raw(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        for number in 0..launches {
            let [from, to] = [number, number + chains].map(|buffer| base + (buffer * BYTES) as u64);
            let words = [from, BYTES as u64, to, BYTES as u64];
            let mut parameters = words.each_ref().map(|word| ptr::from_ref(word).cast_mut().cast());
            result::launch_kernel(copy, (1, 1, 1), (32, 1, 1), 0, stream.raw(), &mut parameters).unwrap();
        }
        sys::cuStreamEndCapture(stream.raw(), &mut graph).result().unwrap();
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
    }
    // SAFETY: the executable is never destroyed.
    move || times(|| unsafe { sys::cuGraphLaunch(executable, stream.raw()) }.result().unwrap(), || stream.synchronize())
}

fn replays(criterion: &mut Criterion, device: &Device) {
    // The driver's wait spins too.
    WaitMode::Spin.set_for_this_thread();
    let (queued, finished) = (0, 1);
    for (name, launches, chains, until) in [
        ("200 launches in one chain", 200, 1, finished),
        ("200 launches in four chains", 200, 4, finished),
        ("1,000 independent launches", 1000, 1000, finished),
        ("the call, for 1,000 buffers in one chain", 999, 1, queued),
        ("the call, for 1,000 independent launches", 1000, 1000, queued),
    ] {
        let (mut group, shape) = (group(criterion, device, name), Shape { launches, chains });
        let ours = tidegate(device, shape).unwrap();
        timed(&mut group, "tidegate", 1, || ours()[until]);
        if !device.id().is_simulated() {
            let theirs = driver(device, shape);
            timed(&mut group, "driver", 1, || theirs()[until]);
            print_paired_ratio(&format!("{name}: tidegate over driver"), || ours()[until], || theirs()[until]);
        }
    }
}

fn main() {
    support::run(&[replays]);
}
