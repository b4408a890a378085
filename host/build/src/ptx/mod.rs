//! Finishes rustc's PTX with what Rust cannot say: address spaces, launch bounds, stack sizes, and which kernel a panic
//! is in.
//!
//! `tidegate-device` leaves symbols and comments for these passes to find. Each of their names starts with `tidegate`.
//! `tidegate-ptx` reads the text and prints it again.

mod along_x;
mod calls;
mod instruction;
mod limits;
mod panics;
mod shared;
mod stack;
#[cfg(test)]
mod tests;
mod waits;

use tidegate_ptx::{Function, Item, Module};

use crate::error::Result;

pub fn finish(assembly: &str) -> Result<String> {
    let mut module = Module::parse(&in_ascii(&without_noise(assembly)));
    module.functions_mut().for_each(bound_launches);
    module.functions_mut().for_each(waits::drop_repeated);
    module.0.iter_mut().for_each(write_negative_offsets);
    shared::place(&mut module)?;
    stack::provide(&mut module)?;
    panics::name_kernels(&mut module);
    limits::check(&mut module)?;
    along_x::copy_entries(&mut module);
    Ok(module.to_string())
}

/// Drops the empty lines, and the comments that LLVM puts around each `asm!`.
fn without_noise(text: &str) -> String {
    let is_noise = |line: &str| ["", "// begin inline asm", "// end inline asm"].contains(&line.trim());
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
    if let Some((threads, blocks)) = entry.note("bounds").and_then(|bounds| bounds.split_once(' ')) {
        let least_blocks = if blocks == "0" { String::new() } else { format!("\n.minnctapersm {blocks}") };
        entry.head = format!("{}\n.maxntid {threads}{least_blocks}", entry.head);
    }
}
