//! One product's kernel, in several tilings.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use tidegate::{Kernel, Signature};
use tidegate_ops_device::matmul::{TileShape, Tiling};

use super::plan::{Plan, Problem};

/// How many plans are remembered.
const MOST_PLANS: usize = 4096;

/// The instances of a product's kernel, among which [`Ops::plan_matmul_on`](crate::Ops::plan_matmul_on) picks. [`tiles`](crate::tiles) has
/// the kernel's side.
///
/// ```
/// use tidegate::{Device, Kernels};
/// use tidegate_device::prelude::*;
/// use tidegate_device::tile::{TensorMap, TensorMapMut, Tile};
/// use tidegate_ops::tiles::{Inputs, Schedule, Tiles64x64, Tiles128x256, Tiling};
/// use tidegate_ops::{MatmulInputs, MatmulKernels, Ops};
///
/// #[kernel(instances(<Tiles128x256>, <Tiles64x64>))]
/// pub fn clamped<S: Tiling>(
///     a: Late<TensorMap<bf16>>,
///     b: Late<TensorMap<bf16>>,
///     schedule: Schedule,
///     arrivals: Late<&[Atomic<u32>]>,
///     parts: Late<&[Cell<f32>]>,
///     most: f32,
///     c: Late<TensorMapMut<f32>>,
/// ) {
///     S::multiply(Inputs { a, b, schedule, arrivals, parts }, |out, sums: Tile<f32, 64, 64>| {
///         out.store(sums.map(|sum| sum.min(most)), c);
///     });
/// }
///
/// let device = Device::simulated()?;
/// let (ops, module, stream) = (Ops::load(&device)?, device.load_kernels(Kernels::SIMULATED_ONLY)?, device.stream()?);
/// let kernels = MatmulKernels::new()
///     .with::<Tiles128x256>(module.get(clamped::<Tiles128x256>)?)
///     .with::<Tiles64x64>(module.get(clamped::<Tiles64x64>)?);
///
/// let (x, mut y) = (stream.upload(&[1.0, 2.0, 3.0, 4.0].map(bf16::from_f32))?, stream.alloc(4)?);
/// ops.plan_matmul_on(&kernels, x.matrix(2, 2)?, x.matrix(2, 2)?)?.launch_with(&stream, |kernel, config, inputs| {
///     let MatmulInputs { a, b, schedule, arrivals, parts } = inputs;
///     stream.launch(kernel, config, (a, b, schedule, arrivals, parts, 12.0, y.matrix_mut(2, 2)?))
/// })?;
/// assert_eq!(stream.download(&y)?, [7.0, 10.0, 12.0, 12.0]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct MatmulKernels<S: Signature> {
    instances: Vec<(TileShape, Kernel<S>)>,
    /// Planning takes longer than a launch.
    plans: Mutex<HashMap<Problem, Option<Plan>>>,
}

impl<S: Signature> MatmulKernels<S> {
    /// None yet.
    pub fn new() -> Self {
        Self { instances: Vec::new(), plans: Mutex::default() }
    }

    /// Adds the instance that multiplies with the tiling `T`. Its launches [overlap](Kernel::overlapping) the kernel ahead where they can.
    pub fn with<T: Tiling>(mut self, kernel: Kernel<S>) -> Self {
        self.instances.push((T::SHAPE, kernel.overlapping()));
        Self { plans: Mutex::default(), ..self }
    }

    pub(super) fn plan_for(&self, problem: Problem) -> Option<Plan> {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if plans.len() > MOST_PLANS {
            plans.clear();
        }
        *plans.entry(problem).or_insert_with(|| problem.best_plan(self))
    }

    /// Each one's tiles, and the most shared memory that it can have.
    pub(super) fn describe(&self) -> impl Iterator<Item = (TileShape, usize)> {
        self.instances.iter().map(|(tile, kernel)| (*tile, kernel.max_shared_memory()))
    }

    pub(super) fn get(&self, nth: usize) -> &Kernel<S> {
        &self.instances[nth].1
    }
}

impl<S: Signature> Default for MatmulKernels<S> {
    fn default() -> Self {
        Self::new()
    }
}
