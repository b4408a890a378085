//! The word of a cooperative launch's barrier, and what is reported when a block never arrives.
//!
//! `thread::sync_grid` does the waiting itself, with atomics. This only counts each block's calls, to say why a wait cannot end.

use std::cell::Cell;
use std::rc::Rc;

use crate::backend::report::{Finding, KernelBug, KernelReport, KernelThread, Site, SourceLine};

const ADVICE: &str = "have every block call `sync_grid` equally often, even one that has no work left";

#[derive(Default)]
pub struct GridBarrier {
    /// Threads keep its address while the launch's state is borrowed, so it lies apart from that.
    word: Rc<Cell<u32>>,
    /// The first to reach the latest barrier, and where.
    furthest: Option<(Calls, Site)>,
    /// The first block to end. Any other that has ended made as many calls.
    ended: Option<Calls>,
}

/// How often a block has called `sync_grid`, with its first thread.
#[derive(Clone, Copy)]
pub struct Calls {
    pub by: KernelThread,
    pub count: u64,
}

impl GridBarrier {
    pub fn word(&self) -> *mut u32 {
        self.word.as_ptr()
    }

    /// `calls` counts this one.
    pub fn arrive(&mut self, calls: Calls, site: Site) -> Finding {
        if self.furthest.is_none_or(|(furthest, _)| furthest.count < calls.count) {
            self.furthest = Some((calls, site));
        }
        self.ended.map_or(Ok(()), |ended| self.check_ended(ended))
    }

    pub fn end_block(&mut self, calls: Calls) -> Finding {
        self.ended.get_or_insert(calls);
        self.check_ended(calls)
    }

    /// Adds one of `blocks` that others wait for, if there is one.
    #[cold]
    pub fn describe(&self, report: Box<KernelReport>, blocks: impl Iterator<Item = Calls>) -> Box<KernelReport> {
        let Some((furthest, site)) = self.furthest else { return report };
        match blocks.filter(|it| it.count < furthest.count).min_by_key(|it| it.by.block) {
            Some(late) => report.with(late.by, "has yet to reach the grid's barrier", SourceLine::of(site)),
            None => report,
        }
    }

    fn check_ended(&self, ended: Calls) -> Finding {
        let Some((furthest, site)) = self.furthest.filter(|(furthest, _)| furthest.count > ended.count) else {
            return Ok(());
        };
        let problem =
            format!("a block ends after {} of the grid's barriers, and another reaches one more", ended.count);
        let report = KernelBug::DivergentBarrier.report(problem, ADVICE).with(ended.by, "has returned", None);
        Err(report.with(furthest.by, "waits in `sync_grid`", SourceLine::of(site)))
    }
}
