//! Checks each access against the region of memory that it lies in, and words the reports.

use std::ops::Range;

use super::access::{Access, Kind, Stamp};
use super::asynchronous::Diagnosis;
use super::order::Order;
use super::shadow::Shadow;
use crate::backend::config::{Argument, Launch, POISON};
use crate::backend::position::{BlockNumber, Thread};
use crate::backend::report::{Finding, KernelBug, KernelReport, Site, SourceLine, advice};
use crate::backend::shared::{is_in_static, is_shared};
use crate::operations::Scope;

pub struct Checker<'a> {
    launch: &'a Launch<'a>,
    pub order: Order,
    /// The arguments by address, and then the running block's shared memory. Whatever lies in none, such as a local or a
    /// static, is not checked.
    regions: Vec<Region>,
    arguments: usize,
    /// What the shared memory of ended blocks has left, the first that each made on top.
    spare: Vec<Shadow>,
    /// The two that were used last, since loops often alternate.
    recent: [usize; 2],
    /// The first read of unwritten memory, and if that was shared, its block. It is held back, because a write that races
    /// with it may yet come, and is the better report.
    unwritten_read: Option<(Box<KernelReport>, Option<BlockNumber>)>,
}

pub struct Region {
    addresses: Range<usize>,
    base: usize,
    element_bytes: usize,
    owner: Owner,
    /// An argument's is made on first use.
    shadow: Option<Shadow>,
}

enum Owner {
    Argument {
        name: &'static str,
        is_writable: bool,
    },
    /// Dynamic memory has no site. It `is_all_seen` until the kernel has had a raw pointer to it.
    Block {
        site: Option<Site>,
        is_all_seen: bool,
    },
}

impl<'a> Checker<'a> {
    pub fn new(launch: &'a Launch<'a>) -> Self {
        let region = |&Argument { name, ref addresses, base, element_bytes, is_writable }: &Argument| Region {
            addresses: addresses.clone(),
            base,
            element_bytes,
            owner: Owner::Argument { name, is_writable },
            shadow: None,
        };
        let arguments = launch.checked.unwrap_or_default().iter().filter(|argument| !argument.addresses.is_empty());
        let mut regions: Vec<_> = arguments.map(region).collect();
        regions.sort_by_key(|region| region.addresses.start);
        let (arguments, order) = (regions.len(), Order::default());
        Self { launch, order, regions, arguments, spare: Vec::new(), recent: [0; 2], unwritten_read: None }
    }

    pub fn add_shared(&mut self, site: Option<Site>, start: *const u8, bytes: usize, element_bytes: usize) {
        let (base, owner) = (start.addr(), Owner::Block { site, is_all_seen: true });
        let shadow = Some(Shadow::reusing(self.spare.pop(), base, bytes));
        self.regions.push(Region { addresses: base..base + bytes, base, element_bytes, owner, shadow });
    }

    /// Notes that the shared memory at `start` may be written unseen.
    pub fn assume_written(&mut self, start: *const u8) {
        let Some(found) = self.find(start.addr()) else { return };
        if let Owner::Block { is_all_seen, .. } = &mut self.regions[found].owner {
            *is_all_seen = false;
        }
    }

    pub fn enter_block(&mut self, block: BlockNumber, saved: &mut Vec<Region>) {
        self.order.enter_block(block);
        self.regions.append(saved);
    }

    pub fn pause_block(&mut self, saved: &mut Vec<Region>) {
        saved.extend(self.regions.drain(self.arguments..));
        self.order.pause_block();
    }

    pub fn end_block(&mut self) -> Finding {
        self.spare.extend(self.regions.drain(self.arguments..).rev().filter_map(|region| region.shadow));
        let ended = Some(self.order.running.number);
        self.unwritten_read.take_if(|(_, block)| *block == ended).map_or(Ok(()), |(report, _)| Err(report))
    }

    /// What to report of a launch that ended with `finding`. Any bug but a race may have come of reading poison.
    pub fn conclude(&mut self, finding: Finding) -> Finding {
        let is_cause = finding.as_ref().is_err_and(|report| {
            use KernelBug::*;
            matches!(report.bug, Race | DivergentBarrier | WrongMask)
                || matches!(report.bug, EarlyRead | EarlyReuse | WrongParity | WrongByteCount | DivergentGroup)
        });
        self.unwritten_read.take().filter(|_| !is_cause).map_or(finding, |(report, _)| Err(report))
    }

    /// Checks an access that `thread` is about to make.
    #[inline]
    pub fn access(&mut self, thread: Thread, access: Access) -> Finding {
        let Access { start, bytes, alignment, mut kind, site } = access;
        let found = self.find(start.addr());
        if let Some(scope) = kind.scope() {
            // Shared memory must leave nothing behind for the whole launch.
            let is_in_block = found.map_or_else(|| is_in_static(start.addr()), |found| found >= self.arguments);
            self.order.atomic(thread, start.addr(), kind, if is_in_block { Scope::Block } else { scope });
        }
        let stamp = Stamp { block: self.order.running.number, thread, time: self.order.now, kind, site };
        let Some(found) = found else {
            return if bytes > 0 && is_shared(start.addr()) { Err(self.report_stray(stamp)) } else { Ok(()) };
        };
        let Region { addresses, owner, shadow, .. } = &mut self.regions[found];
        if let (Owner::Block { .. }, Kind::Load(scope) | Kind::Store(scope) | Kind::Update(scope)) = (&owner, &mut kind)
        {
            // No other block can reach it, so every scope is wide enough.
            *scope = Scope::Device;
        }
        let stamp = Stamp { kind, ..stamp };
        let (mut address, end) = (start.addr(), (start.addr() + bytes).min(addresses.end));
        let mut is_written = false;
        if !matches!(owner, Owner::Argument { is_writable: false, .. }) {
            let shadow = shadow.get_or_insert_with(|| Shadow::new(addresses.start, addresses.len()));
            is_written = true;
            while address < end {
                let (history, grain) = shadow.at(address, alignment);
                is_written &= history.is_written();
                if let Err(earlier) = history.add(stamp, &self.order) {
                    return Err(self.report_race(found, address, [earlier, stamp], is_written));
                }
                address += grain;
            }
        }
        if !is_written && kind.reads() {
            self.look_for_poison(found, access, stamp);
        }
        Ok(())
    }

    #[cold]
    fn report_stray(&self, stamp: Stamp) -> Box<KernelReport> {
        let problem = "the address is in shared memory, but not in this block's";
        let advice = "keep no reference to shared memory past its block, and check the index of a raw pointer";
        self.describe(KernelBug::OutOfBounds.report(problem, advice), stamp)
    }

    #[inline]
    fn find(&mut self, address: usize) -> Option<usize> {
        let has_it = |index: &usize| self.regions.get(*index).is_some_and(|region| region.addresses.contains(&address));
        if let Some(recent) = self.recent.into_iter().find(has_it) {
            return Some(recent);
        }
        let argument =
            self.regions[..self.arguments].partition_point(|region| region.addresses.start <= address).checked_sub(1);
        let found = (self.arguments..self.regions.len()).chain(argument).find(has_it)?;
        self.recent = [found, self.recent[0]];
        Some(found)
    }

    /// For a read of which some part has had no write in this launch.
    fn look_for_poison(&mut self, region: usize, Access { start, bytes, .. }: Access, stamp: Stamp) {
        let Launch { unwritten, shared_poison, .. } = *self.launch;
        let Region { owner, shadow, element_bytes, .. } = &mut self.regions[region];
        let (is_shared, poison) = match owner {
            Owner::Argument { .. } if !unwritten.is_empty() => (false, POISON),
            Owner::Block { is_all_seen: true, .. } => (true, shared_poison),
            _ => return,
        };
        // SAFETY: the access is about to read these bytes.
        let value = unsafe { std::slice::from_raw_parts(start, bytes) };
        let step = (*element_bytes).clamp(1, bytes.max(1));
        let mut poisoned = value.chunks(step).filter(|element| element.iter().all(|&byte| byte == poison));
        let Some(element) = poisoned.find(|element| {
            let address = element.as_ptr().addr();
            let next = unwritten.get(unwritten.partition_point(|range| range.end <= address));
            // An update has just counted as a write, and is one element, which the caller found unwritten.
            let is_seen_written =
                !stamp.kind.writes() && shadow.as_mut().is_some_and(|it| it.at(address, usize::MAX).0.is_written());
            !is_seen_written && (is_shared || next.is_some_and(|range| range.contains(&address)))
        }) else {
            return;
        };
        let address = element.as_ptr().addr();
        if is_shared {
            // The launch will fail in any case, and with zeros it is likelier to get as far as a racing write.
            // SAFETY: these are cells of shared memory.
            unsafe { start.cast_mut().write_bytes(0, bytes) };
        }
        if self.unwritten_read.is_some() {
            return;
        }
        let advice = if is_shared { advice::UNWRITTEN_SHARED } else { advice::UNWRITTEN_BUFFER };
        let problem = format!("nothing has written {}", self.regions[region].element_at(address));
        let report = KernelBug::UnwrittenRead.report(problem, advice);
        self.unwritten_read = Some((self.describe(report, stamp), is_shared.then_some(stamp.block)));
    }

    #[cold]
    fn report_race(
        &self,
        region: usize,
        address: usize,
        [earlier, later]: [Stamp; 2],
        is_written: bool,
    ) -> Box<KernelReport> {
        if region >= self.arguments && (earlier.is_asynchronous() || later.is_asynchronous()) {
            let Diagnosis { bug, problem, advice, wait } = self.order.diagnose(&earlier, &later, is_written);
            let mut report = bug.report(format!("{problem} {}", self.regions[region].element_at(address)), advice);
            if let Some((thread, site)) = wait {
                report = report.with(thread.in_running_block(), "waits", SourceLine::of(site));
            }
            return self.describe(self.describe(report, earlier), later);
        }
        let problem = format!("nothing orders these two accesses to {}", self.regions[region].element_at(address));
        let advice = if earlier.kind.scope().is_some() && later.kind.scope().is_some() {
            "an atomic in a block's scope is not atomic to other blocks; use the device's scope"
        } else if earlier.is_asynchronous() || later.is_asynchronous() {
            "nothing orders a tile's store with another, so let one group of one block store each tile, once"
        } else if earlier.block != later.block {
            "no barrier spans blocks but `thread::sync_grid()`, so put that between the two, or give each element to one \
             block, or update it atomically, or hand it over with atomics that release and acquire"
        } else if earlier.site == later.site {
            "give each element to one thread, or update it atomically"
        } else if earlier.thread.warp() == later.thread.warp() {
            "put `thread::sync_threads()` between the two, or `Lanes::sync` if only one warp is ever involved"
        } else {
            "put `thread::sync_threads()` between the two, or update the element atomically"
        };
        self.describe(self.describe(KernelBug::Race.report(problem, advice), earlier), later)
    }

    fn describe(&self, report: Box<KernelReport>, Stamp { block, thread, kind, site, .. }: Stamp) -> Box<KernelReport> {
        let action = match kind {
            Kind::Write => "writes it",
            Kind::LoadBox(_) => "starts a load into it",
            Kind::StoreBox => "starts a store to it",
            Kind::Read => "reads it",
            Kind::StoreSource => "starts a store from it",
            Kind::Product => "starts a product that reads it",
            Kind::Load(_) => "reads it atomically",
            Kind::Store(_) => "writes it atomically",
            Kind::Update(_) => "updates it atomically",
        };
        report.with(self.launch.shape().identify(block, thread), action, SourceLine::of(site))
    }
}

impl Region {
    fn element_at(&self, address: usize) -> String {
        let index = (address - self.base) / self.element_bytes.max(1);
        match &self.owner {
            Owner::Argument { name, .. } => format!("element {index} of `{name}`"),
            Owner::Block { site: Some(site), .. } => {
                format!("element {index} of the shared memory at {}:{}", site.file(), site.line())
            }
            Owner::Block { site: None, .. } => format!("element {index} of dynamic shared memory"),
        }
    }
}
