//! Says how much stack a module needs if it formats text.
//!
//! `core::fmt` calls itself through pointers, so the driver cannot tell, and gives each thread 1 KiB. Formatting one
//! float takes more than twice that.

use super::module::{Function, Module};

/// For the small frames that formatting nests, and the registers that they save.
const SLACK_BYTES: usize = 2048;

pub fn note_need(module: &mut Module) {
    let has = |text: &str| module.functions().flat_map(|function| &function.body).any(|line| line.contains(text));
    if has(".callprototype") && has("4core3fmt") {
        let largest = |of_entry| module.functions().filter(|it| it.is_entry() == of_entry).map(frame_bytes).max();
        let bytes = SLACK_BYTES + largest(true).unwrap_or(0) + largest(false).unwrap_or(0);
        module.declare(format!("// tidegate stack {bytes}"));
    }
}

fn frame_bytes(function: &Function) -> usize {
    let size = |line: &String| line.trim().strip_prefix(".local")?.split_once('[')?.1.strip_suffix("];")?.parse().ok();
    function.body.iter().find_map(size).unwrap_or(0)
}
