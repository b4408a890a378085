//! One warm pass of each hot path, for `scripts/profile` to count. It prints each pass's name and how
//! many operations it had. Its arguments are the path of `libtidegate_capi.so`, and perhaps a part of the
//! names that are wanted.

#[path = "../support/workloads.rs"]
mod workloads;

use std::env;
use std::ffi::{c_int, c_void};

use libloading::Library;
use tidegate::{Device, HostAccessibleAllocator, In, LaunchConfig, Out, PageSet, Stream};
use workloads::{Step, TRACES};

const MIB: usize = 1 << 20;
const WARM_UPS: usize = 2;
const REPEATS: usize = 10_000;

/// Callgrind counts only what happens inside this function.
#[inline(never)]
#[unsafe(no_mangle)]
fn counted(pass: &mut dyn FnMut()) {
    pass();
}

fn profile(name: &str, operations: usize, mut pass: impl FnMut()) {
    if env::args().nth(2).is_none_or(|wanted| name.contains(&wanted)) {
        (0..WARM_UPS).for_each(|_| pass());
        counted(&mut pass);
        println!("{name}\t{operations}");
    }
}

fn play<B>(device: &Device, name: &str, steps: &[Step], alloc: impl Fn(&Stream, usize) -> B, free: impl Fn(B)) {
    let most = |field: fn(&Step) -> u32| steps.iter().map(field).max().unwrap();
    let streams: Vec<_> = (0..=most(|step| step.stream)).map(|_| device.stream().unwrap()).collect();
    let mut slots: Vec<_> = (0..=most(|step| step.slot)).map(|_| None).collect();
    profile(name, steps.len() / 2, || {
        for step in steps {
            let slot = &mut slots[step.slot as usize];
            match step.bytes {
                Some(bytes) => *slot = Some(alloc(&streams[step.stream as usize], bytes)),
                None => free(slot.take().unwrap()),
            }
        }
    });
}

fn allocations(device: &Device, library: &Library) {
    type Alloc = unsafe extern "C" fn(usize, c_int, *mut c_void) -> *mut c_void;
    type Free = extern "C" fn(*mut c_void, usize, c_int, *mut c_void);
    // SAFETY: these are the signatures in `tidegate.h`.
    let (c_alloc, c_free) =
        unsafe { (*library.get::<Alloc>("tidegate_alloc").unwrap(), *library.get::<Free>("tidegate_free").unwrap()) };
    type Promise = extern "C" fn(c_int, *mut c_void) -> i32;
    // SAFETY: likewise.
    let [vouch, withdraw] = ["tidegate_vouch_for_stream", "tidegate_withdraw_stream"]
        .map(|name| *unsafe { library.get::<Promise>(name) }.unwrap());
    let handle = device.stream().unwrap();
    let raw = handle.expose_raw().as_ptr();

    let churn = |live, streams| workloads::churn(live, 50_000, 16 * MIB, streams, 1);
    let synthetic = [
        ("same size", workloads::same_size(REPEATS)),
        ("1000 live", churn(1_000, 1)),
        ("10000 live", churn(10_000, 1)),
        ("4 streams", churn(1_000, 4)),
        ("40 streams", churn(1_000, 40)),
    ];
    for (name, steps) in synthetic.into_iter().chain(TRACES.map(|name| (name, workloads::trace(name)))) {
        play(device, name, &steps, |stream, bytes| stream.alloc::<u8>(bytes).unwrap(), drop);
        device.synchronize().and_then(|()| device.trim()).unwrap();
        if steps.iter().all(|step| step.stream == 0) {
            // SAFETY: the stream is alive.
            let alloc = |_: &Stream, bytes| (unsafe { c_alloc(bytes, 0, raw) }, bytes);
            play(device, &format!("{name}, from C"), &steps, alloc, |(block, bytes)| c_free(block, bytes, 0, raw));
            assert_eq!(vouch(0, raw), 0);
            play(device, &format!("{name}, vouched"), &steps, alloc, |(block, bytes)| c_free(block, bytes, 0, raw));
            assert_eq!(withdraw(0, raw), 0);
        }
    }
}

/// The idle driver's work has always finished, but tidegate learns that only by asking.
fn in_flight(device: &Device) {
    let [writer, reader] = [(); 2].map(|()| device.stream().unwrap());
    let steps = workloads::churn(1, REPEATS, 4 * MIB, 1, 1);
    _ = (writer.expose_raw(), reader.expose_raw());
    // As much as is in flight, when the GPU is a hundred blocks behind.
    drop([MIB; 40].map(|bytes| writer.alloc::<u8>(bytes).unwrap()));
    drop(writer.alloc::<u8>(80 * MIB));
    profile("freed on two streams", REPEATS, || {
        for bytes in steps.iter().filter_map(|step| step.bytes) {
            writer.alloc::<u8>(bytes).and_then(|buffer| buffer.record_stream(&reader)).unwrap();
        }
    });
}

fn host_accessible(device: &Device) {
    let allocator = HostAccessibleAllocator::new(device).unwrap();
    profile("host-accessible block", REPEATS, || (0..REPEATS).for_each(|_| drop(allocator.alloc::<u8>(1024).unwrap())));
}

fn launches(device: &Device) {
    let streams = [(); 2].map(|()| device.stream().unwrap());
    let mut buffer = streams[0].alloc::<u8>(256).unwrap();
    for (name, count) in [("launch on one stream", 1), ("launch on two streams in turn", 2)] {
        profile(name, REPEATS, || {
            streams[..count].iter().cycle().take(REPEATS).for_each(|stream| stream.fill(&mut buffer, 1).unwrap());
        });
    }

    type Wide = (In<u8>, In<u8>, In<u8>, Out<u8>, u32, u32, u32, f32);
    // SAFETY: the driver runs nothing.
    let kernel = unsafe { device.load_module(".version 8.0 .entry wide(").unwrap().kernel::<Wide>("wide") }.unwrap();
    let [a, b, c, mut d] = [(); 4].map(|()| streams[0].alloc::<u8>(256).unwrap());
    profile("launch with 8 arguments", REPEATS, || {
        for _ in 0..REPEATS {
            streams[0].launch(&kernel, LaunchConfig::new(1, 1), (&a, &b, &c, &mut d, 1, 2, 3, 4.0)).unwrap();
        }
    });
}

fn page_set(device: &Device) {
    let stream = device.stream().unwrap();
    let cache = stream.alloc::<u8>(4096 * 256).unwrap();
    let (mut set, mut pages) = (PageSet::new(&stream, &cache, 256).unwrap(), cache.into_chunks(256).unwrap());
    let mut joining = pages.split_off(4092);
    stream.update_pages(&mut set, pages, &[]).unwrap();
    let mut numbers = (0..).map(|step| step * 517 % 4096);
    profile("4 pages leave and 4 join", REPEATS, || {
        for _ in 0..REPEATS {
            let leaving = [(); 4].map(|()| numbers.find(|&number| set.contains(number)).unwrap());
            joining = stream.update_pages(&mut set, std::mem::take(&mut joining), &leaving).unwrap();
        }
    });
}

fn main() {
    let path = env::args_os().nth(1).expect("run this through scripts/profile");
    // SAFETY: the library is ours, and does nothing as it loads.
    let library = Box::leak(Box::new(unsafe { Library::new(path) }.unwrap()));
    let device = Device::cuda(0).unwrap();
    allocations(&device, library);
    in_flight(&device);
    host_accessible(&device);
    launches(&device);
    page_set(&device);
}
