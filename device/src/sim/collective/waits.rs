//! What each thread of a block is waiting for, and at which line.

use super::group::GroupCall;
use super::operation::Call;
use crate::backend::position::Thread;
use crate::backend::report::{KernelReport, Site, SourceLine};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Barrier,
    Warp(Call),
    Group(GroupCall),
    /// The number of an mbarrier, and a parity.
    Phase(u8, u8),
    /// To be told which lanes are at the same line.
    ActiveLanes,
}

/// By thread.
#[derive(Default)]
pub struct Waits(pub Vec<Option<(Wait, Site)>>);

impl Waits {
    #[inline]
    pub fn set(&mut self, thread: Thread, wait: Option<(Wait, Site)>) {
        self.0[thread.index()] = wait;
    }

    pub fn of(&self, thread: Thread) -> Option<Wait> {
        self.0[thread.index()].map(|(wait, _)| wait)
    }

    pub fn line_of(&self, thread: Thread) -> Option<SourceLine> {
        self.0[thread.index()].and_then(|(_, site)| SourceLine::of(site))
    }

    /// Whether `thread` waits at another place than `site`.
    #[inline]
    pub fn is_elsewhere(&self, thread: Thread, site: Site) -> bool {
        self.0[thread.index()].is_some_and(|(_, theirs)| !std::ptr::eq(theirs, site) && theirs != site)
    }

    /// The threads that wait.
    pub fn all(&self) -> impl Iterator<Item = (Thread, Wait)> {
        Thread::all(self.0.len()).filter_map(|thread| Some((thread, self.of(thread)?)))
    }

    /// Adds what each of `threads` is doing, given that it has ended unless it waits.
    #[cold]
    pub fn describe(&self, report: Box<KernelReport>, threads: impl IntoIterator<Item = Thread>) -> Box<KernelReport> {
        threads.into_iter().fold(report, |report, thread| {
            let action = match self.of(thread) {
                None => "has returned".into(),
                Some(Wait::Warp(Call { operation, mask })) => {
                    format!("waits in {} with the mask {mask:#010x}", operation.name())
                }
                Some(Wait::Group(call)) => format!("waits in {}", call.name()),
                Some(Wait::Phase(number, parity)) => format!("waits for mbarrier {number}, with parity {parity}"),
                Some(Wait::Barrier | Wait::ActiveLanes) => "waits at a barrier".into(),
            };
            report.with(thread.in_running_block(), action, self.line_of(thread))
        })
    }
}
