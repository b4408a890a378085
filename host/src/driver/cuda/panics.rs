//! Word of a kernel's panic. It is left in host memory, which can still be read after the fault.

use std::ptr;
use std::sync::{PoisonError, RwLock};

use cust::sys::CUmodule;
use tidegate_device::__private::{PanicRecord, STACK_ADVICE};

use super::scope::{Scope, call};
use super::{Cuda, ffi};
use crate::driver::{HostCaching, HostMapping, MemoryCalls, RawStream};
use crate::error::{KernelBug, KernelReport, KernelThread, Result, SourceLine};
use crate::id::DeviceId;

/// Each open device's record, which is never freed. It is here for whichever call first meets the fault.
static RECORDS: RwLock<Vec<(DeviceId, HostMapping)>> = RwLock::new(Vec::new());

fn record_of(device: DeviceId) -> Option<HostMapping> {
    let records = RECORDS.read().unwrap_or_else(PoisonError::into_inner);
    records.iter().find(|(owner, _)| *owner == device).map(|&(_, record)| record)
}

impl Cuda {
    pub(super) fn allocate_panic_record(&self) -> Result<()> {
        if let Some(record) = self.allocate_host(size_of::<PanicRecord>(), HostCaching::Ordinary)? {
            // SAFETY: the memory is new, and of that size.
            unsafe { record.host.as_ptr::<PanicRecord>().write_bytes(0, 1) };
            RECORDS.write().unwrap_or_else(PoisonError::into_inner).push((self.info.id, record));
        }
        Ok(())
    }

    /// Tells a module where the record is, if it can panic.
    ///
    /// # Safety
    /// The module and the stream must be alive, and no kernel of the module launched.
    pub(super) unsafe fn connect_panics(&self, scope: &Scope, module: CUmodule, stream: RawStream) -> Result<()> {
        let Some(record) = record_of(self.info.id).map(|record| record.device.get()) else { return Ok(()) };
        let (name, stream, mut variable, mut bytes) = (PanicRecord::VARIABLE.as_ptr(), stream.0 as _, 0, 0);
        // SAFETY: the pointers are to locals, which outlive the copy, and the variable is of their size.
        unsafe {
            let found = call!(scope, cuModuleGetGlobal_v2(&mut variable, &mut bytes, module, name) unless NOT_FOUND)?;
            if found.is_some() && bytes == size_of_val(&record) {
                call!(scope, cuMemcpyHtoDAsync_v2(variable, ptr::from_ref(&record).cast(), bytes, stream))?;
                call!(scope, cuStreamSynchronize(stream))?;
            }
        }
        Ok(())
    }
}

/// The panic or the stack overflow that made `device` fault, if one did.
pub fn report(device: DeviceId) -> Option<Box<KernelReport>> {
    // SAFETY: the record stays mapped, any bytes are one, and a device that has faulted writes no more.
    let record = unsafe { record_of(device)?.host.as_ptr::<PanicRecord>().read_volatile() };
    let text = |padded: &[u8]| String::from_utf8_lossy(padded).trim_end_matches('\0').to_owned();
    let (kernel, thread) = (text(&record.kernel), KernelThread::new(record.block, record.thread));
    match record.line {
        0 => None,
        PanicRecord::STACK_OVERFLOW => {
            let report =
                KernelReport::new(KernelBug::StackOverflow, &kernel, "a thread recurses too deeply", STACK_ADVICE);
            Some(report.with(thread, "runs out", None))
        }
        line => {
            let advice = "see that line; the simulated device also gives the message";
            let report = KernelReport::new(KernelBug::Panic, &kernel, "a GPU keeps no message", advice);
            Some(report.with(thread, "panics", Some(SourceLine::new(&text(&record.file), line))))
        }
    }
}
