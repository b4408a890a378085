//! `core`'s atomics. The back end drops the ordering of an update, and a GPU faults at an atomic on a thread's stack.
//!
//! So each becomes a call to a function that is made here, and inlined. On a stack, which no other thread can reach, that does
//! plain loads and stores. Elsewhere it does a relaxed operation between fences, as `Atomic` does.

use std::collections::BTreeSet;

use super::instruction::Instruction;
use super::module::Module;

const ORDERINGS: [&str; 6] = ["unordered", "monotonic", "acquire", "release", "acq_rel", "seq_cst"];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Atomic {
    /// `load`, `store`, `cmpxchg`, or what an `atomicrmw` does.
    operation: String,
    kind: String,
    alignment: String,
    /// One, or for `cmpxchg`, two.
    orderings: Vec<&'static str>,
}

pub fn lower(module: &mut Module) {
    let mut used = BTreeSet::new();
    module.rewrite(|line| {
        if line.contains("fence syncscope(\"singlethread\")") {
            // That is `compiler_fence`, for which PTX has no scope.
            return Some("  call void asm sideeffect \"\", \"~{memory}\"()".into());
        }
        let instruction = Instruction::parse(line, &["atomicrmw ", "cmpxchg ", "load atomic ", "store atomic "])?;
        let (atomic, operands) = Atomic::parse(&instruction.parts)?;
        let call = instruction.call(&atomic.result(), &atomic.name(), &operands);
        used.insert(atomic);
        Some(call)
    });
    for atomic in used {
        module.add("declare i1 @llvm.nvvm.isspacep.local(ptr)");
        module.add(&atomic.definition());
    }
}

impl Atomic {
    /// Also returns the operands with their types, the pointer first.
    fn parse<'a>(parts: &[&'a str]) -> Option<(Self, Vec<&'a str>)> {
        let (alignment, mut operands) = parts.split_last().map(|(last, rest)| (last.to_string(), rest.to_vec()))?;
        let (last, mut orderings) = (operands.last_mut()?, Vec::new());
        while let Some((rest, ordering)) =
            ORDERINGS.iter().find_map(|&it| Some((last.strip_suffix(it)?.strip_suffix(' ')?, it)))
        {
            *last = rest;
            orderings.push(ordering);
        }
        let mut take_word = || {
            let (word, rest) = operands[0].split_once(' ')?;
            operands[0] =
                ["atomic ", "weak ", "volatile "].iter().fold(rest, |rest, flag| rest.trim_start_matches(flag));
            Some(word)
        };
        let operation =
            take_word().and_then(|opcode| if opcode == "atomicrmw" { take_word() } else { Some(opcode) })?;
        let kind = match operation {
            "load" => operands.remove(0),
            "store" => {
                operands.reverse();
                operands[1]
            }
            _ => operands[1],
        };
        let atomic = Self { operation: operation.into(), kind: kind.split(' ').next()?.into(), alignment, orderings };
        atomic.plain().is_some().then_some((atomic, operands))
    }

    fn name(&self) -> String {
        let Self { operation, kind, alignment, orderings } = self;
        format!("tidegate.{operation}.{kind}.{}.{}", orderings.join("."), alignment.replace(' ', ""))
    }

    fn result(&self) -> String {
        match &*self.operation {
            "store" => "void".into(),
            "cmpxchg" => format!("{{ {}, i1 }}", self.kind),
            _ => self.kind.clone(),
        }
    }

    /// What makes `%new` of `%old`, or `None` for an operation that `core` does not have.
    fn plain(&self) -> Option<String> {
        let Self { operation, kind, .. } = self;
        let pick = |test| {
            format!("%keeps = icmp {test} {kind} %old, %value\n%new = select i1 %keeps, {kind} %old, {kind} %value")
        };
        Some(match &**operation {
            "load" => String::new(),
            "store" | "xchg" => format!("%new = select i1 true, {kind} %value, {kind} %old"),
            "cmpxchg" => {
                format!("%same = icmp eq {kind} %old, %expected\n%new = select i1 %same, {kind} %value, {kind} %old")
            }
            "add" | "sub" | "and" | "or" | "xor" => format!("%new = {operation} {kind} %old, %value"),
            "nand" => format!("%both = and {kind} %old, %value\n%new = xor {kind} %both, -1"),
            "max" => pick("sgt"),
            "min" => pick("slt"),
            "umax" => pick("ugt"),
            "umin" => pick("ult"),
            _ => return None,
        })
    }

    fn definition(&self) -> String {
        let (Self { operation, kind, alignment, orderings }, name, result) = (self, self.name(), self.result());
        let has = |any: &[&str]| orderings.iter().any(|ordering| any.contains(ordering));
        let before = if has(&["seq_cst"]) {
            "fence seq_cst"
        } else if has(&["release", "acq_rel"]) {
            "fence release"
        } else {
            ""
        };
        let after = if has(&["acquire", "acq_rel", "seq_cst"]) && operation != "store" { "fence acquire" } else { "" };
        let (plain, write) = (self.plain().unwrap_or_default(), format!("store {kind} %new, ptr %at, {alignment}"));
        let (parameters, own, relaxed) = match &**operation {
            "load" => {
                (String::new(), format!("ret {kind} %old"), format!("%found = load atomic {kind}, ptr %at monotonic"))
            }
            "store" => (
                format!(", {kind} %value"),
                format!("{write}\nret void"),
                format!("store atomic {kind} %value, ptr %at monotonic"),
            ),
            "cmpxchg" => (
                format!(", {kind} %expected, {kind} %value"),
                format!(
                    "{write}\n%half = insertvalue {result} poison, {kind} %old, 0\n%pair = insertvalue {result} %half, i1 %same, 1\nret {result} %pair"
                ),
                format!("%found = cmpxchg ptr %at, {kind} %expected, {kind} %value monotonic monotonic"),
            ),
            _ => (
                format!(", {kind} %value"),
                format!("{write}\nret {kind} %old"),
                format!("%found = atomicrmw {operation} ptr %at, {kind} %value monotonic"),
            ),
        };
        let found = if operation == "store" { "" } else { "%found" };
        format!(
            "define internal {result} @{name}(ptr %at{parameters}) alwaysinline {{
             %is_own = call i1 @llvm.nvvm.isspacep.local(ptr %at)
             br i1 %is_own, label %own, label %shared
             own:\n%old = load {kind}, ptr %at, {alignment}\n{plain}\n{own}
             shared:\n{before}\n{relaxed}, {alignment}\n{after}\nret {result} {found}\n}}"
        )
    }
}
