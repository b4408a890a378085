//! A launch as it is described to the simulated device: Rust to run, and what that may reach.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use spin::mutex::SpinMutex;
pub use tidegate_device::__private::Reach;
use tidegate_device::__private::{Finding, Launch};

use super::handles::{Access, Extent};
use crate::id::{DeviceAddress, HostAddress};

/// Where code that runs on the host finds what is at a device address.
pub type Locate = fn(DeviceAddress) -> HostAddress;

/// Runs all of a launch. A graph runs it many times. The machine runs one thing at a time,
/// so the lock is never contended, and is there only because a plain argument need not be `Sync`.
pub type SimCode = Arc<SpinMutex<dyn Fn(&Launch<'_>) -> Finding + Send>>;

#[derive(Clone)]
pub struct SimLaunch {
    pub hold: Hold,
    pub operands: Vec<SimOperand>,
    pub sim_kernel: Arc<SimKernel>,
    /// It may be called only while the operands are its own.
    pub code: SimCode,
}

impl SimLaunch {
    /// A launch of `body`, which reaches the bytes of `operands` and no others.
    pub fn of_body(operands: &[(Extent, Access)], body: impl Fn() + Send + 'static) -> Self {
        let operand =
            |(position, &(extent, access))| SimOperand { extent, access, position, cache: None, members: None };
        let parameters = vec![SimParameter { name: None, element_bytes: 1, reach: Reach::Borrowed }; operands.len()];
        Self {
            hold: Hold::None,
            operands: operands.iter().enumerate().map(operand).collect(),
            sim_kernel: Arc::new(SimKernel::of_body(parameters)),
            code: Arc::new(SpinMutex::new(move |_: &Launch<'_>| {
                body();
                Ok(())
            })),
        }
    }
}

/// What keeps simulated work at the head of its stream while other streams go on.
#[derive(Clone, Copy, Debug)]
pub enum Hold {
    None,
    Delay(Duration),
    /// Until the 32-bit word at `released` is not zero, or for `bound` at most.
    Gate {
        released: DeviceAddress,
        bound: Duration,
    },
}

/// A buffer that a launch is given, or a page.
#[derive(Clone, Debug)]
pub struct SimOperand {
    pub extent: Extent,
    pub access: Access,
    /// Which parameter it is for.
    pub position: usize,
    /// Where its cache begins, if it is a page.
    pub cache: Option<DeviceAddress>,
    /// If it is the table of a set of pages, the pages. They are asked for at each launch, since a graph outlasts changes.
    pub members: Option<Members>,
}

pub type Members = Arc<dyn Membership>;

pub trait Membership: Debug + Send + Sync {
    fn extents(&self) -> Vec<Extent>;
}

/// What is the same for every launch of a kernel.
#[derive(Clone)]
pub struct SimKernel {
    pub code: Code,
    /// The stack that it asks for, or zero.
    pub stack_bytes: usize,
    /// The compute capability whose form of tiles it runs.
    pub capability: (u32, u32),
    pub parameters: Vec<SimParameter>,
}

impl SimKernel {
    pub fn of_body(parameters: Vec<SimParameter>) -> Self {
        Self { code: Code::Body, stack_bytes: 0, capability: (0, 0), parameters }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Code {
    /// A `#[kernel]` that is a safe function.
    Safe,
    /// One that is an `unsafe fn`.
    Unsafe,
    /// One of tidegate's own, whose threads are not checked.
    Builtin,
    /// A stand-in for the whole launch.
    Body,
}

/// One parameter, as the code takes it.
#[derive(Clone, Copy, Debug)]
pub struct SimParameter {
    /// Those of a body have none.
    pub name: Option<&'static str>,
    pub element_bytes: usize,
    pub reach: Reach,
}
