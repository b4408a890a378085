//! Loads, stores and atomics, which the checker is shown first.

use std::panic::Location;
use std::sync::atomic::{self, AtomicU16, AtomicU32, AtomicU64, Ordering};

use bytemuck::{Pod, bytes_of};

use crate::backend::checker::{Access, Kind};
use crate::backend::report::{KernelBug, Site, SourceLine, advice};
use crate::backend::scheduler::{Idling, suspend};
use crate::backend::{position, run};
use crate::operations::{Scope, Update, Word};
use crate::paged::PageAccess;
use crate::ptr::AddressSpace;

fn access<T>(at: *const T, kind: Kind, site: Site) -> Access {
    Access { start: at.cast(), bytes: size_of::<T>(), alignment: align_of::<T>(), kind, site }
}

/// # Safety
/// `from` must be readable.
#[inline(always)]
#[track_caller]
pub unsafe fn get<T: Pod>(from: *const T) -> T {
    #[inline(never)]
    fn check(access: Access) {
        let is_spinning = run::check(|run| match run.idle(Idling::Read, access.site)? {
            true => Ok(true),
            false => run.checker.access(run.thread, access).map(|()| false),
        });
        if is_spinning == Some(true) {
            suspend();
            run::check(|run| run.checker.access(run.thread, access));
        }
    }
    if run::is_checked() {
        check(access(from, Kind::Read, Location::caller()));
    }
    // SAFETY: the contract is the same.
    unsafe { from.read() }
}

/// # Safety
/// `to` must be readable and writable.
#[inline(always)]
#[track_caller]
pub unsafe fn set<T: Pod>(to: *mut T, value: T) {
    #[inline(never)]
    fn check(access: Access, is_change: bool) {
        run::check(|run| {
            run.step(access.site)?;
            if is_change {
                run.progress.advance();
            }
            run.checker.access(run.thread, access)
        });
    }
    // SAFETY: the contract is the same.
    unsafe {
        if run::is_checked() {
            check(access(to, Kind::Write, Location::caller()), bytes_of(&to.read()) != bytes_of(&value));
        }
        to.write(value);
    }
}

pub use set as set_streaming;

#[inline(always)]
pub fn load_streaming<T: Pod>(from: &T) -> T {
    *from
}

pub fn to_specific(pointer: *const u8, _: AddressSpace) -> *const u8 {
    pointer
}

pub use to_specific as to_generic;

/// The operations are the host's own atomics, since a static or a word of pinned memory may have other real threads.
pub trait AtomicWord: Word {
    /// Replaces the word with what `new` makes of it, and returns what it held.
    ///
    /// # Safety
    /// As for [`atomic`].
    unsafe fn update(word: *mut Self, new: impl Fn(Self) -> Self) -> Self;
}

macro_rules! atomic_words {
    ($($type:ty: $atomic:ty;)*) => {$(
        impl AtomicWord for $type {
            #[inline]
            unsafe fn update(word: *mut Self, new: impl Fn(Self) -> Self) -> Self {
                let changed = |old: Self| Some(new(old)).filter(|&new| new != old);
                // SAFETY: the caller gives an aligned, writable word.
                let outcome = unsafe { <$atomic>::from_ptr(word) }.fetch_update(Ordering::SeqCst, Ordering::SeqCst, changed);
                outcome.unwrap_or_else(|old| old)
            }
        }
    )*};
}
atomic_words!(u16: AtomicU16; u32: AtomicU32; u64: AtomicU64;);

/// Returns what the word held.
///
/// # Safety
/// The word must be aligned and writable.
#[track_caller]
pub unsafe fn atomic<W: AtomicWord>(word: *mut W, update: Update<W>, operand: W, scope: Scope) -> W {
    let site = Location::caller();
    run::yield_if(|run| Ok(run.interleave()));
    if run::is_checked() {
        let kind = match update {
            Update::Load => Kind::Load(scope),
            Update::Store => Kind::Store(scope),
            // SAFETY: the contract is the same.
            Update::SwapIfEqualTo(expected) if unsafe { W::update(word, |old| old) } != expected => Kind::Load(scope),
            _ => Kind::Update(scope),
        };
        run::check(|run| run.checker.access(run.thread, access(word, kind, site)));
    }
    let new = |old: W| old.updated(update, operand, || super::is_in(word.cast(), AddressSpace::Shared));
    // SAFETY: the contract is the same.
    let old = unsafe { W::update(word, new) };
    let is_change = new(old) != old;
    run::yield_if(|run| {
        if is_change {
            run.progress.advance();
            return run.idle(Idling::Change, site);
        }
        let sign = run.progress.poll(&mut run.block.threads.state(run.thread).polls, word.addr());
        run.idle(sign, site)
    });
    old
}

pub fn fence(order: Ordering, scope: Scope) {
    run::yield_if(|run| Ok(run.interleave()));
    atomic::fence(order);
    if run::is_checked() {
        run::with(|run| run.checker.order.fence(run.thread, order, scope));
    }
}

#[cold]
#[track_caller]
pub fn unlisted_page(page: usize, needed: PageAccess) -> ! {
    let (site, list) = (Location::caller(), if needed == PageAccess::Write { "written pages" } else { "pages" });
    let problem = format!("page {page} is not among the launch's {list}");
    let report = KernelBug::UnlistedPage.report(&problem, advice::UNLISTED_PAGE);
    run::check::<()>(|_| Err(report.with(position::running(), "asks for it", SourceLine::of(site))));
    panic!("{problem}")
}

/// For a change to memory that is made unseen.
#[inline]
pub fn note_progress() {
    run::with(|run| run.progress.advance());
}
