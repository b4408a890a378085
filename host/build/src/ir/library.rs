//! Operations that the back end gets wrong or cannot do. Each becomes a call to the function that `tidegate-device` has for it.

use super::instruction::Instruction;
use super::module::{Module, rename};

const PREFIX: &str = "tidegate_library_";

pub fn call(module: &mut Module) {
    let mut used = Vec::new();
    module.rewrite(|line| {
        let instruction = Instruction::parse(line, &["frem "])?;
        let [first, divisor] = instruction.parts[..] else { return None };
        let dividend = &first[first.find("float ").into_iter().chain(first.find("double ")).min()?..];
        let kind = dividend.split(' ').next()?;
        used.push(format!("declare {kind} @{PREFIX}frem_{kind}({kind}, {kind})"));
        Some(instruction.call(kind, &format!("{PREFIX}frem_{kind}"), &[dividend, &format!("{kind} {divisor}")]))
    });
    // A crate without `tidegate-device` is then told what it lacks.
    used.dedup();
    used.iter().for_each(|declaration| module.add(declaration));

    // An intrinsic's function has its name, with underscores for dots.
    let ours: Vec<_> =
        module.0.iter().filter_map(|item| item.name.clone()).filter(|name| name.starts_with(PREFIX)).collect();
    let replacement = |name: &str| {
        let function = format!("{PREFIX}{}", name.strip_prefix("llvm.")?.replace('.', "_"));
        ours.contains(&function).then(|| format!("@{function}"))
    };
    module.rewrite(|line| line.contains("@llvm.").then(|| rename(line, replacement)));

    let library = module.0.iter_mut().filter(|item| item.is_named(|name| name.starts_with(PREFIX) || name == "memcmp"));
    library.for_each(|function| function.make_internal());
}
