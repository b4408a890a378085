//! How much memory the host has for this process.

use once_cell::sync::Lazy;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::size::GIB;

/// For a system that does not say.
const GUESS: usize = 16 * GIB;

/// The machine's memory, or the limit of the process's control group if that is less, as it is in a container.
pub fn memory_bytes() -> usize {
    static BYTES: Lazy<usize> = Lazy::new(|| ask_system().unwrap_or(GUESS));
    *BYTES
}

fn ask_system() -> Option<usize> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let group = system.process(pid).and_then(|process| process.cgroup_limits());
    usize::try_from(group.map_or(system.total_memory(), |group| group.total_memory)).ok().filter(|&bytes| bytes > 0)
}
