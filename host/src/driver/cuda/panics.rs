//! The report of a kernel's panic. The kernel leaves it in host memory, which can still be read after the fault.

use std::sync::{PoisonError, RwLock};

use tidegate_device::__private::{PanicRecord, advice};

use crate::driver::HostMapping;
use crate::error::{KernelBug, KernelReport, KernelThread, SourceLine};
use crate::id::DeviceId;

/// Each open device's record, which is never freed. It is here for whichever call first sees the fault.
static RECORDS: RwLock<Vec<(DeviceId, HostMapping)>> = RwLock::new(Vec::new());

pub fn record_of(device: DeviceId) -> Option<HostMapping> {
    let records = RECORDS.read().unwrap_or_else(PoisonError::into_inner);
    records.iter().find(|(owner, _)| *owner == device).map(|&(_, record)| record)
}

/// `record` must be zeroed pinned memory of a record's size, which is never freed.
pub fn register(device: DeviceId, record: HostMapping) {
    RECORDS.write().unwrap_or_else(PoisonError::into_inner).push((device, record));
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
                KernelReport::new(KernelBug::StackOverflow, &kernel, "a thread recurses too deeply", advice::STACK);
            Some(report.with(thread, "runs out", None))
        }
        line => {
            let advice = "see that line; the simulated device also gives the message";
            let report = KernelReport::new(KernelBug::Panic, &kernel, "a GPU keeps no message", advice);
            Some(report.with(thread, "panics", Some(SourceLine::new(&text(&record.file), line))))
        }
    }
}
