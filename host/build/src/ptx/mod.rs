//! Finishes rustc's PTX with what Rust cannot say: address spaces, launch bounds, stack sizes, and which kernel a panic
//! is in.
//!
//! `tidegate-device` leaves symbols and comments for these passes to find. Each of their names starts with `tidegate`.

mod flat;
mod instruction;
mod module;
mod panics;
mod shared;
mod stack;
#[cfg(test)]
mod tests;

use self::module::{Item, Module};
use crate::error::Result;

/// LLVM declares the oldest version that the card allows, and our own instructions need this one.
const LEAST_VERSION: (u32, u32) = (7, 0);

pub fn finish(assembly: &str) -> Result<String> {
    let mut module = Module::parse(assembly);
    module.0.iter_mut().for_each(raise_version);
    module.0.iter_mut().for_each(bound_launches);
    shared::place(&mut module)?;
    stack::note_need(&mut module);
    panics::name_kernels(&mut module);
    flat::copy_entries(&mut module);
    Ok(module.to_string())
}

fn raise_version(item: &mut Item) {
    if let Item::Line(line) = item
        && let Some((major, minor)) = line.strip_prefix(".version ").and_then(|version| version.split_once('.'))
        && (major.parse().unwrap_or(0), minor.parse().unwrap_or(0)) < LEAST_VERSION
    {
        *line = format!(".version {}.{}", LEAST_VERSION.0, LEAST_VERSION.1);
    }
}

fn bound_launches(item: &mut Item) {
    if let Item::Function(entry) = item
        && let Some(bounds) = entry.body.iter().find_map(|line| line.trim().strip_prefix("// tidegate bounds "))
        && let Some((threads, blocks)) = bounds.split_once(' ')
    {
        entry.head += &format!("\n.maxntid {threads}");
        if blocks != "0" {
            entry.head += &format!("\n.minnctapersm {blocks}");
        }
    }
}
