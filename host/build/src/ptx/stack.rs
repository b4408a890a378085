//! Gives a kernel the stack that it needs, where the driver cannot tell and would give it 1 KiB, and makes an overflow say so.
//!
//! That is so with recursion, as in `core`'s sorts and its formatting, and with calls through pointers. Such an entry gets a note
//! of its need, which `tidegate` passes to the driver. If it can recurse, it also leaves in shared memory how low its stack may go,
//! and each recursive function looks at that first.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_ptx::{Function, Item, Module};

use super::calls::{Calls, reach};
use crate::error::{Error, Result};

/// Unless `#[kernel(stack = ..)]` says otherwise, recursion has room for so many levels, within these bytes. The driver sets
/// that aside for every thread that can be resident.
const LEVELS: usize = 13;
const RECURSION_BYTES: (usize, usize) = (4 << 10, 16 << 10);
/// For the registers that a call saves, which only ptxas knows: in most calls, and at most.
const USUAL_SAVED_BYTES: usize = 128;
const MOST_SAVED_BYTES: usize = 1 << 10;
const MOST_BYTES: usize = 511 << 10;

const FLOOR: &str = "tidegate_stack_floor";
const OVERFLOW: &str = "tidegate_stack_overflow";
/// That of `stacksave`.
const VERSION: (u32, u32) = (7, 3);

pub fn provide(module: &mut Module) -> Result<()> {
    let calls = Calls::of(module);
    let (mut depths, mut prologues) = (Depths::new(&calls, module), BTreeMap::new());
    let handler = module.functions().find(|function| function.name() == OVERFLOW).map(|function| function.head.clone());
    let mut checked = BTreeSet::new();
    for entry in calls.entries() {
        let (reached, function) = (calls.reach(entry), calls.function(entry));
        let recursive: Vec<_> = reached.iter().copied().filter(|function| depths.is_recursive(function)).collect();
        let mut need = depths.beneath(entry);
        let mut prologue = Vec::new();
        // What runs after a check that has passed, and the frame of the one that then fails.
        if let Some(slack) = recursive.iter().map(|function| depths.of(function)).max() {
            let asked = function.note("recursion").and_then(|bytes| bytes.parse().ok());
            need += asked.unwrap_or_else(|| default_recursion_bytes(&calls, &recursive));
            prologue.push(format!("\t{{ .reg .b32 floor; stacksave.u32 floor; sub.u32 floor, floor, {need}; st.shared.u32 [{FLOOR}], floor; }}"));
            need += slack;
            checked.extend(recursive.iter().map(ToString::to_string));
        }
        if !recursive.is_empty() || calls.any_is_indirect(&reached) {
            need += MOST_SAVED_BYTES;
            prologue.push(format!("\t// tidegate stack {need}"));
        }
        let all = need + frame_bytes(function);
        if all > MOST_BYTES {
            let reason = format!(
                "a thread needs {} KiB of stack, and can have {}; keep large arrays in a buffer",
                all.div_ceil(1024),
                MOST_BYTES >> 10
            );
            return Err(Error::in_kernel(entry, reason));
        }
        prologues.insert(entry.to_owned(), prologue);
    }

    // The distance is signed, since the floor may lie below address zero.
    let fail = if handler.is_some() { format!("call {OVERFLOW}, ()") } else { "trap".into() };
    let check = format!(
        "\t{{ .reg .b32 left, floor; .reg .pred none; stacksave.u32 left; ld.shared.u32 floor, [{FLOOR}]; sub.u32 left, left, floor; \
         setp.lt.s32 none, left, 0; @none {fail}; }}"
    );
    prologues.extend(checked.iter().map(|function| (function.clone(), vec![check.clone()])));
    for function in module.functions_mut() {
        function.prepend(prologues.remove(function.name()).unwrap_or_default());
    }
    if checked.is_empty() {
        module.0.retain(|item| !matches!(item, Item::Function(function) if function.name() == OVERFLOW));
    } else {
        module.require_version(VERSION);
        module.declare(format!(".shared .align 4 .b8 {FLOOR}[4];"));
        handler.into_iter().for_each(|head| module.declare(format!("{head};")));
    }
    Ok(())
}

/// Only a function that leads to itself by name counts. A call through a pointer could be to any, and mostly is not.
fn default_recursion_bytes<'a>(calls: &Calls<'a>, recursive: &[&'a str]) -> usize {
    let names_itself =
        |name: &&&'a str| reach(calls.named_by(name), |caller| calls.named_by(caller).collect()).contains(**name);
    let frames = recursive.iter().filter(names_itself).map(|name| frame_bytes(calls.function(name)));
    let level = frames.max().map_or(0, |frame| frame + 2 * USUAL_SAVED_BYTES);
    (LEVELS * level).clamp(RECURSION_BYTES.0, RECURSION_BYTES.1)
}

fn frame_bytes(function: &Function) -> usize {
    function.bytes_in(".local")
}

/// The stack that each function takes with all that it calls, if a cycle of calls is taken for its largest member.
struct Depths<'a> {
    calls: &'a Calls<'a>,
    /// All that each function leads to, which has the function itself only if that is recursive.
    below: BTreeMap<&'a str, BTreeSet<&'a str>>,
    known: BTreeMap<&'a str, usize>,
}

impl<'a> Depths<'a> {
    fn new(calls: &'a Calls<'a>, module: &'a Module) -> Self {
        let below = |name| (name, reach(calls.callees(name), |caller| calls.callees(caller).collect()));
        Self { calls, below: module.functions().map(Function::name).map(below).collect(), known: BTreeMap::new() }
    }

    fn is_recursive(&self, function: &str) -> bool {
        self.below[function].contains(function)
    }

    fn of(&mut self, function: &'a str) -> usize {
        if let Some(&known) = self.known.get(function) {
            return known;
        }
        let cycle = self.below[function].iter().filter(|other| self.below[*other].contains(function));
        let cycle: BTreeSet<_> = cycle.copied().chain([function]).collect();
        let own = cycle.iter().map(|member| frame_bytes(self.calls.function(member))).max().unwrap_or(0);
        let callees: BTreeSet<_> = cycle.iter().flat_map(|member| self.calls.callees(member)).collect();
        let depth =
            own + USUAL_SAVED_BYTES + callees.difference(&cycle).map(|callee| self.of(callee)).max().unwrap_or(0);
        self.known.extend(cycle.into_iter().map(|member| (member, depth)));
        depth
    }

    /// Without the entry's own frame, which the driver knows.
    fn beneath(&mut self, entry: &'a str) -> usize {
        self.calls.callees(entry).map(|callee| self.of(callee)).max().unwrap_or(0)
    }
}
