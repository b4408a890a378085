//! Notes each entry that can reach `sync_grid`, so that `tidegate` refuses to launch it unless the launch is cooperative.
//!
//! The kernel cannot tell for itself. After a cooperative launch, the driver leaves the barrier's address in place for ordinary ones.

use tidegate_ptx::Module;

use super::calls::Calls;

/// It has the high half of that address.
const REGISTER: &str = "%envreg1";

pub fn note_users(module: &mut Module) {
    let calls = Calls::of(module);
    let reads_address = |name: &&str| calls.function(name).words().any(|word| word == REGISTER);
    let users = calls.entries().filter(|entry| calls.reach(entry).iter().any(reads_address));
    let users = Vec::from_iter(users.map(String::from));
    for entry in module.functions_mut().filter(|function| users.iter().any(|user| user == function.name())) {
        entry.prepend(["\t// tidegate cooperative".into()]);
    }
}
