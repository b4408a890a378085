//! Getting memory onto the device: uploads beside the driver's own, and the first use of most of a card.

pub mod support;

use std::time::{Duration, Instant};

use criterion::Criterion;
use cudarc::driver::{result, sys};
use support::{enter_context, group, timed};
use tidegate::{Device, WaitMode};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// The driver spins while it waits, so the first mode is like for like.
fn uploads(criterion: &mut Criterion, device: &Device) {
    for mode in [WaitMode::Spin, WaitMode::default()] {
        mode.set_for_this_thread();
        time_uploads(criterion, device, mode);
    }
}

/// From ordinary memory, until the bytes are on the device.
fn time_uploads(criterion: &mut Criterion, device: &Device, mode: WaitMode) {
    let stream = device.stream().unwrap();
    for mebibytes in [1, 2, 4, 16, 64, 1024] {
        let (elements, name) = (vec![1u8; mebibytes * MIB], format!("upload of {mebibytes} MiB, {mode:?}"));
        let mut target = stream.alloc::<u8>(elements.len()).unwrap();
        let address = target.address().get();
        let mut ours =
            || time(|| stream.upload_into(&elements, &mut target).and_then(|()| stream.synchronize()).unwrap());
        if device.id().is_simulated() {
            timed(&mut group(criterion, device, &name), "tidegate", 1, ours);
            continue;
        }
        enter_context(device);
        let theirs = || {
            // SAFETY: the target is that long, and idle. The driver may return before the last bytes have landed.
            time(|| unsafe {
                result::memcpy_htod_sync(address, &elements).unwrap();
                sys::cuStreamSynchronize(std::ptr::null_mut()).result().unwrap();
            })
        };
        let pairs: Vec<_> =
            (0..(1024 / mebibytes).clamp(5, 301)).map(|_| [ours(), theirs()].map(|time| time.as_secs_f64())).collect();
        let median = |figure: fn(&[f64; 2]) -> f64| {
            let mut figures: Vec<_> = pairs.iter().map(figure).collect();
            figures.sort_by(f64::total_cmp);
            figures[figures.len() / 2]
        };
        let (ours, theirs, speed_up) =
            (median(|pair| pair[0] * 1e6), median(|pair| pair[1] * 1e6), median(|pair| pair[1] / pair[0]));
        println!("{name}: {ours:.0} µs, cuMemcpyHtoD {theirs:.0} µs, speed-up {speed_up:.2}");
    }
}

fn most_of_a_card(_: &mut Criterion, device: &Device) {
    let (stream, bytes) = (device.stream().unwrap(), (70 * GIB).min(device.free_memory().unwrap() / GIB * GIB));
    let alloc = || time(|| drop(stream.alloc::<u8>(bytes).unwrap()));
    let (cold, warm, trim) = (alloc(), alloc(), time(|| _ = device.trim().unwrap()));
    println!("{} GiB: {cold:.2?} cold, {warm:.2?} warm, {trim:.2?} to trim", bytes / GIB);
}

/// By a page at a time, and then within a page.
fn growing(_: &mut Criterion, device: &Device) {
    let (pages, page, steps) = (2048, 2 << 20, 100_000);
    let mut buffer = device.stream().unwrap().alloc_growable::<u8>(pages * page).unwrap();
    let longer = time(|| (1..=pages).for_each(|count| buffer.resize(count * page).unwrap())) / pages as u32;
    let shorter = time(|| buffer.resize(1).unwrap());
    device.synchronize().unwrap();
    let within = time(|| (1..=steps).for_each(|len| buffer.resize(len).unwrap())) / steps as u32;
    println!("growing: {longer:.1?} for each new page, {within:.0?} within one; cutting off 4 GiB {shorter:.1?}");
}

fn main() {
    support::run(&[uploads, most_of_a_card, growing]);
}
