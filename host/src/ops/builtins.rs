//! tidegate's own kernels, bound like any user's. They are all loaded when a device is opened, because
//! a kernel that is loaded at its first launch can wait for the work already running.

use std::sync::Arc;

use once_cell::sync::OnceCell;
use tidegate_device::arch::simulate;
use tidegate_device::kernels::copy;
use tidegate_device::kernels::fill::{self, Pattern};
use tidegate_device::kernels::graph::{self, Size};
use tidegate_device::kernels::sequence::{self, Sequence};

use super::kernel::{In, InPtr, Kernel, Module, Out, OutPtr};
use crate::context::Context;
use crate::driver::{DeviceInfo, LaunchConfig};
use crate::error::Result;
use crate::memory::Region;
use crate::stream::Device;

const BLOCK_THREADS: u32 = 256;

/// A graph, its size, the features, their width and the floats in one access; then the tiles' sums, and `Last`.
type Sum<Tiles, Last> = (InPtr<u32>, Size, InPtr<f32>, usize, u32, Tiles, Last);

pub struct Builtins {
    pub copy: Kernel<(InPtr<u8>, Out<u8>)>,
    pub sleep_cycles: Kernel<(u64,)>,
    pub sleep_nanos: Kernel<(u64,)>,
    pub stall: Kernel<(InPtr<u32>, u64)>,
    pub fill: Kernel<(Out<u8>, Pattern)>,
    pub fake_attention: Kernel<(Out<u8>, Pattern, u64)>,
    pub write_sequence: Kernel<(Out<u8>, Sequence)>,
    pub verify: Kernel<(In<u8>, Sequence, OutPtr<u64>)>,
    pub random_graph: Kernel<(OutPtr<u32>, Size, u64)>,
    pub sum_tiles: Kernel<Sum<OutPtr<f32>, u32>>,
    pub sum_nodes: Kernel<Sum<InPtr<f32>, OutPtr<f32>>>,
    pub cycles_per_millisecond: OnceCell<u64>,
}

impl Builtins {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let module = Module::load(context, context.driver().builtin_image())?;
        // SAFETY: each signature is that of the entry in `tidegate_device::kernels`, and each body is
        // that kernel over the slices that it is given. The launchers beside this file keep the rest of
        // the kernels' contracts. On the simulated device a launch's hold takes the time, so the bodies
        // that would only wait do nothing.
        unsafe {
            Ok(Self {
                copy: module.kernel::<(InPtr<u8>, Out<u8>)>("copy")?.with_simulated_body(|config, (from, to)| {
                    each_thread(config, || copy::copy(from, to.as_mut_ptr(), to.len()));
                }),
                sleep_cycles: module.kernel("sleep_cycles")?.with_simulated_body(|_, _| ()),
                sleep_nanos: module.kernel("sleep_nanos")?.with_simulated_body(|_, _| ()),
                stall: module.kernel("stall")?.with_simulated_body(|_, _| ()),
                fill: module.kernel::<(Out<u8>, Pattern)>("fill")?.with_simulated_body(|config, (bytes, pattern)| {
                    each_thread(config, || fill::fill(bytes.as_mut_ptr(), bytes.len(), pattern));
                }),
                fake_attention: module.kernel::<(Out<u8>, Pattern, u64)>("fake_attention")?.with_simulated_body(
                    |config, (bytes, pattern, _)| {
                        each_thread(config, || fill::fake_attention(bytes.as_mut_ptr(), bytes.len(), pattern, 0));
                    },
                ),
                write_sequence: module.kernel::<(Out<u8>, Sequence)>("write_sequence")?.with_simulated_body(
                    |config, (bytes, terms)| {
                        each_thread(config, || sequence::write_sequence(bytes.as_mut_ptr(), bytes.len(), terms));
                    },
                ),
                verify: module.kernel::<(In<u8>, Sequence, OutPtr<u64>)>("verify")?.with_simulated_body(
                    |config, (bytes, terms, tally)| {
                        each_thread(config, || sequence::verify(bytes.as_ptr(), bytes.len(), terms, tally));
                    },
                ),
                random_graph: module.kernel::<(OutPtr<u32>, Size, u64)>("random_graph")?.with_simulated_body(
                    |config, (words, size, seed)| each_thread(config, || graph::random_graph(words, size, seed)),
                ),
                sum_tiles: module.kernel::<Sum<OutPtr<f32>, u32>>("sum_tiles")?.with_simulated_body(
                    |config, (words, size, features, width, floats, tiles, depth)| {
                        each_thread(config, || graph::sum_tiles(words, size, features, width, floats, tiles, depth));
                    },
                ),
                sum_nodes: module.kernel::<Sum<InPtr<f32>, OutPtr<f32>>>("sum_nodes")?.with_simulated_body(
                    |config, (words, size, features, width, floats, tiles, sums)| {
                        each_thread(config, || graph::sum_nodes(words, size, features, width, floats, tiles, sums));
                    },
                ),
                cycles_per_millisecond: OnceCell::new(),
            })
        }
    }

    #[inline]
    pub fn of(device: &Device) -> &Self {
        device.kernels()
    }
}

fn each_thread(config: LaunchConfig, kernel: impl FnMut()) {
    simulate(config.grid(), config.block(), kernel);
}

/// A launch with a thread for each of `items`, up to `most_threads`. Beyond that, threads take several.
pub fn share_out(info: &DeviceInfo, items: usize, most_threads: u32) -> LaunchConfig {
    let block = BLOCK_THREADS.min(info.resident_threads);
    let blocks = items.div_ceil(block as usize).min((most_threads / block) as usize);
    LaunchConfig::new(blocks.max(1) as u32, block)
}

/// A launch that shares `items` out over the whole card.
pub fn whole_card(info: &DeviceInfo, items: usize) -> LaunchConfig {
    // Many more blocks than fit at once, so that the multiprocessors finish together. The simulated
    // device has one, and more blocks would only make it stride through memory.
    const WAVES: u32 = 32;
    share_out(info, items, info.resident_threads * WAVES.min(info.multiprocessors))
}

/// The items of a kernel that sweeps `region` 16 bytes at a time.
pub fn vectors(region: Region<'_>) -> usize {
    region.extent.bytes.div_ceil(16)
}
