//! Shared memory, of which LLVM knows nothing when it compiles Rust.
//!
//! First everything is made right: the memory is declared, and reached by generic addresses. Then it is made fast:
//! each access that is sure to go to shared memory says so, which ptxas does not work out for itself.

use std::collections::BTreeSet;

use tidegate_ptx::{Function, Item, Module, code, rename, words};

use super::instruction::Instruction;
use crate::error::{Error, Result};

/// What `shared!` names. Its size and its alignment follow.
const CELLS: &str = "tidegate_shared_";
/// An `#[address_space(shared)]` static, which LLVM takes for global.
const STATIC: &str = "tidegate_static_";

pub fn place(module: &mut Module) -> Result<()> {
    let named = module.functions().flat_map(Function::words).filter(|word| word.starts_with(CELLS));
    for symbol in named.map(String::from).collect::<BTreeSet<_>>() {
        let mut numbers = symbol[CELLS.len()..].split('_').map(|number| number.parse().unwrap_or(0usize));
        let (bytes, alignment) = (numbers.next().unwrap_or(0).max(1), numbers.next().unwrap_or(0).max(16));
        module.declare(format!(".shared .align {alignment} .b8 {symbol}[{bytes}];"));
    }
    for item in &mut module.0 {
        match item {
            Item::Line(line) => redeclare_static(line)?,
            Item::Function(function) => {
                reach_statics_generically(function);
                name_the_space(function);
            }
        }
    }
    Ok(())
}

fn is_static(word: &str) -> bool {
    word.starts_with(STATIC)
}

/// Shared memory has no initial value, and its address can be in no other's.
fn redeclare_static(line: &mut String) -> Result<()> {
    let (declaration, value) = code(line).split_once('=').unwrap_or((code(line), ""));
    if words(value).any(is_static) {
        return Err(Error::unsupported(
            "a static or a constant holds the address of an `#[address_space(shared)]` static",
        ));
    }
    if words(declaration).any(is_static)
        && let Some((_, rest)) = declaration.split_once(".global ")
    {
        *line = format!(".shared {};", rest.trim_end_matches([' ', ';']));
    }
    Ok(())
}

/// A global address is a generic one too. So whatever may lead to a static is simply taken as generic.
fn reach_statics_generically(function: &mut Function) {
    if !function.words().any(is_static) {
        return;
    }
    let maybe = computed_from(function, |instruction| instruction.inputs().any(is_static));
    rewrite(function, |instruction @ Instruction { lead, opcode, operands }| {
        let input = instruction.inputs().next()?;
        let opcode = match instruction.address() {
            Some(address) if is_static(address) => instruction.opcode_for(Some("shared")),
            Some(address) if maybe.contains(address) => instruction.opcode_for(None),
            None if is_static(input) && matches!(instruction.name(), "mov" | "cvta") => "cvta.shared.u64".into(),
            None if opcode == "cvta.global.u64" && maybe.contains(input) => "mov.b64".into(),
            _ => return None,
        };
        Some(format!("{lead}{opcode} {operands};"))
    });
}

/// Each register that is sure to be a shared address gets a twin, which is computed in the same way but within the
/// shared space, and serves its accesses. ptxas then drops whichever is not needed.
fn name_the_space(function: &mut Function) {
    let sure = surely_shared(function);
    let twins = |text: &str| rename(text, |word| sure.contains(word).then(|| format!("{word}$shared")));
    rewrite(function, |instruction @ Instruction { lead, opcode, operands }| {
        if let Some(space) = opcode.strip_prefix("isspacep.").filter(|space| !space.contains(':')) {
            let (answer, pointer) = (instruction.outputs().next()?, instruction.inputs().next()?);
            return sure
                .contains(pointer)
                .then(|| format!("{lead}mov.pred {answer}, {};", u8::from(space == "shared")));
        }
        if instruction.outputs().any(|output| sure.contains(output)) {
            let twin_opcode = if instruction.name() == "cvta" { "mov.u64" } else { opcode };
            let predicate = &lead[lead.find('@').unwrap_or(lead.len())..];
            return Some(format!("{lead}{opcode} {operands}; {predicate}{twin_opcode} {};", twins(operands)));
        }
        instruction.address().filter(|address| sure.contains(*address) && !instruction.has_space())?;
        let (before, within) = operands.split_once('[')?;
        let (address, after) = within.split_once(']')?;
        Some(format!("{lead}{} {before}[{}]{after};", instruction.opcode_for(Some("shared")), twins(address)))
    });
    function.prepend(sure.iter().map(|register| format!("\t.reg .b64 {};", twins(register))));
}

/// The registers that only ever hold the generic address of some shared memory.
fn surely_shared(function: &Function) -> BTreeSet<String> {
    let is_source = |instruction: Instruction<'_>| instruction.opcode == "cvta.shared.u64";
    let maybe = computed_from(function, is_source);
    let mut sure = maybe.clone();
    let keeps_it_so = |instruction: Instruction<'_>, sure: &BTreeSet<String>| {
        // An offset that comes from an address may be the distance to other memory.
        let (address, offset) = (|word: &str| sure.contains(word), |word: &str| !maybe.contains(word));
        match (instruction.name(), &instruction.inputs().collect::<Vec<_>>()[..]) {
            ("mov", &[a]) => address(a) && instruction.outputs().count() == 1,
            ("add" | "or", &[a, b]) => address(a) && offset(b) || offset(a) && address(b),
            ("sub", &[a, b]) => address(a) && offset(b),
            ("mad", &[a, b, c]) => offset(a) && offset(b) && address(c),
            ("selp", &[a, b, _]) => address(a) && address(b),
            _ => is_source(instruction),
        }
    };
    until_settled(function, |instruction| {
        let has_any = instruction.outputs().any(|output| sure.contains(output));
        has_any
            && !keeps_it_so(instruction, &sure)
            && instruction.outputs().filter(|output| sure.remove(*output)).count() > 0
    });
    sure
}

/// The registers that instructions for which `is_source` holds set, and those computed from them. What is loaded from
/// an address is not computed from it.
fn computed_from(function: &Function, is_source: impl Fn(Instruction<'_>) -> bool) -> BTreeSet<String> {
    let mut found = BTreeSet::<String>::new();
    until_settled(function, |instruction| {
        let follows = is_source(instruction) || instruction.inputs().any(|input| found.contains(input));
        let is_value = instruction.address().is_none() && instruction.name() != "setp";
        follows && is_value && instruction.outputs().filter(|output| found.insert((*output).into())).count() > 0
    });
    found
}

/// Shows `learn` every instruction, over and over until it says of none that it has learnt something.
fn until_settled(function: &Function, mut learn: impl FnMut(Instruction<'_>) -> bool) {
    let instructions: Vec<_> = function.body.lines().flat_map(Instruction::on).collect();
    while instructions.iter().filter(|&&instruction| learn(instruction)).count() > 0 {}
}

/// Replaces each statement for which `new` has another.
fn rewrite(function: &mut Function, new: impl Fn(Instruction<'_>) -> Option<String>) {
    function.edit_lines(|line| {
        let (statements, comment) = line.split_at(code(line).len());
        let rewritten = statements
            .split_inclusive(';')
            .map(|it| Instruction::parse(it).and_then(&new).unwrap_or_else(|| it.into()));
        Some(rewritten.collect::<String>() + comment)
    });
}
