//! Tells the panic handler which kernel it is in, at no cost to a kernel that does not panic.
//!
//! The handler reads a name from one symbol. Each entry gets its own copy of every function that leads there, in which
//! that symbol is its own name. Only a pointer still leads to the originals, so an entry that calls through one also leaves its
//! name in shared memory, for those.

use std::collections::{BTreeSet, HashMap};

use tidegate_ptx::{Function, Item, Module, rename};

use super::calls::{Calls, reach};

const NAME: &str = "tidegate_kernel_name";
const RUNNING: &str = "tidegate_running_kernel";

pub fn name_kernels(module: &mut Module) {
    let calls = Calls::of(module);
    let handlers = module.functions().filter(|function| function.words().any(|word| word == NAME)).map(Function::name);
    let callers_of = |callee| {
        module.functions().map(Function::name).filter(|caller| calls.named_by(caller).any(|it| it == callee)).collect()
    };
    let can_panic = reach(handlers, callers_of);

    let (mut declarations, mut copies, mut bodies) = (vec![c_string(NAME, "")], Vec::new(), HashMap::new());
    let mut any_is_indirect = false;
    for (number, entry) in calls.entries().enumerate() {
        let is_indirect = calls.any_is_indirect(&calls.reach(entry));
        if !can_panic.contains(entry) && !is_indirect {
            continue;
        }
        let own: BTreeSet<_> =
            reach([entry], |caller| calls.named_by(caller).filter(|it| can_panic.contains(it)).collect());
        let is_own = |word: &str| word == NAME || word != entry && own.contains(word);
        let renamed = |text: &str| rename(text, |word| is_own(word).then(|| format!("{word}${number}")));
        let leave_name =
            format!("\t{{ .reg .b64 name; cvta.global.u64 name, {NAME}; st.shared.u64 [{RUNNING}], name; }}");
        let mut function = calls.function(entry).clone();
        function.prepend(is_indirect.then_some(leave_name));
        // ptxas takes a trap, or a call that never returns, for code that all roles share, and so keeps the consumers to the registers that
        // they began with. Each panic is followed by an `exit` too.
        let is_specialized = function.note("specialized").is_some();
        let returning = |text: String| {
            if is_specialized { text.replace("exit;\n\ttrap; exit;", "exit;").replace("\n.noreturn", "") } else { text }
        };
        bodies.insert(entry.to_owned(), returning(renamed(&function.body)));
        any_is_indirect |= is_indirect;
        declarations.push(c_string(&renamed(NAME), entry));
        for Function { head, body } in own.iter().filter(|callee| is_own(callee)).map(|callee| calls.function(callee)) {
            let head = returning(renamed(&head[head.find(".func").unwrap_or(0)..]));
            declarations.push(format!("{head};"));
            copies.push(Item::Function(Function { head, body: renamed(body) }));
        }
    }

    for function in module.functions_mut() {
        if let Some(body) = bodies.remove(function.name()) {
            function.body = body;
        } else if any_is_indirect {
            let from_shared =
                |line: &str| line.replace("cvta.global", "ld.shared").replace(NAME, &format!("[{RUNNING}]"));
            function.edit_lines(|line| Some(if line.contains(NAME) { from_shared(line) } else { line.into() }));
        }
    }
    declarations.extend(any_is_indirect.then(|| format!(".shared .align 8 .b8 {RUNNING}[8];")));
    declarations.into_iter().rev().for_each(|declaration| module.declare(declaration));
    module.0.extend(copies);
}

fn c_string(symbol: &str, text: &str) -> String {
    let bytes: Vec<_> = text.bytes().chain([0]).map(|byte| byte.to_string()).collect();
    format!(".global .align 1 .b8 {symbol}[{}] = {{{}}};", bytes.len(), bytes.join(", "))
}
