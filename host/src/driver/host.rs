//! How much memory the host has for this process.

use std::fs;
use std::path::Path;

use once_cell::sync::Lazy;

/// The machine's memory, or the limit of the process's control group if that is less, as it is in a container.
pub fn memory_bytes() -> usize {
    static BYTES: Lazy<usize> = Lazy::new(|| {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        physical_bytes().min(group_limit(&groups, Path::new("/sys/fs/cgroup")).unwrap_or(usize::MAX))
    });
    *BYTES
}

fn physical_bytes() -> usize {
    // SAFETY: it only reads a number, and gives -1 for a name that the system does not know.
    let number = |name| usize::try_from(unsafe { libc::sysconf(name) }).unwrap_or(usize::MAX);
    number(libc::_SC_PHYS_PAGES).saturating_mul(number(libc::_SC_PAGESIZE))
}

/// The lowest limit on any of `groups` or their ancestors. Each line is `number:controllers:path`, and version 2 of control
/// groups names no controller. A container may have its own group at the `root`, whatever the path says.
fn group_limit(groups: &str, root: &Path) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let file = match controllers {
            "" => "memory.max",
            _ if controllers.split(',').any(|controller| controller == "memory") => "memory.limit_in_bytes",
            _ => return None,
        };
        let read = |group| fs::read_to_string(root.join(controllers).join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(path).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_group_and_its_ancestors_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "3000\n"),
            ("pod/job/memory.max", "max\n"),
            ("pod/job/step/memory.max", "4000\n"),
            ("memory/memory.limit_in_bytes", "5000\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, limit)).unwrap();
        }
        assert_eq!(group_limit("0::/pod/job/step\n", root.path()), Some(3000));
        assert_eq!(group_limit("5:cpu:/pod\n4:memory:/docker/f71c\n0::/\n", root.path()), Some(5000));
        assert_eq!(group_limit("0::/\n", root.path()), None);
    }
}
