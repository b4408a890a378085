//! Finishes rustc's PTX with what Rust cannot say: address spaces, launch bounds, stack sizes, and which kernel a panic
//! is in.
//!
//! `tidegate-device` leaves symbols and comments for these passes to find. Each of their names starts with `tidegate`.
//! `tidegate-ptx` reads the text and prints it again.

mod along_x;
mod calls;
mod grid_barrier;
mod instruction;
mod limits;
mod panics;
mod shared;
mod stack;
#[cfg(test)]
mod tests;
mod waits;

use tidegate_ptx::{Function, Item, Module, rename};

use crate::error::Result;

pub fn finish(assembly: &str) -> Result<String> {
    let mut module = Module::parse(&in_ascii(&without_noise(assembly)));
    module.functions_mut().for_each(bound_launches);
    module.functions_mut().for_each(name_descriptors);
    module.functions_mut().for_each(waits::drop_repeated);
    module.0.iter_mut().for_each(write_negative_offsets);
    shared::place(&mut module)?;
    stack::provide(&mut module)?;
    panics::name_kernels(&mut module);
    grid_barrier::note_users(&mut module);
    limits::check(&mut module)?;
    along_x::copy_entries(&mut module);
    Ok(module.to_string())
}

/// Drops the empty lines, the comments that LLVM puts around each `asm!`, and those that were only for LLVM.
fn without_noise(text: &str) -> String {
    let is_noise = |line: &str| {
        ["", "// begin inline asm", "// end inline asm"].contains(&line.trim()) || line.contains("// tidegate pin ")
    };
    Vec::from_iter(text.lines().filter(|line| !is_noise(line))).join("\n")
}

/// PTX is ASCII, even in comments, where the names of modules and features stand.
fn in_ascii(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut ascii, symbol| {
        if symbol.is_ascii() {
            ascii.push(symbol)
        } else {
            ascii.extend(symbol.escape_default())
        }
        ascii
    })
}

/// In a static's value, ptxas takes an address plus a negative number, but not minus a positive one.
fn write_negative_offsets(item: &mut Item) {
    if let Item::Line(line) = item
        && line.contains("generic(")
    {
        *line = line.replace(")-", ")+-");
    }
}

fn bound_launches(entry: &mut Function) {
    let specialized = entry.note("specialized").map(|threads| (threads, "1"));
    if let Some((threads, blocks)) = specialized.or_else(|| entry.note("bounds")?.split_once(' ')) {
        let least_blocks = if blocks == "0" { String::new() } else { format!("\n.minnctapersm {blocks}") };
        entry.head = format!("{}\n.maxntid {threads}{least_blocks}", entry.head);
    }
}

/// The copy engine reads a tensor map's descriptor where the driver has put the parameter, which must be aligned to 64 bytes.
fn name_descriptors(entry: &mut Function) {
    const SYMBOL: &str = "tidegate_descriptor_";
    if !entry.body.contains(SYMBOL) {
        return;
    }
    let parameter = |word: &str| Some(format!("{}_param_{}", entry.name(), word.strip_prefix(SYMBOL)?));
    let (body, named) = (rename(&entry.body, parameter), Vec::from_iter(entry.words().filter_map(parameter)));
    let align =
        |head: String, name: &String| head.replace(&format!(".align 8 .b8 {name}["), &format!(".align 64 .b8 {name}["));
    *entry = Function { head: named.iter().fold(entry.head.clone(), align), body };
}
