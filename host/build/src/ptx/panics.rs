//! Tells the panic handler which kernel it is in, at no cost to a kernel that does not panic.
//!
//! The handler reads a name from one symbol. Each entry gets its own copy of every function that leads there, in which
//! that symbol is its own name.

use std::collections::{BTreeSet, HashMap};

use super::module::{Function, Item, Module, rename};

const NAME: &str = "tidegate_kernel_name";

pub fn name_kernels(module: &mut Module) {
    let functions: HashMap<String, Function> = module.functions().map(|it| (it.name().into(), it.clone())).collect();
    let is_callable = |word: &&str| *word == NAME || functions.get(*word).is_some_and(|callee| !callee.is_entry());
    let callees: HashMap<&str, BTreeSet<&str>> =
        functions.iter().map(|(name, function)| (&**name, function.words().filter(is_callable).collect())).collect();
    let callers_of = |callee| callees.iter().filter(move |(_, all)| all.contains(callee)).map(|(&caller, _)| caller);
    let can_panic = reach(NAME, |callee| callers_of(callee).collect());

    let (mut declarations, mut copies) = (vec![c_string(NAME, "")], Vec::new());
    for (number, item) in module.0.iter_mut().enumerate() {
        let Item::Function(entry) = item else { continue };
        let Some(&name) = can_panic.get(entry.name()).filter(|_| entry.is_entry()) else { continue };
        let mut own = reach(name, |caller| callees.get(caller).into_iter().flat_map(|all| all & &can_panic).collect());
        own.remove(name);
        let renamed = |text: &str| rename(text, |word| own.contains(word).then(|| format!("{word}${number}")));
        entry.body = entry.body.iter().map(|line| renamed(line)).collect();
        declarations.push(c_string(&renamed(NAME), name));
        for Function { head, body } in own.iter().filter_map(|&callee| functions.get(callee)) {
            let head = renamed(&head[head.find(".func").unwrap_or(0)..]);
            declarations.push(format!("{head};"));
            copies.push(Item::Function(Function { head, body: body.iter().map(|line| renamed(line)).collect() }));
        }
    }
    declarations.into_iter().rev().for_each(|declaration| module.declare(declaration));
    module.0.extend(copies);
}

/// `start`, and all that `next` leads to from there.
fn reach<'a>(start: &'a str, next: impl Fn(&'a str) -> Vec<&'a str>) -> BTreeSet<&'a str> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(name) = pending.pop() {
        if found.insert(name) {
            pending.extend(next(name));
        }
    }
    found
}

fn c_string(symbol: &str, text: &str) -> String {
    let bytes: Vec<_> = text.bytes().chain([0]).map(|byte| byte.to_string()).collect();
    format!(".global .align 1 .b8 {symbol}[{}] = {{{}}};", bytes.len(), bytes.join(", "))
}
