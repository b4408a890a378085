//! Refuses, by the kernel's name, what the driver would refuse to load.

use std::collections::{BTreeSet, HashMap};

use tidegate_ptx::{Item, Module, declared_alignment, declared_bytes, words};

use super::calls::Calls;
use crate::error::{Error, Result};

const STATIC_SHARED_BYTES: usize = 48 << 10;
const CONSTANT_BYTES: usize = 64 << 10;
const PARAMETER_BYTES: usize = 32_764;
/// More than this needs that version of PTX.
const LARGE_PARAMETERS: (usize, (u32, u32)) = (4096, (8, 1));

pub fn check(module: &mut Module) -> Result<()> {
    let (calls, mut has_large_parameters) = (Calls::of(module), false);
    let shared: HashMap<_, _> = variables(module, "shared").collect();
    for entry in calls.entries() {
        let bytes = packed_bytes(calls.function(entry).head.split(".param").skip(1));
        if bytes > PARAMETER_BYTES {
            let reason = format!(
                "its parameters take {bytes} bytes, and can have {PARAMETER_BYTES}; pass large values in a buffer"
            );
            return Err(Error::in_kernel(entry, reason));
        }
        has_large_parameters |= bytes > LARGE_PARAMETERS.0;

        let named = calls.reach(entry).into_iter().flat_map(|function| calls.function(function).words());
        let bytes = packed_bytes(named.filter_map(|word| shared.get(word).copied()).collect::<BTreeSet<_>>());
        if bytes > STATIC_SHARED_BYTES {
            let reason = format!(
                "it needs {bytes} bytes of static shared memory, and can have {STATIC_SHARED_BYTES}; move arrays to `shared::dynamic`"
            );
            return Err(Error::in_kernel(entry, reason));
        }
    }

    let constants: HashMap<_, _> = variables(module, "const").collect();
    let bytes = packed_bytes(constants.values().copied());
    if bytes > CONSTANT_BYTES {
        let reason = format!(
            "the crate's `#[address_space(constant)]` statics take {bytes} bytes, and can have {CONSTANT_BYTES}"
        );
        let uses_any = |entry: &&str| {
            calls.reach(entry).iter().any(|it| calls.function(it).words().any(|word| constants.contains_key(word)))
        };
        let user = calls.entries().find(uses_any);
        return Err(user.map_or_else(|| Error::unsupported(&reason), |entry| Error::in_kernel(entry, &reason)));
    }
    if has_large_parameters {
        module.require_version(LARGE_PARAMETERS.1);
    }
    Ok(())
}

/// The name and the declaration of each of the module's variables in an address space.
fn variables<'a>(module: &'a Module, space: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let lines =
        module.0.iter().filter_map(|item| if let Item::Line(line) = item { line.split('=').next() } else { None });
    let declarations = lines.filter(move |line| line.starts_with('.') && words(line).take(2).any(|word| word == space));
    declarations.filter_map(|line| Some((words(line.split('[').next()?).last()?, line)))
}

/// The size of variables that lie one after another.
fn packed_bytes<'a>(declarations: impl IntoIterator<Item = &'a str>) -> usize {
    let sized = declarations.into_iter().filter_map(|it| Some((declared_bytes(it)?, declared_alignment(it))));
    sized.fold(0, |end, (bytes, alignment)| end.next_multiple_of(alignment.unwrap_or(bytes).max(1)) + bytes)
}
