//! A kernel with a type, and its launch.
//!
//! A launch checks its shape, turns its arguments into the values that the driver is given, and hands both to a `Route`,
//! which orders it on its stream or records it in a graph.
//!
//! An overlapping kernel restores stream order itself. It waits for the kernel ahead before it uses a `Late` argument and
//! before it ends, so its end still proves the end of all earlier work. Tracking need only see that its other arguments were
//! written before the last ordinary launch, on a stream or in a graph. Code that was built for an older card has no such
//! wait, and is never launched early.

use std::fmt;
use std::sync::Arc;

use spin::mutex::SpinMutex;
use tidegate_device::__private::{self as device, Finding, Layout};

use super::captured::CapturedLaunch;
use super::module::Module;
use super::parameter::Pointers;
use super::signature::sealed::Passes;
use super::signature::{Arguments, Signature};
use crate::buffer::{Operand, Operands};
use crate::driver::{Access, Dim3, Function, Hold, Launch, LaunchConfig, Locate, SimKernel, SimLaunch, SimOperand};
use crate::error::{Error, Result};
use crate::graph::{Route, Visibility};
use crate::id::DeviceAddress;
use crate::stream::Stream;

/// The same on every device that CUDA supports.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK_DEPTH: u32 = 64;
/// More would take years, and their threads could not all be told apart by a number.
const MAX_BLOCKS: u64 = 1 << 53;

/// A kernel bound to the signature `S`. Launching it is safe and tracked.
///
/// One that is written in Rust comes from [`Module::get`], and [`KernelOf`](crate::KernelOf) names its type.
/// Any other is bound by hand, which is `unsafe`, once:
///
/// ```
/// use tidegate::{In, LaunchConfig, Out};
///
/// # const PTX: &str = ".version 8.0 .entry scale(";
/// let device = tidegate::Device::simulated()?;
/// let module = device.load_module(PTX)?;
/// // SAFETY: `scale(x, x_len, y, y_len, factor)` stays within both lengths, and writes only `y`.
/// let scale = unsafe { module.kernel::<(In<f32>, Out<f32>, f32)>("scale") }?
///     .with_simulated_body(|_, (x, y, factor)| y.iter_mut().zip(x).for_each(|(y, x)| *y = x * factor));
///
/// let stream = device.stream()?;
/// let (x, mut y) = (stream.upload(&[1.0, 2.0])?, stream.alloc(2)?);
/// stream.launch(&scale, LaunchConfig::for_elements(2), (&x, &mut y, 10.0))?;
/// assert_eq!(stream.download(&y)?, [10.0, 20.0]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Kernel<S: Signature> {
    pub(super) module: Module,
    pub(super) function: Function,
    /// As in `x, y`, if it is a `#[kernel]`.
    pub(super) parameter_names: Option<&'static str>,
    /// Makes a launch's arguments valid for the code, or gives the position of one that cannot be.
    pub(super) make_valid: fn(&mut S::Raw) -> Result<(), usize>,
    pub(super) simulated: Option<Simulated<S::Raw>>,
    /// The layouts of its parameters, if it can overlap the kernel ahead of it.
    pub(super) late: Option<&'static [Layout]>,
    is_overlapping: bool,
    /// Whether it is safe Rust. Any other kernel may count on its caller having checked the lengths of its arguments.
    pub(super) takes_any_length: bool,
    /// Whether its PTX can reach `sync_grid`.
    pub(super) must_cooperate: bool,
    /// The driver's last answer, so that a warm cooperative launch need not ask.
    residency: Arc<SpinMutex<Option<Residency>>>,
}

/// How many blocks can be resident, of one size.
#[derive(Clone, Copy)]
struct Residency {
    threads: u32,
    shared_memory: usize,
    blocks: u32,
}

/// What the simulated device runs.
#[derive(Clone)]
pub(super) struct Simulated<Raw> {
    pub sim_kernel: Arc<SimKernel>,
    /// It is given located arguments, which are its own while it runs.
    pub code: Arc<Run<Raw>>,
}

type Run<Raw> = dyn Fn(&device::Launch<'_>, LaunchConfig, &Raw) -> Finding + Send + Sync;

impl<S: Signature> Kernel<S> {
    pub(super) fn new(module: Module, function: Function) -> Self {
        Self {
            module,
            function,
            parameter_names: None,
            make_valid: |_| Ok(()),
            simulated: None,
            late: None,
            is_overlapping: false,
            takes_any_length: false,
            must_cooperate: false,
            residency: Arc::default(),
        }
    }

    /// Gives the kernel the Rust that the simulated device runs in its place, once for each launch.
    /// A GPU ignores it. The body must not call tidegate, and if it panics, the device faults.
    ///
    /// A `#[kernel]` needs none.
    #[must_use]
    pub fn with_simulated_body(
        self,
        body: impl for<'a> Fn(LaunchConfig, S::Simulated<'a>) + Send + Sync + 'static,
    ) -> Self {
        let sim_kernel = Arc::new(SimKernel::of_body(S::sim_parameters()));
        let code: Arc<Run<S::Raw>> = Arc::new(move |_, config, raw| {
            // SAFETY: the arguments are the body's while it runs, and the launch's borrows keep them apart.
            body(config, unsafe { S::simulate(*raw) });
            Ok(())
        });
        Self { simulated: Some(Simulated { sim_kernel, code }), ..self }
    }

    /// Lets a launch begin while the kernel ahead of it, in its stream or its graph, is still running. That is programmatic
    /// dependent launch; `tidegate_device::overlap` has the kernel's side. Results are the same either way.
    ///
    /// A launch overlaps only if all of these hold, and is otherwise ordered as usual:
    ///
    /// - The kernel takes all that it may write as `Late`, and uses no static that can change.
    /// - No kernel that may still be running has written any of its other arguments. That is not known of untracked memory, nor on
    ///   a stream whose raw handle another library has.
    /// - It was built for compute capability 9.0 or later, and the driver is for CUDA 12.3 or later.
    /// - The launch is not [cooperative](LaunchConfig::cooperative).
    ///
    /// On the simulated device, a launch that overlaps takes less simulated time.
    #[must_use]
    pub fn overlapping(self) -> Self {
        Self { is_overlapping: self.late.is_some(), ..self }
    }

    /// The kernel's name in its module.
    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// The most dynamic shared memory that a block of it can have on its device, in bytes.
    pub fn max_shared_memory(&self) -> usize {
        self.function.max_shared_memory
    }

    /// How many blocks of this shape its device holds at once, with `shared_memory` bytes of dynamic shared memory each. That is
    /// the largest grid of a [cooperative](LaunchConfig::cooperative) launch.
    ///
    /// ```
    /// use tidegate::{Device, Kernels, LaunchConfig};
    /// use tidegate_device::prelude::*;
    ///
    /// #[kernel]
    /// fn meet(rounds: u32) {
    ///     (0..rounds).for_each(|_| thread::sync_grid());
    /// }
    ///
    /// let device = Device::simulated()?;
    /// let (meet, stream) = (device.load_kernels(Kernels::SIMULATED_ONLY)?.get(meet)?, device.stream()?);
    /// let blocks = meet.max_resident_blocks(256, 0)?;
    /// stream.launch(&meet, LaunchConfig::new(blocks, 256).cooperative(), (3,))?;
    /// assert!(stream.launch(&meet, LaunchConfig::new(blocks + 1, 256).cooperative(), (3,)).is_err());
    /// # stream.synchronize()?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    ///
    /// It fails if a launch would refuse such a block, or the card has no cooperative launches. The number is for the whole
    /// card, so on a stream of a green context the driver may refuse a smaller grid.
    ///
    /// A GPU counts the kernel's registers and static shared memory too. The simulated device has
    /// [a simpler rule](crate::SimulationOptions::multiprocessors), so ask on each device.
    pub fn max_resident_blocks(&self, block: impl Into<Dim3>, shared_memory: usize) -> Result<u32> {
        let config = LaunchConfig::new(1, block).with_shared_memory(shared_memory);
        self.check(config).and_then(|()| self.resident_blocks(config))
    }

    /// Does [`Stream::launch`]. `hold` tells the simulated device how long the kernel takes before it runs.
    #[track_caller]
    pub(crate) fn queue<A: Arguments<S>>(
        &self,
        stream: &Stream,
        config: LaunchConfig,
        arguments: A,
        hold: Hold,
    ) -> Result<()> {
        let (context, config) = (stream.device().context(), self.checked(stream, config)?);
        self.check_names(A::NAMES)?;
        let arguments = arguments.into_tuple();
        let visibility = if matches!(hold, Hold::None) { Visibility::Clear } else { Visibility::Opaque };
        let route = Route::of(
            stream,
            &arguments,
            visibility,
            #[inline(always)]
            |Operand { region, access }| match access {
                Access::Write => context.check_same(region.place.device),
                Access::Read => region
                    .open_to(context)?
                    .then_some(())
                    .ok_or_else(|| Error::out_of_reach(region.place.device, context.info().id)),
            },
        )?;
        let mut raw = arguments.raw(stream)?;
        if config.grid().contains(&0) {
            return Ok(());
        }
        self.validate(&mut raw)?;
        // A kernel that would write before it waits does not overlap.
        let early = || {
            let early = arguments.early(self.late.filter(|_| self.is_overlapping && !config.is_cooperative())?);
            early.iter().all(|operand| operand.access == Access::Read).then_some(early)
        };
        if route.is_captured() {
            let launch = Box::new(CapturedLaunch::new(self, (config, hold, raw), &arguments));
            // SAFETY: whoever bound the kernel vouched for it with these parameters, whose types keep it to `early`.
            return unsafe {
                route.capture_launch(&arguments, early().as_deref(), self.name(), launch, self.module.clone())
            };
        }

        let mut parameters = Pointers::new();
        self.encode_maps(&mut raw)?;
        S::point_at(&raw, &mut parameters);
        let simulated = |locate| self.simulate((config, hold, raw), arguments.describe(), locate);
        let launch = Launch {
            function: &self.function,
            config,
            overlaps: false,
            parameters: &parameters,
            simulated: &simulated,
        };
        if route.is_foreign() {
            if arguments.describe().iter().any(|operand| operand.members.is_some()) {
                let reason =
                    "another library's graph cannot have a `PageSet`, whose pages could leave between its replays";
                return Err(Error::ForeignGraph { reason });
            }
            // SAFETY: as below.
            return unsafe { route.launch_foreign(&arguments.all(), &launch, self.module.clone()) };
        }
        if self.is_overlapping
            && let Some(early) = early()
        {
            // SAFETY: as below, and the types of its parameters keep it to `early` until it has waited.
            return unsafe { route.launch_overlapping(&arguments, &early, launch) };
        }
        // SAFETY: whoever bound the kernel vouched for it with these parameters.
        unsafe { route.launch(&arguments, &launch) }
    }

    /// The shape that it is launched with on `stream`, if it can be.
    #[inline(always)]
    pub(super) fn checked(&self, stream: &Stream, config: LaunchConfig) -> Result<LaunchConfig> {
        stream.device().context().check_same(self.module.context().info().id)?;
        self.check(config)?;
        if config.is_cooperative() || self.must_cooperate {
            self.check_cooperative(config)?;
        }
        Ok(if self.function.has_clusters { config } else { config.with_clusters(1) })
    }

    #[inline(always)]
    pub(super) fn validate(&self, raw: &mut S::Raw) -> Result<()> {
        (self.make_valid)(raw).map_err(|position| self.refuse_empty(position))
    }

    /// Only Hopper's code uses the copy engine.
    #[inline(always)]
    pub(super) fn encode_maps(&self, raw: &mut S::Raw) -> Result<()> {
        let encode = |geometry: &_| self.module.context().driver().encode_tensor_map(geometry);
        if self.module.has_wgmma() { S::encode_maps(raw, &encode) } else { Ok(()) }
    }

    #[inline]
    fn check(&self, config: LaunchConfig) -> Result<()> {
        let Function { name, max_block_threads, max_shared_memory, .. } = &self.function;
        let (grid, block, shared) = (config.grid(), config.block(), config.shared_memory());
        let (threads, cluster) = (block.into_iter().fold(1, u32::saturating_mul), config.cluster_blocks());
        Err(Error::invalid(if threads == 0 || threads > *max_block_threads || block[2] > MAX_BLOCK_DEPTH {
            format!(
                "`{name}` takes blocks of 1 to {max_block_threads} threads, at most {MAX_BLOCK_DEPTH} deep, not {block:?}"
            )
        } else if grid.into_iter().zip(MAX_GRID).any(|(blocks, most)| blocks > most) {
            format!("a grid has at most {MAX_GRID:?} blocks, not {grid:?}")
        } else if grid.map(u64::from).into_iter().product::<u64>() >= MAX_BLOCKS {
            format!("a grid has under 2^53 blocks in all, not {grid:?}")
        } else if !matches!(cluster, 1 | 2 | 4 | 8) || grid[0] & (cluster - 1) != 0 {
            format!(
                "a cluster has 1, 2, 4 or 8 blocks, which divide the grid along x, and not {cluster} of {}",
                grid[0]
            )
        } else if shared > *max_shared_memory {
            format!("`{name}` can have {max_shared_memory} bytes of dynamic shared memory, not {shared}")
        } else {
            return Ok(());
        }))
    }

    /// `config` has passed `check`.
    #[cold]
    fn check_cooperative(&self, config: LaunchConfig) -> Result<()> {
        if !config.is_cooperative() {
            return Err(Error::invalid(format!(
                "`{}` can call `sync_grid`, which needs every block to be resident; launch it with `LaunchConfig::cooperative`",
                self.name()
            )));
        }
        let (blocks, most) = (config.grid().map(u64::from).into_iter().product::<u64>(), self.resident_blocks(config)?);
        Err(Error::invalid(if config.cluster_blocks() > 1 {
            "a cooperative launch cannot have clusters, since CUDA does not say how many are sure to be resident".into()
        } else if blocks > most.into() {
            format!(
                "a cooperative launch of `{}` has at most the {most} blocks that can be resident at once, not {blocks}, when each \
                 has {:?} threads and {} bytes of dynamic shared memory; size the grid by `Kernel::max_resident_blocks`",
                self.name(),
                config.block(),
                config.shared_memory()
            )
        } else {
            return Ok(());
        }))
    }

    /// `config` has passed `check`.
    fn resident_blocks(&self, config: LaunchConfig) -> Result<u32> {
        let (threads, shared_memory) = (config.block().into_iter().product(), config.shared_memory());
        let last = *self.residency.lock();
        if let Some(last) = last.filter(|last| (last.threads, last.shared_memory) == (threads, shared_memory)) {
            return Ok(last.blocks);
        }
        let context = self.module.context();
        // SAFETY: the function lives as long as its module.
        let each = unsafe { context.driver().blocks_per_multiprocessor(&self.function, threads, shared_memory) }?;
        let blocks = each.saturating_mul(context.info().multiprocessors);
        *self.residency.lock() = Some(Residency { threads, shared_memory, blocks });
        Ok(blocks)
    }

    /// Another kernel's `Args` can have the same types in another order.
    #[inline]
    fn check_names(&self, given: Option<&str>) -> Result<()> {
        match given.zip(self.parameter_names) {
            Some((given, own)) if given != own => Err(Error::invalid(format!(
                "`{}` takes `{own}`, and was given another kernel's `Args`, of `{given}`",
                self.name()
            ))),
            _ => Ok(()),
        }
    }

    /// Describes the launch to the simulated device, if it can run there.
    pub(super) fn simulate(
        &self,
        (config, hold, raw): (LaunchConfig, Hold, S::Raw),
        operands: Vec<SimOperand>,
        locate: Locate,
    ) -> Option<SimLaunch> {
        let Simulated { sim_kernel, code } = self.simulated.clone()?;
        let located = |address| locate(DeviceAddress::new(address)).as_ptr::<u8>().expose_provenance() as u64;
        let raw = S::map_addresses(raw, &located);
        let code = Arc::new(SpinMutex::new(move |launch: &device::Launch<'_>| code(launch, config, &raw)));
        Some(SimLaunch { hold, operands, sim_kernel, code })
    }

    #[cold]
    fn refuse_empty(&self, position: usize) -> Error {
        Error::invalid(format!(
            "`{}` takes a reference to one element as argument {position}, which is empty",
            self.name()
        ))
    }
}

impl<S: Signature> Clone for Kernel<S> {
    fn clone(&self) -> Self {
        Self {
            module: self.module.clone(),
            function: self.function.clone(),
            simulated: self.simulated.clone(),
            residency: self.residency.clone(),
            ..*self
        }
    }
}

impl<S: Signature> fmt::Debug for Kernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("name", &self.name()).field("module", &self.module).finish_non_exhaustive()
    }
}
