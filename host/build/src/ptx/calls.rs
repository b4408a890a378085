//! Which functions a function can call.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_ptx::{Function, Item, Module, declared_bytes, words};

use super::instruction::Instruction;

pub struct Calls<'a> {
    functions: BTreeMap<&'a str, &'a Function>,
    /// Those that each names.
    named: BTreeMap<&'a str, BTreeSet<&'a str>>,
    /// For each that calls through a pointer, those of the right signature whose address is taken.
    pointed_at: BTreeMap<&'a str, BTreeSet<&'a str>>,
}

impl<'a> Calls<'a> {
    pub fn of(module: &'a Module) -> Self {
        let functions: BTreeMap<_, _> = module.functions().map(|function| (function.name(), function)).collect();
        let is_callable = |word: &&str| functions.get(word).is_some_and(|callee| !callee.is_entry());
        let named =
            functions.iter().map(|(&name, function)| (name, function.words().filter(is_callable).collect())).collect();

        let lines =
            module.0.iter().filter_map(|item| if let Item::Line(line) = item { line.split_once('=') } else { None });
        let instructions = module.functions().flat_map(|function| function.body.lines()).flat_map(Instruction::on);
        let moved = instructions.filter(|instruction| instruction.name() == "mov").flat_map(Instruction::inputs);
        let taken: BTreeSet<_> = lines.flat_map(|(_, value)| words(value)).chain(moved).filter(is_callable).collect();
        let targets = |function: &'a Function| {
            let prototypes = function.body.lines().filter_map(|line| line.split_once(".callprototype"));
            let signatures: BTreeSet<_> = prototypes.map(|(_, prototype)| signature(prototype)).collect();
            let fitting =
                taken.iter().copied().filter(|callee| signatures.contains(&signature(&functions[callee].head)));
            (!signatures.is_empty()).then(|| (function.name(), fitting.collect()))
        };
        Self { pointed_at: module.functions().filter_map(targets).collect(), functions, named }
    }

    pub fn function(&self, name: &str) -> &'a Function {
        self.functions[name]
    }

    pub fn entries(&self) -> impl Iterator<Item = &'a str> {
        self.functions.iter().filter(|(_, function)| function.is_entry()).map(|(&name, _)| name)
    }

    pub fn named_by(&self, caller: &str) -> impl Iterator<Item = &'a str> {
        self.named[caller].iter().copied()
    }

    pub fn callees(&self, caller: &str) -> impl Iterator<Item = &'a str> {
        self.named_by(caller).chain(self.pointed_at.get(caller).into_iter().flatten().copied())
    }

    /// `start`, and all that can run before it returns.
    pub fn reach(&self, start: &'a str) -> BTreeSet<&'a str> {
        reach([start], |caller| self.callees(caller).collect())
    }

    /// Whether any of `functions` calls through a pointer.
    pub fn any_is_indirect(&self, functions: &BTreeSet<&str>) -> bool {
        self.pointed_at.keys().any(|function| functions.contains(function))
    }
}

/// The size of the result, if there is one, and of each parameter.
fn signature(declaration: &str) -> Vec<usize> {
    declaration.split(".param").skip(1).filter_map(declared_bytes).collect()
}

/// `starts`, and all that `next` leads to from there.
pub fn reach<'a>(
    starts: impl IntoIterator<Item = &'a str>,
    next: impl Fn(&'a str) -> Vec<&'a str>,
) -> BTreeSet<&'a str> {
    let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(starts));
    while let Some(name) = pending.pop() {
        if found.insert(name) {
            pending.extend(next(name));
        }
    }
    found
}
