//! Corrects rustc's optimised IR where LLVM's back end would give it another meaning, or fail. It also refuses what could never load.
//!
//! That back end gives `%` and `core`'s atomics another meaning, and aborts on some conversions. Neither can be seen in the PTX,
//! which is why this crate stops rustc at the IR and runs the back end itself.

mod atomics;
mod instruction;
mod library;
mod module;
mod pairs;
#[cfg(test)]
mod tests;
mod tiles;

use std::collections::HashSet;

pub use self::module::Module;
use self::module::{Item, rename, symbols};
use crate::error::{Error, Result};

/// What the driver defines.
const SYSTEM_CALLS: &[&str] = &["malloc", "free", "vprintf", "__assertfail"];

pub fn finish(text: &str, fuses: bool) -> Result<Module> {
    let mut module = Module::parse(text);
    module.rewrite(freeze);
    atomics::lower(&mut module);
    pairs::lower(&mut module, fuses);
    library::call(&mut module);
    place_constants(&mut module);
    forbid_overlap_with_statics(&mut module);
    tiles::inline(&mut module);
    allow_unrolling(&mut module);
    check(&module).map(|()| module)
}

/// `Cell::get` says why it has such an `asm!`. As an instruction, it is not in the back end's way.
fn freeze(line: &str) -> Option<String> {
    let (before, after) = line.split_once("\"// tidegate freeze ")?;
    let (result, (_, after)) = (before.split_once(" = ")?.0, after.split_once("\"(")?);
    let operand = instruction::split(after, ')').next()?;
    let (kind, value) = operand.split_once(' ')?;
    // If it has attributes, or is a constant expression, the `asm!` stays.
    (!value.contains(' ')).then(|| format!("{result} = freeze {kind} {value}"))
}

/// Moves each `#[address_space(constant)]` static there, unless safe code can write it.
fn place_constants(module: &mut Module) {
    let mut moved = Vec::new();
    for Item { name, text } in &mut module.0 {
        let Some((head, rest)) = text.rsplit_once(", section \"tidegate_constant") else { continue };
        let (head, (suffix, rest)) = (head.to_owned(), rest.split_once('"').unwrap_or_default());
        let keyword = [" constant ", " global "].into_iter().filter_map(|word| Some((head.find(word)?, word))).min();
        *text = match keyword {
            Some((place, word)) if word == " constant " || suffix == "_mut" => {
                moved.extend(name.clone());
                format!("{} addrspace(4){}{rest}", &head[..place], &head[place..])
            }
            _ => head + rest,
        };
    }
    for Item { name: own, text } in module.0.iter_mut().filter(|_| !moved.is_empty()) {
        let is_moved = |name: &str| own.as_deref() != Some(name) && moved.iter().any(|moved| moved == name);
        *text =
            rename(text, |name| is_moved(name).then(|| format!("addrspacecast (ptr addrspace(4) @\"{name}\" to ptr)")));
    }
}

/// A kernel that uses a mutable static may not overlap the one before it, since only its arguments can make it wait for that.
fn forbid_overlap_with_statics(module: &mut Module) {
    const NOTE: &str = "// tidegate overlaps";
    let is_mutable = |item: &Item| item.is_mutable_static() && !item.is_named(|name| name.starts_with("tidegate_"));
    let overlapping =
        module.kernels().into_iter().filter(|kernel| module.get(kernel).is_some_and(|it| it.text.contains(NOTE)));
    let forbidden: Vec<_> =
        overlapping.filter(|kernel| module.reach(kernel).into_iter().any(is_mutable)).map(String::from).collect();
    for item in module.0.iter_mut().filter(|item| item.is_named(|name| forbidden.iter().any(|it| it == name))) {
        item.text = item.text.replace(NOTE, "");
    }
}

/// LLVM marks a loop that it has partly unrolled, so that it is unrolled no further. This hides those marks.
fn allow_unrolling(module: &mut Module) {
    let asking: Vec<_> = module.unrolled().union(&module.with_tiles()).copied().map(String::from).collect();
    for function in module.0.iter_mut().filter(|item| item.is_named(|name| asking.iter().any(|it| it == name))) {
        function.text = function.text.replace("!llvm.loop ", "!tidegate.loop ");
    }
}

fn check(module: &Module) -> Result<()> {
    let functions = HashSet::<_>::from_iter(module.0.iter().filter_map(Item::function_name));
    let fault = |item: &Item| {
        let name = item.name.as_deref()?;
        if item.is_declaration() && !name.starts_with("llvm.") && !SYSTEM_CALLS.contains(&name) {
            return Some(format!(
                "it uses `{name}`, which nothing defines; a GPU has no C library, so define it in Rust"
            ));
        }
        let mut with_offset = item.text.split("(i8, ptr ").skip(1).filter_map(|rest| symbols(rest).next());
        let is_faulty = item.text.starts_with('@') && with_offset.any(|(_, name)| functions.contains(name));
        is_faulty
            .then(|| format!("the static `{name}` holds a function's address with an offset, which PTX cannot say"))
    };
    if !module.0.iter().any(|item| fault(item).is_some()) {
        return Ok(());
    }
    let exported = module.0.iter().filter(|item| item.is_exported()).filter_map(|item| item.name.as_deref());
    let mut users = module.kernels().into_iter().chain(exported);
    users.try_for_each(|user| {
        module.reach(user).into_iter().find_map(fault).map_or(Ok(()), |reason| Err(Error::in_kernel(user, reason)))
    })
}
