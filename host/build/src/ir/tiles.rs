//! Makes one function of each kernel that uses tiles. A tile that is passed to a call leaves its registers, and ptxas serialises
//! `wgmma` around any call.

use std::collections::{BTreeSet, HashMap};

use super::module::Module;

pub fn inline(module: &mut Module) {
    let functions: BTreeSet<String> = module.with_tiles().into_iter().map(String::from).collect();
    let attributes: HashMap<String, String> =
        module.attribute_groups().map(|(name, list)| (name.into(), list.into())).collect();
    let has = |line: &str, wanted: &str| {
        line.split(' ')
            .filter_map(|word| attributes.get(word.trim_end_matches(',')))
            .any(|list| list.split(' ').any(|it| it == wanted))
    };
    for function in module.0.iter_mut().filter(|item| item.is_named(|name| functions.contains(name))) {
        let (head, body) = function.text.split_once('\n').unwrap_or_default();
        if !function.is_exported()
            && !has(head, "noinline")
            && let Some((before, after)) = head.rsplit_once(" #")
        {
            function.text = format!("{before} alwaysinline #{after}\n{body}");
        }
    }
}
