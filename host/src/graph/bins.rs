//! Stretches of memory that have no address yet, so that each can grow to suit its next temporary.
//!
//! A bin is a stack: a temporary goes above another only if it will leave first. So a bin has no holes, and a small
//! temporary that lasts can never keep a chain from growing into the room below it.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::clock::{Clock, Lane};
use super::layout::Layout;
use super::node::NodeId;

/// How many bins of each list are tried for a temporary, so that its cost does not grow with the graph.
const TRIES: usize = 8;

#[derive(Clone, Copy)]
pub struct Tenant {
    pub bytes: usize,
    pub last_use: NodeId,
}

/// Where a temporary is to go.
#[derive(Clone, Copy)]
pub struct Choice {
    /// None for a new one.
    bin: Option<usize>,
    /// How much more memory that takes.
    pub growth: usize,
}

/// Some temporaries, such as those that have left a bin.
#[derive(Clone, Default)]
pub struct History {
    /// The nodes that used them.
    pub users: Clock,
    /// The first node of each lane to use the latest of them.
    pub firsts: Vec<(Lane, NodeId)>,
}

impl History {
    pub fn note_use(&mut self, lane: Lane, node: NodeId) {
        if !self.users.contains(lane, 0) {
            self.firsts.push((lane, node));
        }
        self.users.insert(lane, node);
    }

    /// Whether `past` has any use of the latest.
    pub fn is_touched_by(&self, past: &Clock) -> bool {
        self.firsts.iter().any(|&(lane, node)| past.contains(lane, node))
    }
}

#[derive(Default)]
struct Bin {
    bytes: usize,
    taken: usize,
    tenants: Vec<Tenant>,
    history: History,
}

/// A bin's room, its last user and its number.
type Listing = (usize, NodeId, usize);

pub struct Bins {
    all: Vec<Bin>,
    /// Those that have room, by their last user's lane and whether they are empty. A chain's own bins are then never hidden
    /// behind those of the other chains.
    lists: BTreeMap<(Lane, bool), BTreeSet<Listing>>,
    sites: Vec<Option<(usize, usize)>>,
}

impl Bins {
    pub fn for_temporaries(count: usize) -> Self {
        Self { all: Vec::new(), lists: BTreeMap::new(), sites: vec![None; count] }
    }

    /// Of the bins that are `usable`, the one that `tenant` fits best, or else that must grow least.
    pub fn choose(&self, tenant: Tenant, is_usable: impl Fn(&History) -> bool) -> Choice {
        let suits = |&&(.., bin): &&Listing| {
            let Bin { tenants, history, .. } = &self.all[bin];
            tenants.last().is_none_or(|below| tenant.last_use <= below.last_use) && is_usable(history)
        };
        let (lists, exact) = (|| self.lists.values(), (tenant.bytes, 0, 0));
        let larger = lists().filter_map(|list| list.range(exact..).take(TRIES).find(suits)).min();
        let best = larger.or_else(|| {
            let smaller = lists().filter_map(|list| list.range(..exact).rev().take(TRIES).find(suits));
            smaller.min_by_key(|&&(room, user, _)| (Reverse(room), user))
        });
        let growth = tenant.bytes.saturating_sub(best.map_or(0, |&(room, ..)| room));
        Choice { bin: best.map(|&(.., bin)| bin), growth }
    }

    /// Returns the nodes that have used the memory before.
    pub fn enter(&mut self, temporary: usize, tenant: Tenant, choice: Choice) -> Clock {
        let number = choice.bin.unwrap_or(self.all.len());
        self.all.resize_with(self.all.len().max(number + 1), Bin::default);
        self.sites[temporary] = Some((number, self.all[number].taken));
        self.change(number, |bin| {
            (bin.bytes, bin.taken) = (bin.bytes + choice.growth, bin.taken + tenant.bytes);
            bin.tenants.push(tenant);
        });
        self.all[number].history.users.clone()
    }

    /// Those that have the same last use may leave in any order.
    pub fn leave(&mut self, temporary: usize, own: History) {
        let (number, _) = self.sites[temporary].expect("it has entered");
        self.change(number, |bin| {
            bin.taken -= bin.tenants.pop().expect("it has entered").bytes;
            bin.history.users.merge(&own.users);
            bin.history.firsts = own.firsts;
        });
    }

    pub fn into_layout(self) -> Layout {
        Layout { bins: self.all.iter().map(|bin| bin.bytes).collect(), sites: self.sites, adds_edges: true }
    }

    fn change(&mut self, number: usize, change: impl FnOnce(&mut Bin)) {
        let listing = |bin: &Bin| {
            let (lane, user) = bin.history.users.latest().max_by_key(|&(_, node)| node).unwrap_or_default();
            ((lane, bin.tenants.is_empty()), (bin.bytes - bin.taken, user, number))
        };
        let bin = &mut self.all[number];
        let (list, entry) = listing(bin);
        if self.lists.get_mut(&list).is_some_and(|list| list.remove(&entry) && list.is_empty()) {
            self.lists.remove(&list);
        }
        change(bin);
        if bin.taken < bin.bytes {
            let (list, entry) = listing(bin);
            self.lists.entry(list).or_default().insert(entry);
        }
    }
}
