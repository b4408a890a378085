//! Putting a named group to sleep, and waking it, on every device that has some of it.
//!
//! To PyTorch's statistics, history and snapshots, a sleep frees the group's tensors and then unmaps their pages, and a wake
//! maps them and allocates them again. So the allocated bytes never exceed the reserved, and every tool that reads those stays
//! right. The tensors themselves stay in the table of live blocks.

#![forbid(unsafe_code)]

use tidegate::__private::record_stream_for_group;
use tidegate::{Contents, Error, MemoryGroup};

use super::allocator::Allocator;
use super::groups;
use super::types::PoolId;
use crate::failure::{Failure, Result, Status, lock};
use crate::tensor::GroupId;

/// If it fails on one device, it wakes the group again on the others.
pub fn sleep(id: GroupId, contents: Contents) -> Result<()> {
    let named = groups::named(id)?;
    let (mut is_asleep, parts) = (lock(&named.is_asleep), parts_of(id));
    if parts.iter().any(|(allocator, _)| allocator.state().has_sent_from(id, allocator.device)) {
        return Err(Failure::invalid(format!(
            "memory group `{}` cannot sleep while it has a tensor that was sent to another process; delete that tensor in \
             both processes, or send a copy that was made outside the group",
            named.name
        )));
    }
    for (done, (allocator, group)) in parts.iter().enumerate() {
        allocator.sleep(id, group, contents).inspect_err(|_| {
            parts[..done].iter().filter(|_| !*is_asleep).for_each(|(allocator, group)| _ = allocator.wake(id, group));
        })?;
    }
    *is_asleep = true;
    Ok(())
}

/// If it fails on one device, it puts the group back to sleep on the others.
pub fn wake(id: GroupId) -> Result<()> {
    let named = groups::named(id)?;
    let (mut is_asleep, mut woken) = (lock(&named.is_asleep), Vec::new());
    for (allocator, group) in parts_of(id) {
        match allocator.wake(id, &group) {
            Ok(contents) => woken.extend(contents.map(|contents| (allocator, group, contents))),
            Err(failure) => {
                woken.iter().for_each(|(allocator, group, contents)| _ = allocator.sleep(id, group, *contents));
                return Err(failure);
            }
        }
    }
    *is_asleep = false;
    Ok(())
}

fn parts_of(id: GroupId) -> Vec<(&'static Allocator, MemoryGroup)> {
    Allocator::opened().filter_map(|allocator| Some((allocator, allocator.state().groups.get(&id)?.clone()))).collect()
}

impl Allocator {
    /// This device's part of a group, for an allocation. It is made if need be.
    pub fn awake_group(&self, id: GroupId) -> Result<MemoryGroup> {
        let known = self.state().groups.get(&id).cloned();
        let group = known.map_or_else(|| self.add_group(id), Ok)?;
        if self.state().is_asleep(Some(id)) { Err(refusal(group.name())) } else { Ok(group) }
    }

    fn add_group(&self, id: GroupId) -> Result<MemoryGroup> {
        let named = groups::named(id)?;
        let is_asleep = lock(&named.is_asleep);
        if *is_asleep {
            return Err(refusal(&named.name));
        }
        let group = MemoryGroup::new(self.device, &named.name)?;
        // Any stream may use a tensor, unannounced.
        record_stream_for_group(&group, &self.whole_device);
        Ok(self.state().groups.entry(id).or_insert_with(|| group.clone()).clone())
    }

    fn sleep(&self, id: GroupId, group: &MemoryGroup, contents: Contents) -> Result<()> {
        // What dead graphs have left need not be kept.
        self.release_pools(PoolId::SHARED)?;
        let peers = self.state().peers.clone();
        let readers = Self::opened().filter(|other| peers.contains(&other.device));
        readers.for_each(|reader| record_stream_for_group(group, &reader.whole_device));

        self.state().note_sleep(id, contents, self.device);
        group.sleep(contents).map_err(|error| {
            if !group.is_asleep() {
                self.state().note_wake(id, self.device);
            }
            let text = format!("memory group `{}` cannot sleep while a CUDA graph is being captured", group.name());
            if let Error::Capturing { .. } = error { Failure { status: Status::Capturing, text } } else { error.into() }
        })
    }

    /// Returns how it slept, unless it was awake.
    fn wake(&self, id: GroupId, group: &MemoryGroup) -> Result<Option<Contents>> {
        if let Err(error) = group.wake() {
            let Error::OutOfMemory { .. } = error else { return Err(error.into()) };
            self.state().stats.counters.retries += 1;
            self.release_pools(PoolId::SHARED)?;
            let count =
                |error: &_| self.state().stats.counters.ooms += i64::from(matches!(error, Error::OutOfMemory { .. }));
            group.wake().inspect_err(count)?;
        }
        Ok(self.state().note_wake(id, self.device))
    }
}

fn refusal(name: &str) -> Failure {
    Failure::invalid(format!("memory group `{name}` is asleep; wake it first"))
}
