//! A bin is memory that temporaries use one after another. It has no address yet, so it can grow to suit the next.
//!
//! A bin is a stack: a temporary goes above another only if it will leave first. So a bin has no holes, and a small
//! temporary that lasts can never keep a chain from growing into the room below it.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::graph::edges::{Branch, Clock};
use crate::graph::node::NodeId;

/// How many bins of each list are tried for a temporary, so that its cost does not grow with the graph.
const TRIES: usize = 8;

/// Where the temporaries lie, in bins that are yet to be given memory.
pub struct Layout {
    /// The size of each.
    pub bins: Vec<usize>,
    /// Each temporary's bin and its offset there, unless no node uses it.
    pub offsets: Vec<Option<(usize, usize)>>,
    /// Whether sharing may make a node follow one that it otherwise would not.
    pub adds_edges: bool,
}

#[derive(Clone, Copy)]
pub struct Occupant {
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

/// The uses of one temporary, or of all those that have left a bin.
#[derive(Clone, Default)]
pub struct History {
    /// The nodes that made them. The next temporary in the same memory must follow these.
    pub users: Clock,
    /// The first node of each branch that used the latest temporary.
    pub first_users: Vec<(Branch, NodeId)>,
}

impl History {
    pub fn note_use(&mut self, branch: Branch, node: NodeId) {
        if !self.users.contains(branch, 0) {
            self.first_users.push((branch, node));
        }
        self.users.insert(branch, node);
    }

    /// Whether any node in `past` used the latest temporary.
    pub fn is_used_in(&self, past: &Clock) -> bool {
        self.first_users.iter().any(|&(branch, node)| past.contains(branch, node))
    }
}

#[derive(Default)]
struct Bin {
    bytes: usize,
    taken: usize,
    occupants: Vec<Occupant>,
    history: History,
}

/// What bins are sorted by: the free bytes, the last node to use it, and its number.
type Key = (usize, NodeId, usize);

pub struct Bins {
    all: Vec<Bin>,
    /// Those that have free bytes, in a list for each branch that last used them, and the empty ones apart. Only a few of each
    /// list are tried, so in one list, other chains' bins could hide a chain's own.
    lists: BTreeMap<(Branch, bool), BTreeSet<Key>>,
    offsets: Vec<Option<(usize, usize)>>,
}

impl Bins {
    pub fn for_temporaries(count: usize) -> Self {
        Self { all: Vec::new(), lists: BTreeMap::new(), offsets: vec![None; count] }
    }

    /// Of the bins that are `usable`, the one that `occupant` fits best, or else that must grow least.
    pub fn choose(&self, occupant: Occupant, is_usable: impl Fn(&History) -> bool) -> Choice {
        let suits = |&&(.., bin): &&Key| {
            let Bin { occupants, history, .. } = &self.all[bin];
            occupants.last().is_none_or(|below| occupant.last_use <= below.last_use) && is_usable(history)
        };
        let (lists, exact) = (|| self.lists.values(), (occupant.bytes, 0, 0));
        let larger = lists().filter_map(|list| list.range(exact..).take(TRIES).find(suits)).min();
        let best = larger.or_else(|| {
            let smaller = lists().filter_map(|list| list.range(..exact).rev().take(TRIES).find(suits));
            smaller.min_by_key(|&&(room, user, _)| (Reverse(room), user))
        });
        let growth = occupant.bytes.saturating_sub(best.map_or(0, |&(room, ..)| room));
        Choice { bin: best.map(|&(.., bin)| bin), growth }
    }

    /// Returns the nodes that have used the memory before.
    pub fn enter(&mut self, temporary: usize, occupant: Occupant, choice: Choice) -> Clock {
        let number = choice.bin.unwrap_or(self.all.len());
        self.all.resize_with(self.all.len().max(number + 1), Bin::default);
        self.offsets[temporary] = Some((number, self.all[number].taken));
        self.change(number, |bin| {
            (bin.bytes, bin.taken) = (bin.bytes + choice.growth, bin.taken + occupant.bytes);
            bin.occupants.push(occupant);
        });
        self.all[number].history.users.clone()
    }

    /// Those that have the same last use may leave in any order.
    pub fn leave(&mut self, temporary: usize, own: History) {
        let (number, _) = self.offsets[temporary].expect("it has entered");
        self.change(number, |bin| {
            bin.taken -= bin.occupants.pop().expect("it has entered").bytes;
            bin.history.users.merge(&own.users);
            bin.history.first_users = own.first_users;
        });
    }

    pub fn into_layout(self) -> Layout {
        Layout { bins: self.all.iter().map(|bin| bin.bytes).collect(), offsets: self.offsets, adds_edges: true }
    }

    /// Changes a bin, and moves it to the list where it now belongs.
    fn change(&mut self, number: usize, change: impl FnOnce(&mut Bin)) {
        let key = |bin: &Bin| {
            let (branch, user) = bin.history.users.latest().max_by_key(|&(_, node)| node).unwrap_or_default();
            ((branch, bin.occupants.is_empty()), (bin.bytes - bin.taken, user, number))
        };
        let bin = &mut self.all[number];
        let (list, entry) = key(bin);
        if self.lists.get_mut(&list).is_some_and(|list| list.remove(&entry) && list.is_empty()) {
            self.lists.remove(&list);
        }
        change(bin);
        if bin.taken < bin.bytes {
            let (list, entry) = key(bin);
            self.lists.entry(list).or_default().insert(entry);
        }
    }
}
