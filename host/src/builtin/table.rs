//! tidegate's own kernels, bound like any user's. They are all loaded when a device is opened, because
//! a kernel that is loaded at its first launch can wait for the work already running.

use std::any::Any;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use tidegate_device::{bf16, f16};
use tidegate_kernels::sequence::{self, Term};
use tidegate_kernels::{copy, delay, fill, graph, pages};

use crate::buffer::Region;
use crate::driver::{DeviceInfo, LaunchConfig};
use crate::error::Result;
use crate::kernel::{KernelOf, Kernels, Module};
use crate::stream::Device;
use crate::timeline::Context;

const BLOCK_THREADS: u32 = 256;

pub struct Builtins {
    pub copy: KernelOf<copy::copy>,
    pub gather: KernelOf<pages::gather>,
    pub scatter: KernelOf<pages::scatter>,
    pub sleep_cycles: KernelOf<delay::sleep_cycles>,
    pub sleep_nanos: KernelOf<delay::sleep_nanos>,
    pub stall: KernelOf<delay::stall>,
    pub fill: KernelOf<fill::fill>,
    pub fake_attention: KernelOf<fill::fake_attention>,
    /// The [`Sequences`] of each type.
    sequences: [Box<dyn Any + Send + Sync>; 8],
    pub random_graph: KernelOf<graph::random_graph>,
    /// For 1, 2 and 4 floats in one access.
    pub sums: [Sums; 3],
    pub cycles_per_millisecond: OnceCell<u64>,
}

pub struct Sequences<T: Term> {
    pub write: KernelOf<sequence::write_sequence<T>>,
    pub verify: KernelOf<sequence::verify<T>>,
}

impl<T: Term> Sequences<T> {
    fn load(module: &Module) -> Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(Self {
            write: module.get(sequence::write_sequence::<T>)?,
            verify: module.get(sequence::verify::<T>)?,
        }))
    }
}

pub struct Sums {
    pub tiles: KernelOf<graph::sum_tiles>,
    pub nodes: KernelOf<graph::sum_nodes>,
}

impl Sums {
    fn load<const FLOATS: usize>(module: &Module) -> Result<Self> {
        // SAFETY: `Stream::copy_u_sum` alone launches them, and keeps their contracts.
        unsafe {
            Ok(Self {
                tiles: module.get_unchecked(graph::sum_tiles::<FLOATS>)?,
                nodes: module.get_unchecked(graph::sum_nodes::<FLOATS>)?,
            })
        }
    }
}

impl Builtins {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let kernels =
            if context.info().id.is_simulated() { Kernels::SIMULATED_ONLY } else { crate::include_kernels!() };
        let module = &Module::load_kernels(context, kernels)?.builtin();
        Ok(Self {
            copy: module.get(copy::copy)?,
            gather: module.get(pages::gather)?,
            scatter: module.get(pages::scatter)?,
            sleep_cycles: module.get(delay::sleep_cycles)?,
            sleep_nanos: module.get(delay::sleep_nanos)?,
            stall: module.get(delay::stall)?,
            fill: module.get(fill::fill)?,
            fake_attention: module.get(fill::fake_attention)?,
            sequences: [
                Sequences::<u8>::load(module)?,
                Sequences::<u16>::load(module)?,
                Sequences::<u32>::load(module)?,
                Sequences::<u64>::load(module)?,
                Sequences::<f16>::load(module)?,
                Sequences::<bf16>::load(module)?,
                Sequences::<f32>::load(module)?,
                Sequences::<f64>::load(module)?,
            ],
            random_graph: module.get(graph::random_graph)?,
            sums: [Sums::load::<1>(module)?, Sums::load::<2>(module)?, Sums::load::<4>(module)?],
            cycles_per_millisecond: OnceCell::new(),
        })
    }

    pub fn sequences<T: Term>(&self) -> &Sequences<T> {
        self.sequences.iter().find_map(|kernels| kernels.downcast_ref()).expect("every type is loaded")
    }

    #[inline]
    pub fn of(device: &Device) -> &Self {
        device.kernels()
    }
}

/// A launch with a thread for each of `items`, up to `most_threads`. Beyond that, threads take several.
pub fn share_out(info: &DeviceInfo, items: usize, most_threads: u32) -> LaunchConfig {
    let block = BLOCK_THREADS.min(info.resident_threads);
    let blocks = items.div_ceil(block as usize).min((most_threads / block) as usize);
    LaunchConfig::new(blocks.max(1) as u32, block)
}

/// A launch that shares `items` out over the whole card.
pub fn whole_card(info: &DeviceInfo, items: usize) -> LaunchConfig {
    // Many more blocks than fit at once, so that the multiprocessors finish together. On the
    // simulated device, more blocks would only stride through memory.
    const WAVES: u32 = 32;
    let waves = if info.id.is_simulated() { 1 } else { WAVES.min(info.multiprocessors) };
    share_out(info, items, info.resident_threads * waves)
}

/// The items of a kernel that sweeps `region` 16 bytes at a time.
pub fn vectors(region: Region<'_>) -> usize {
    region.extent.bytes.div_ceil(16)
}
