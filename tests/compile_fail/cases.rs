//! Programs that must not compile. The comment on a line is how its error begins.

use std::thread;

use tidegate::{Buffer, In, Kernel, KernelOf, LaunchConfig, Module, Out, PinnedBuffer, PinnedVec, Result, SharedSlice, Stream, View};
use tidegate_device::prelude::*;

type Numbers = Buffer<u32>;
type Scale = Kernel<(In<u32>, Out<u32>)>;

pub fn writing_through_a_shared_borrow(stream: &Stream, x: &Numbers) -> Result<()> {
    stream.fill(&mut *x, 1) //~ error[E0596]: cannot borrow `*x` as mutable
}

pub fn writing_through_a_mutable_borrow_of_a_shared_one(stream: &Stream, mut x: &Numbers) -> Result<()> {
    stream.fill(&mut x, 1u32) //~ error[E0277]: the trait bound `&Buffer<u32>: Writable<_>`
}

pub fn writing_through_a_view(stream: &Stream, mut x: View<'_, u32>) -> Result<()> {
    stream.fill(&mut x, 1u32) //~ error[E0277]: the trait bound `View<'_, u32>: Writable<_>`
}

pub fn writing_a_shared_slice(stream: &Stream, mut x: SharedSlice<u32>) -> Result<()> {
    stream.fill(&mut x, 1u32) //~ error[E0277]: the trait bound `SharedSlice<u32>: Writable<_>`
}

pub fn a_shared_borrow_as_a_kernels_output(stream: &Stream, scale: &Scale, x: Numbers, y: Numbers) -> Result<()> {
    stream.launch(scale, LaunchConfig::new(1, 1), (&x, &y)) //~ error[E0277]: the trait bound `&Buffer<u32>:
}

pub fn use_after_drop(stream: &Stream, x: Numbers) -> Result<Vec<u32>> {
    drop(x);
    stream.download(&x) //~ error[E0382]: borrow of moved value: `x`
}

pub fn a_view_that_outlives_its_buffer(stream: &Stream, x: Numbers) -> Result<Vec<u32>> {
    let view = x.view(..)?;
    drop(x); //~ error[E0505]: cannot move out of `x`
    stream.download(&view)
}

pub fn one_buffer_at_both_ends_of_a_copy(stream: &Stream, mut x: Numbers) -> Result<()> {
    stream.copy(&x, &mut x) //~ error[E0502]: cannot borrow `x` as mutable
}

pub fn one_buffer_as_a_kernels_input_and_output(stream: &Stream, scale: &Scale, mut x: Numbers) -> Result<()> {
    stream.launch(scale, LaunchConfig::new(1, 1), (&x, &mut x)) //~ error[E0502]: cannot borrow `x` as mutable
}

pub fn two_threads_writing_one_buffer(stream: &Stream, mut x: Numbers) {
    thread::scope(|scope| {
        scope.spawn(|| stream.fill(&mut x, 1));
        scope.spawn(|| stream.fill(&mut x, 2)); //~ error[E0499]: cannot borrow `x` as mutable more than once
    });
}

pub fn a_host_read_across_a_gpu_write(stream: &Stream, mut x: PinnedBuffer<u32>) -> Result<u32> {
    let elements = x.read()?;
    stream.fill(&mut x, 1)?; //~ error[E0502]: cannot borrow `x` as mutable
    Ok(elements[0])
}

pub fn a_host_write_across_a_gpu_read(stream: &Stream, mut x: PinnedVec<u32>) -> Result<Numbers> {
    let elements = x.write()?;
    let copy = stream.alloc_copy(&x); //~ error[E0502]: cannot borrow `x` as immutable
    elements[0] = 1;
    copy
}

pub fn sending_a_guard_that_is_bound_to_its_thread(stream: &Stream) {
    let guard = stream.make_current();
    thread::spawn(move || drop(guard)); //~ error[E0277]: `*const ()` cannot be sent between threads safely
}

pub fn a_raw_write_while_the_scope_reads(stream: &Stream, mut x: Numbers) -> Result<()> {
    stream.borrow_raw(|scope| {
        scope.read(&x)?;
        scope.write(&mut x).map(drop) //~ error[E0502]: cannot borrow `x` as mutable
    })
}

pub fn tracked_work_on_what_a_raw_scope_writes(stream: &Stream, mut x: Numbers) -> Result<Vec<u32>> {
    stream.borrow_raw(|scope| {
        scope.write(&mut x)?;
        stream.download(&x) //~ error[E0502]: cannot borrow `x` as immutable
    })
}

pub fn a_buffer_that_is_dropped_before_its_raw_scope(stream: &Stream) -> Result<()> {
    stream.borrow_raw(|scope| {
        let x = stream.alloc::<u32>(1)?;
        scope.read(&x).map(drop) //~ error[E0597]: `x` does not live long enough
    })
}

pub fn skipping_the_tracking_in_safe_code(x: Numbers) {
    x.untracked(); //~ error[E0133]: call to unsafe function
}

pub struct Local;

impl tidegate::Writable<Local> for SharedSlice<u8> {} //~ error[E0277]: the trait bound `SharedSlice<u8>:

#[kernel]
pub fn double(x: &[u32], y: PerThread<u32>) {
    y.for_each(|(i, y)| *y = 2 * x[i]);
}

pub fn an_argument_of_another_type(module: &Module, stream: &Stream, x: Buffer<f32>, mut y: Numbers) -> Result<()> {
    stream.launch(&module.get(double)?, LaunchConfig::new(1, 1), (&x, &mut y)) //~ error[E0277]: the trait bound
}

pub fn an_output_that_is_only_lent(module: &Module, stream: &Stream, x: Numbers, y: Numbers) -> Result<()> {
    stream.launch(&module.get(double)?, LaunchConfig::new(1, 1), (&x, &y)) //~ error[E0277]: the trait bound
}

pub fn too_few_arguments(module: &Module, stream: &Stream, x: Numbers) -> Result<()> {
    stream.launch(&module.get(double)?, LaunchConfig::new(1, 1), (&x,)) //~ error[E0277]: the trait bound
}

pub fn a_name_that_is_left_out(stream: &Stream, kernel: &KernelOf<double>, x: Numbers) -> Result<()> {
    stream.launch(kernel, LaunchConfig::new(1, 1), double::Args { x: &x }) //~ error[E0063]: missing field `y`
}

pub fn a_name_that_is_no_parameters(x: Numbers, mut y: Numbers) {
    let _: double<_, _> = double::Args { x: &x, y: &mut y, z: 1 }; //~ has no field named `z`
}

pub fn a_named_output_that_is_only_lent(stream: &Stream, kernel: &Scale, x: Numbers, y: Numbers) -> Result<()> {
    stream.launch(kernel, LaunchConfig::new(1, 1), double::Args { x: &x, y: &y }) //~ `&Buffer<u32>` cannot be passed for the parameter `Out<u32>`
}

pub fn a_named_argument_of_another_type(stream: &Stream, kernel: &Scale, mut y: Numbers) -> Result<()> {
    stream.launch(kernel, LaunchConfig::new(1, 1), double::Args { x: 1u8, y: &mut y }) //~ `u8` cannot be passed for the parameter `In<u32>`
}

pub fn one_buffer_under_two_names(stream: &Stream, kernel: &Scale, mut x: Numbers) -> Result<()> {
    stream.launch(kernel, LaunchConfig::new(1, 1), double::Args { x: &x, y: &mut x }) //~ error[E0502]: cannot borrow
}

pub fn an_argument_with_no_tuple(stream: &Stream, kernel: &KernelOf<twice>, mut y: Numbers) -> Result<()> {
    stream.launch(kernel, LaunchConfig::new(1, 1), &mut y) //~ the kernel takes `(Out<u32>,)`
}

pub fn storing_a_kernel_as_one_of_other_types(module: &Module) -> Result<KernelOf<twice>> {
    module.get(double) //~ error[E0308]: mismatched types
}

#[kernel]
unsafe fn wild(_: *mut u32) {}

pub fn an_unsafe_kernel_in_safe_code(module: &Module) {
    _ = module.get(wild); //~ error[E0308]: mismatched types
}

pub fn an_unsafe_kernel_with_no_unsafe(module: &Module) {
    _ = module.get_unchecked(wild); //~ error[E0133]: call to unsafe function
}

#[kernel]
fn alias(_: &mut [u32]) {}

pub fn one_mutable_slice_for_every_thread(module: &Module) {
    _ = module.get(alias); //~ error[E0277]: a kernel cannot be passed `&mut [u32]`
}

#[kernel]
fn keep(_: &'static [u32]) {}

pub fn an_argument_that_outlives_its_launch(module: &Module) {
    _ = module.get(keep); //~ error: implementation of `Fn` is not general enough
}

#[kernel]
pub fn twice(y: PerThread<u32>) {
    _ = y.mine();
    _ = y.mine(); //~ error[E0382]: use of moved value: `y`
}

#[kernel]
pub fn returning() -> u32 {} //~ error: a kernel returns nothing

#[kernel]
pub fn unlisted<T>() {} //~ error: list the instances of a generic kernel

#[tidegate_device::address_space(shared)]
pub static POINTERS: [&'static [u32]; 2] = [&[], &[]];

pub fn reading_a_shared_static_that_has_no_value() -> usize {
    POINTERS[0].len() //~ error[E0133]: use of extern static is unsafe
}

#[kernel]
pub fn keeping_shared_memory_in_a_static() {
    static KEPT: std::sync::OnceLock<&'static Atomic<u32>> = std::sync::OnceLock::new();
    _ = KEPT.set(shared![u32].atomic()); //~ error[E0308]: mismatched types
}

pub static KEPT_CELL: std::sync::OnceLock<&AtomicCell<u32>> = std::sync::OnceLock::new(); //~ cannot be shared between threads

#[kernel]
pub fn giving_a_cell_to_a_real_thread(out: &Cell<u32>) {
    let atomic = out.atomic().scoped::<tidegate_device::atomic::SystemScope>();
    std::thread::scope(|scope| _ = scope.spawn(|| atomic.load(Ordering::Relaxed))); //~ cannot be shared between threads
}

#[kernel]
pub fn using_a_late_argument_before_the_wait(x: Late<&[Cell<u32>]>) {
    x[0].set(1); //~ error[E0608]: cannot index
}

#[kernel(instances(<u32>, <f32>))]
pub fn clear_late<T: Pod>(_out: Late<&[Cell<T>]>) {}

pub fn a_late_output_that_is_only_lent(stream: &Stream, kernel: &KernelOf<clear_late<f32>>, x: Buffer<f32>) -> Result<()> {
    stream.launch(kernel, LaunchConfig::new(1, 1), clear_late::Args { _out: &x }) //~ `&Buffer<f32>` cannot be passed for the parameter `Out<f32>`
}

#[kernel(instances(<Late<&'static [u32]>>))]
fn keep_any<T>(_: T) {}

pub fn a_late_argument_of_an_instance_that_outlives_its_launch(module: &Module) {
    _ = module.get(keep_any::<Late<&'static [u32]>>); //~ error: implementation of `Fn` is not general enough
}

mod tiles {
    use tidegate_device::bf16;
    use tidegate_device::pipeline::{Group, Sender, Staging};
    use tidegate_device::tile::{At, SharedTile, TensorMap, Tile};

    type Square = SharedTile<'static, bf16, 64, 64>;

    pub fn free_a_stage_in_use(a: Square, b: Square) {
        let running = a.view().times(b).start();
        drop(a); //~ error[E0505]
        _ = running.wait();
    }

    pub fn read_running_sums(a: Square, b: Square) {
        _ = a.times(b).start().sums; //~ error[E0616]
    }

    pub fn unequal_depths(a: Square, b: SharedTile<'static, bf16, 128, 64>) {
        _ = a.times(b); //~ error[E0308]
    }

    pub fn a_consumer_sends(group: &Group, sender: &mut Sender<bf16, 64, 64>, from: TensorMap<bf16>) {
        sender.load(group, from, At::new(0, 0)); //~ error[E0308]
    }

    pub fn store_to_what_is_only_read(group: &Group, staging: &mut Staging, to: TensorMap<f32>) {
        staging.store(group, Tile::<f32, 64, 64>::zeros(), to, At::new(0, 0)); //~ error[E0308]
    }

    pub fn read_a_matrix_that_is_written(x: &mut tidegate::Buffer<bf16>) -> tidegate::Result<()> {
        let read = x.matrix(8, 8)?;
        let written = x.matrix_mut(8, 8)?; //~ error[E0502]
        Ok(drop((read, written)))
    }
}
