//! A launch with a set of pages beside a raw one, and scattered pages beside one contiguous copy.

pub mod support;

use std::collections::VecDeque;
use std::ffi::CString;
use std::ptr;
use std::time::{Duration, Instant};

use criterion::Criterion;
use cudarc::driver::result;
use support::{DriverStream, enter_context, group, print_paired_ratio, timed};
use tidegate::{Device, In, InPages, LaunchConfig, Out, PageSet, Result, WaitMode};

const PTX: &str = include_str!("../host/kernels.ptx");

/// Few enough that the driver's queue never fills, so that only the host's cost is timed.
const LAUNCHES: usize = 50;

fn elapsed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Before each launch, `changed` of the set's 4,096 pages leave, and as many join.
fn tidegate(device: &Device, changed: usize) -> Result<impl FnMut() -> Duration> {
    // SAFETY: these are the parameters of `gather`, which is safe Rust.
    let kernel = unsafe { device.load_module(PTX)?.kernel::<(InPages<u8>, In<u64>, Out<u8>)>("gather") }?;
    let (kernel, stream) = (kernel.with_simulated_body(|_, _| ()), device.stream()?);
    let (cache, numbers, mut out) = (stream.alloc::<u8>(8192 * 256)?, stream.alloc(0)?, stream.alloc(256)?);
    let (mut set, mut pages) = (PageSet::new(&stream, &cache, 256)?, cache.into_chunks(256)?);
    fastrand::shuffle(&mut pages);
    let mut joining = pages.drain(4096..).take(changed).collect::<Vec<_>>();
    let mut members = pages.iter().map(|page| set.number_of(page)).collect::<Result<VecDeque<_>>>()?;
    stream.update_pages(&mut set, pages, &[])?;
    let mut leaving = Vec::new();
    Ok(move || {
        let took = elapsed(|| {
            for _ in 0..LAUNCHES {
                leaving.splice(.., members.drain(..changed));
                members.extend(joining.iter().map(|page| set.number_of(page).unwrap()));
                joining = stream.update_pages(&mut set, std::mem::take(&mut joining), &leaving).unwrap();
                stream.launch(&kernel, LaunchConfig::new(1, 32), (&set, &numbers, &mut out)).unwrap();
            }
        });
        stream.synchronize().map(|()| took).unwrap()
    })
}

fn driver(device: &Device) -> impl FnMut() -> Duration {
    enter_context(device);
    let (stream, ptx) = (DriverStream::create(), CString::new(PTX).unwrap());
    // SAFETY: the PTX ends in NUL.
    let gather = unsafe {
        result::module::get_function(result::module::load_data(ptx.as_ptr().cast()).unwrap(), c"gather".into())
    };
    // With no numbers, it touches no memory.
    let (gather, words) = (gather.unwrap(), [[256u64; 3], [256; 3], [256; 3], [0; 3], [256; 3], [0; 3]]);
    move || {
        let mut parameters = words.each_ref().map(|words| ptr::from_ref(words).cast_mut().cast());
        // SAFETY: the parameters are those of `gather`.
        let mut launch =
            || unsafe { result::launch_kernel(gather, (1, 1, 1), (32, 1, 1), 0, stream.raw(), &mut parameters) };
        let took = elapsed(|| (0..LAUNCHES).for_each(|_| launch().unwrap()));
        stream.synchronize();
        took
    }
}

fn launches(criterion: &mut Criterion, device: &Device) {
    let mut group = group(criterion, device, "launch with 4,096 pages");
    for (name, changed) in [("none changed", 0), ("4 leave and 4 join", 4), ("8 leave and 8 join", 8)] {
        let mut ours = tidegate(device, changed).unwrap();
        timed(&mut group, name, LAUNCHES, &mut ours);
        if !device.id().is_simulated() {
            print_paired_ratio(&format!("{name}: tidegate over a raw launch"), &mut ours, driver(device));
        }
    }
}

/// From the call until the bytes are on the host, or on the device.
fn copies(criterion: &mut Criterion, device: &Device) {
    const PAGE: usize = 64 << 10;
    WaitMode::Spin.set_for_this_thread();
    let (mut group, stream) = (group(criterion, device, "1,000 pages of 64 KiB"), device.stream().unwrap());
    let mut pages = stream.alloc_zeroed::<u8>(4096 * PAGE).unwrap().into_chunks(PAGE).unwrap();
    fastrand::shuffle(&mut pages);
    let mut contiguous = stream.alloc_zeroed::<u8>(1000 * PAGE).unwrap();
    let [mut ours, mut theirs] = [(); 2].map(|()| device.alloc_pinned::<u8>(1000 * PAGE).unwrap());
    let finished =
        |queue: &mut dyn FnMut() -> Result<()>| elapsed(|| queue().and_then(|()| stream.synchronize()).unwrap());
    for to_host in [true, false] {
        let name = if to_host { "to pinned memory" } else { "from pinned memory" };
        let pages = &mut pages[..1000];
        let mut scattered =
            || finished(&mut || if to_host { stream.gather(pages, &mut ours) } else { stream.scatter(&ours, pages) });
        let mut whole = || {
            finished(&mut || {
                if to_host { stream.copy(&contiguous, &mut theirs) } else { stream.copy(&theirs, &mut contiguous) }
            })
        };
        timed(&mut group, &format!("scattered, {name}"), 1, &mut scattered);
        timed(&mut group, &format!("contiguous, {name}"), 1, &mut whole);
        if !device.id().is_simulated() {
            print_paired_ratio(&format!("{name}: scattered over contiguous"), scattered, whole);
        }
    }
}

fn main() {
    support::run(&[launches, copies]);
}
