//! Drops each `griddepcontrol.wait` that a thread can reach only after it has passed another.
//!
//! `#[kernel]` adds one at the end of a kernel that has a `Late` parameter. Most such kernels have already waited by then.

use std::collections::HashMap;

use tidegate_ptx::{Function, code, words};

const WAIT: &str = "griddepcontrol.wait;";

pub fn drop_repeated(function: &mut Function) {
    let is_wait = |line: &str| line.trim() == WAIT;
    if function.body.lines().filter(|line| is_wait(line)).count() > 1 {
        let mut is_reached = reached_before(&Vec::from_iter(function.body.lines()), is_wait).into_iter();
        function.edit_lines(|line| (is_reached.next() == Some(true) || !is_wait(line)).then(|| line.into()));
    }
}

/// For each line, whether a thread may come to it without passing a `stop`. Any mention of a label counts as a jump to it.
fn reached_before(body: &[&str], stop: impl Fn(&str) -> bool) -> Vec<bool> {
    let mut places = HashMap::<_, Vec<_>>::new();
    for (place, line) in body.iter().enumerate() {
        labels(code(line)).for_each(|label| places.entry(label).or_default().push(place));
    }
    let (mut is_reached, mut next) = (vec![false; body.len()], vec![0]);
    while let Some(place) = next.pop() {
        let Some(line) = body.get(place).filter(|_| !is_reached[place]) else { continue };
        is_reached[place] = true;
        next.extend(words(code(line)).filter_map(|word| places.get(word)).flatten());
        next.extend((!stop(line) && !always_leaves(code(line))).then_some(place + 1));
    }
    is_reached
}

fn labels(code: &str) -> impl Iterator<Item = &str> {
    code.rsplit(':').skip(1).filter_map(|before| words(before).last())
}

fn always_leaves(code: &str) -> bool {
    let opcode = code.trim_start().split(['.', ';', ' ', '\t']).next().unwrap_or_default();
    ["bra", "ret", "exit", "trap"].contains(&opcode) && labels(code).next().is_none()
}
