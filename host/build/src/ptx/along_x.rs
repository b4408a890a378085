//! Gives each entry that asks about y or z a copy for launches along x alone, in which it knows the answers.
//!
//! Safe kernels number their threads in all three dimensions. A short one would lose a twelfth of its speed to that, and
//! half as much to a test for the usual case. `tidegate` picks the copy when it launches.

use tidegate_ptx::{Function, Item, Module};

const ANSWERS: [(&str, &str); 4] = [("%tid", "0"), ("%ctaid", "0"), ("%ntid", "1"), ("%nctaid", "1")];

pub fn copy_entries(module: &mut Module) {
    // One that recurses, formats or uses tiles is not short, and the driver takes seconds over each copy.
    let entries = module.entries().filter(|entry| entry.note("stack").or(entry.note("tiles")).is_none());
    let copies: Vec<_> = entries.filter_map(along_x).collect();
    module.0.extend(copies.into_iter().map(Item::Function));
}

fn along_x(entry: &Function) -> Option<Function> {
    let questions =
        ANSWERS.iter().flat_map(|(register, answer)| ["y", "z"].map(|axis| (format!("{register}.{axis}"), answer)));
    let body = questions.fold(entry.body.clone(), |body, (question, answer)| body.replace(&question, answer));
    let (before, after) = entry.head.split_once(".entry")?;
    let after = after.replacen(entry.name(), &format!("{}$along_x", entry.name()), 1);
    (body != entry.body).then(|| Function { head: format!("{before}.entry{after}"), body })
}
