//! Where the operations are tried, and matrices in every layout.

use std::env;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use tidegate::{Buffer, Device, DeviceSpec, Matrix, MatrixMut, Result, SimulationOptions, Stream};
use tidegate_device::tile::Element;
use tidegate_ops::Ops;

use crate::support::{on_device, on_simulation};

pub struct Setting {
    pub ops: Ops,
    pub stream: Stream,
    pub is_simulated: bool,
}

/// Runs `test` on the kernels for each generation of card. A simulation has all its checks on.
pub fn in_each_form(test: impl Fn(&Setting) -> Result<()> + Send + 'static) {
    in_forms(&[9, 8], test);
}

/// For kernels that have no tiles, and so the same source on every card. A GPU still runs both builds, each with a deadline of its own.
pub fn in_one_form(test: impl Fn(&Setting) -> Result<()> + Copy + Send + 'static) {
    in_forms(&[9], test);
    if DeviceSpec::from_env().unwrap() != DeviceSpec::Simulated {
        in_forms(&[8], test);
    }
}

fn in_forms(majors: &'static [u32], test: impl Fn(&Setting) -> Result<()> + Send + 'static) {
    let each = move |device: &Device| {
        majors.iter().try_for_each(|&major| {
            test(&Setting {
                ops: Ops::load_up_to(device, major, 9)?,
                stream: device.stream()?,
                is_simulated: device.id().is_simulated(),
            })
        })
    };
    match DeviceSpec::from_env().unwrap() {
        DeviceSpec::Simulated => {
            on_simulation(SimulationOptions::new().multiprocessors(3).strict(true), move |it| each(&it.devices()[0]))
        }
        _ => on_device(move |device| each(&device)),
    }
}

impl Setting {
    /// Checks a property. A simulation gets so many `cases`, and a GPU ten times as many. `PROPTEST_CASES` replaces either.
    pub fn check<S: Strategy>(&self, cases: u32, strategy: S, property: impl Fn(S::Value) -> Result<()>) {
        let cases = if self.is_simulated { cases } else { 10 * cases };
        let cases = env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
        let mut runner =
            TestRunner::new(Config { cases, failure_persistence: None, max_shrink_iters: 32, ..Config::default() });
        let outcome = runner.run(&strategy, |case| {
            // A kernel that hangs gives proptest no failure to show.
            println!("{case:?}");
            property(case).map_err(|error| TestCaseError::fail(error.to_string()))
        });
        outcome.unwrap_or_else(|failure| panic!("{failure}\nwith wgmma: {}", self.ops.has_wgmma()));
    }
}

/// How a tensor lies in its buffer.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Its dimensions, from the longest stride to the shortest.
    pub order: [usize; 4],
    /// The elements before its first, and the least stride.
    pub offset: usize,
    pub step: usize,
    /// What each other stride is a multiple of.
    pub rounding: usize,
}

impl Layout {
    pub const DENSE: Self = Self { order: [0, 1, 2, 3], offset: 0, step: 1, rounding: 1 };
    pub const BY_COLUMNS: Self = Self { order: [0, 1, 3, 2], ..Self::DENSE };

    /// Most are aligned, since the others all end in the same copy.
    pub fn any() -> impl Strategy<Value = Self> {
        let order = prop_oneof![2 => Just([0, 1, 2, 3]), 2 => Just([0, 1, 3, 2]), 1 => Just([0, 2, 1, 3]), 1 => Just([0, 1, 2, 3]).prop_shuffle()];
        let spacing = prop_oneof![5 => Just((16, 1, 16)), 1 => Just((0, 1, 1)), 1 => (0..3usize, 1..3usize, 1..4usize)];
        (order, spacing).prop_map(|(order, (offset, step, rounding))| Self { order, offset, step, rounding })
    }
}

/// Matrices on the host and on the device. Whatever lies between their elements is NaN.
pub struct Tensor<T> {
    pub shape: [usize; 4],
    strides: [usize; 4],
    offset: usize,
    numbers: Vec<f32>,
    pub buffer: Buffer<T>,
}

/// Every index of a shape, in order.
pub fn indices(shape: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    let [_, inner, rows, columns] = shape;
    (0..shape.iter().product())
        .map(move |i: usize| [i / columns / rows / inner, i / columns / rows % inner, i / columns % rows, i % columns])
}

impl<T: Element> Tensor<T> {
    pub fn new(
        stream: &Stream,
        shape: [usize; 4],
        layout: Layout,
        mut number: impl FnMut([usize; 4]) -> f32,
    ) -> Result<Self> {
        let (mut strides, mut span) = ([0; 4], layout.step);
        for dimension in layout.order.into_iter().rev() {
            (strides[dimension], span) = (span, (span * shape[dimension].max(1)).next_multiple_of(layout.rounding));
        }
        let numbers = vec![f32::NAN; layout.offset + span + 16];
        let mut tensor = Self { shape, strides, offset: layout.offset, numbers, buffer: stream.alloc(0)? };
        for index in indices(shape) {
            let place = tensor.place(index);
            tensor.numbers[place] = T::from_f32(number(index)).to_f32();
        }
        tensor.buffer = stream.upload(&Vec::from_iter(tensor.numbers.iter().copied().map(T::from_f32)))?;
        Ok(tensor)
    }

    /// Its numbers lie evenly between `-spread` and `spread`.
    pub fn random(stream: &Stream, shape: [usize; 4], layout: Layout, spread: f32, random: &mut Rng) -> Result<Self> {
        Self::new(stream, shape, layout, |_| spread * (2.0 * random.f32() - 1.0))
    }

    fn place(&self, index: [usize; 4]) -> usize {
        (0..4).map(|nth| index[nth] * self.strides[nth]).sum::<usize>() + self.offset
    }

    /// A dimension of the batch that has one matrix gives that for any index.
    pub fn get(&self, [outer, inner, row, column]: [usize; 4]) -> f64 {
        self.numbers[self.place([outer % self.shape[0], inner % self.shape[1], row, column])].into()
    }

    pub fn with<R>(&self, work: impl FnOnce(Matrix<'_, T>) -> Result<R>) -> Result<R> {
        work(Matrix::strided(&self.buffer.view(self.offset..)?, self.shape, self.strides)?)
    }

    pub fn with_mut<R>(&mut self, work: impl FnOnce(MatrixMut<'_, T>) -> Result<R>) -> Result<R> {
        work(MatrixMut::strided(&mut self.buffer.view_mut(self.offset..)?, self.shape, self.strides)?)
    }

    /// Takes over what the device has, and checks that nothing between the elements has been written.
    pub fn download(&mut self, stream: &Stream) -> Result<()> {
        self.numbers = stream.download(&self.buffer)?.into_iter().map(T::to_f32).collect();
        let mut between = self.numbers.clone();
        indices(self.shape).for_each(|index| between[self.place(index)] = f32::NAN);
        assert!(between.iter().all(|number| number.is_nan()), "something outside the result was written");
        Ok(())
    }
}
