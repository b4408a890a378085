//! What the integration tests share. `TIDEGATE_DEVICE` picks the device that they run on; in a build
//! with the `cuda` feature that is a GPU unless it says `sim`, and without one they fail.

pub mod futures;

use std::collections::HashSet;
use std::panic::resume_unwind;
use std::process::{Command, Output};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use tidegate::{
    AllocOptions, Buffer, Device, DeviceSpec, DriverCall, Result, Simulation, SimulationOptions, Source, Stream,
};

/// One kibibyte.
pub const KIB: usize = 1 << 10;
/// One mebibyte.
pub const MIB: usize = 1 << 20;
/// One gibibyte.
pub const GIB: usize = 1 << 30;

/// The unit in which the caching allocator holds memory.
pub const GRANULE: usize = 2 * MIB;

/// Far longer than any test should wait: the bound of stalls, and of waits that must succeed.
pub const LONG: Duration = Duration::from_secs(30);
/// Long enough for something that is going to happen at once to have happened.
pub const MOMENT: Duration = Duration::from_millis(50);

static DEADLINE: Mutex<Duration> = Mutex::new(Duration::from_secs(120));
static CARD: Mutex<()> = Mutex::new(());
const CHILD_VARIABLE: &str = "TIDEGATE_TEST_CHILD";

/// Runs `test` on the chosen device, which starts with nothing cached and no limit. A simulated device
/// is the test's own. A card is shared, so its tests run one at a time.
pub fn on_device(test: impl FnOnce(Device) -> Result<()> + Send + 'static) {
    let spec = DeviceSpec::from_env().unwrap();
    if spec == DeviceSpec::Simulated {
        return with_deadline(|| test(Device::simulated()?));
    }
    let _card = CARD.lock().unwrap_or_else(PoisonError::into_inner);
    with_deadline(move || {
        let device = Device::open(spec)?;
        reset(&device)?;
        test(device)
    });
}

/// As [`on_device`], for a test that is ignored because it needs a GPU. It fails on any other device.
pub fn on_gpu(test: impl FnOnce(Device) -> Result<()> + Send + 'static) {
    on_device(|device| {
        assert!(!device.id().is_simulated(), "this test needs a GPU");
        test(device)
    });
}

/// Runs `test` on a simulation, whichever device was chosen: for what no real card can be made to do.
pub fn on_simulation(options: SimulationOptions, test: impl FnOnce(Simulation) -> Result<()> + Send + 'static) {
    with_deadline(|| test(Simulation::new(options)?));
}

/// Runs `test` on a thread of its own, so that a hang fails.
pub fn with_deadline(test: impl FnOnce() -> Result<()> + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _alive = alive;
        test()
    });
    let deadline = *DEADLINE.lock().unwrap();
    assert_ne!(ended.recv_timeout(deadline), Err(RecvTimeoutError::Timeout), "the test hung");
    thread.join().unwrap_or_else(|panic| resume_unwind(panic)).unwrap_or_else(|error| panic!("{error}"));
}

/// Gives the tests of this program longer, for one that has been asked to run long.
pub fn extend_deadline(by: Duration) {
    *DEADLINE.lock().unwrap() += by;
}

/// For a test that must have a process to itself, because it faults, forks or exits. In the test's own
/// process this runs the calling test again in a child and returns what that printed. In the child it
/// returns `None`, and the test goes on to its body. A child waits for a card like any other test.
pub fn rerun_in_child() -> Option<Output> {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return None;
    }
    let name = thread::current().name().expect("the harness names a test's thread").to_owned();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([&name, "--exact", "--include-ignored", "--nocapture"]).env(CHILD_VARIABLE, "1");
    let is_on_card = DeviceSpec::from_env().unwrap() != DeviceSpec::Simulated;
    let _card = is_on_card.then(|| CARD.lock().unwrap_or_else(PoisonError::into_inner));
    Some(child.output().unwrap())
}

/// Runs `test` in a process of its own, and requires that it passes there.
pub fn in_child(test: impl FnOnce() -> Result<()> + Send + 'static) {
    let Some(Output { status, stdout, stderr }) = rerun_in_child() else { return with_deadline(test) };
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success() && stdout.contains("1 passed"), "{status}\n{stdout}\n{stderr}");
}

/// As [`in_child`], on the chosen device.
pub fn on_device_in_child(test: impl FnOnce(Device) -> Result<()> + Send + 'static) {
    in_child(|| test(Device::from_env()?));
}

/// A buffer from `source`.
pub fn alloc_from(stream: &Stream, source: Source, bytes: usize) -> Result<Buffer<u8>> {
    stream.alloc_with(bytes, AllocOptions::new().source(source))
}

/// The bytes of the granules that these buffers lie in.
pub fn touched<'a>(buffers: impl IntoIterator<Item = &'a Buffer<u8>>) -> usize {
    let granules = buffers.into_iter().flat_map(|buffer| {
        let start = buffer.address().get() as usize;
        start / GRANULE..(start + buffer.len()).div_ceil(GRANULE)
    });
    granules.collect::<HashSet<_>>().len() * GRANULE
}

/// Blocks until `condition` holds, for something that a background thread will bring about.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "it never happened");
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(20), Duration::from_millis(1)));
    }
}

/// Blocks until other threads have made `count` more driver calls of `kind`.
#[track_caller]
pub fn await_calls(device: &Device, kind: DriverCall, count: u64) {
    let before = device.driver_calls();
    eventually(|| device.driver_calls().since(&before).of(kind) >= count);
}

/// Blocks until a thread that waits for another, or for memory, has looked again and gone on waiting. Such a
/// thread checks the device's health as it goes, so a whole look lies between two checks.
#[track_caller]
pub fn await_waiter(device: &Device) {
    await_calls(device, DriverCall::Other, 2);
}

fn reset(device: &Device) -> Result<()> {
    let pinned = device.pinned_pool();
    pinned.set_buffer_cap(128 * MIB);
    pinned.set_total_cap(GIB);
    pinned.set_limit(None).unwrap();
    pinned.release();
    device.set_headroom(0)?;
    device.set_memory_limit(None)?;
    device.set_driver_pool_cap(None)?;
    device.synchronize()?;
    device.trim()?;
    device.reset_peaks();
    Ok(())
}
