//! A launch's operands, and reading their bytes.

use crate::driver::{Access, Extent, SimOperand, SimParameter};
use crate::id::DeviceAddress;
use crate::sim::address_space::host_address;
use crate::sim::checker::{Buffer, Contents};

/// A buffer or a page that a launch is given, with all that is known of it.
pub struct Operand<'a> {
    pub extent: Extent,
    pub access: Access,
    pub is_page: bool,
    /// The address of element 0, which for a page is its cache's.
    pub base: DeviceAddress,
    pub position: usize,
    pub parameter: SimParameter,
    pub buffer: Option<&'a Buffer>,
}

impl<'a> Operand<'a> {
    pub fn new(operand: &SimOperand, parameters: &[SimParameter], buffer: Option<&'a Buffer>) -> Self {
        let SimOperand { extent, access, position, cache, .. } = *operand;
        let (is_page, base) = (cache.is_some(), cache.unwrap_or(extent.start));
        Self { extent, access, is_page, base, position, parameter: parameters[position], buffer }
    }

    pub fn contents(&self) -> Option<&'a Contents> {
        self.buffer?.contents.as_ref()
    }

    /// Its parameter, for people.
    pub fn name(&self) -> String {
        self.parameter.name.map_or_else(|| format!("argument {}", self.position), |name| format!("`{name}`"))
    }

    /// Which element of its argument is at `address`, which may lie before or beyond that.
    pub fn element_at(&self, address: DeviceAddress) -> String {
        let offset = address.get().wrapping_sub(self.base.get()) as i64;
        format!("element {} of {}", offset.div_euclid(self.parameter.element_bytes as i64), self.name())
    }
}

/// Where two runs of bytes first have a pair that differs and `matters`.
pub fn first_difference(ours: &[u8], theirs: &[u8], matters: impl Fn((u8, u8)) -> bool) -> Option<usize> {
    // Whole chunks are compared by `memcmp`, which is quick in a debug build too.
    const CHUNK: usize = 1024;
    ours.chunks(CHUNK).zip(theirs.chunks(CHUNK)).enumerate().find_map(|(number, (ours, theirs))| {
        let theirs = Some(&theirs[..ours.len()]).filter(|&theirs| theirs != ours)?;
        let offset = ours.iter().zip(theirs).position(|(&our, &their)| our != their && matters((our, their)))?;
        Some(number * CHUNK + offset)
    })
}

/// # Safety
/// The memory must be the caller's alone while it uses the result.
pub unsafe fn bytes<'a>(extent: Extent) -> &'a mut [u8] {
    // SAFETY: the contract is the same.
    unsafe { std::slice::from_raw_parts_mut(host_address(extent.start).as_ptr(), extent.bytes) }
}
