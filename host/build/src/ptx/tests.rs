use super::finish;

/// What becomes of an entry with this body, beside a shared static called `tidegate_static_0`.
fn finished(body: &str) -> String {
    let header =
        ".version 6.3\n.target sm_75\n.address_size 64\n.visible .global .align 4 .b8 tidegate_static_0[8] = {1};";
    finish(&format!("{header}\n.visible .entry k(\n)\n{{\n{body}\n}}\n")).unwrap()
}

#[test]
fn a_static_is_moved_to_shared_memory_and_its_accesses_say_so() {
    let ptx = finished(
        "mov.b64 %a, tidegate_static_0;\nadd.s64 %b, %a, %i;\n@%p ld.global.nc.b32 %r, [%b+4];\nst.global.b32 [tidegate_static_0+4], %r;",
    );
    assert!(ptx.contains("\n.shared .align 4 .b8 tidegate_static_0[8];"), "{ptx}");
    assert!(ptx.contains("add.s64 %b$shared, %a$shared, %i;\n@%p ld.shared.b32 %r, [%b$shared+4];"), "{ptx}");
    assert!(ptx.contains("st.shared.b32 [tidegate_static_0+4], %r;"), "{ptx}");
}

#[test]
fn an_address_that_may_be_either_kind_stays_generic() {
    let ptx = finished(
        "mov.b64 %a, tidegate_static_0;\nselp.b64 %b, %a, %g, %p;\nld.global.b32 %r, [%b];\ncvta.global.u64 %c, %b;",
    );
    assert!(ptx.contains("\nld.b32 %r, [%b];\nmov.b64 %c, %b;"), "{ptx}");
}

#[test]
fn a_global_address_that_is_offset_by_a_distance_within_shared_memory_is_not_taken_for_shared() {
    let ptx = finished(
        "cvta.shared.u64 %a, s;\nadd.s64 %b, %a, 8;\nsub.s64 %c, %g, %a;\nadd.s64 %d, %c, %b;\nst.b32 [%d], 0;",
    );
    assert!(ptx.contains("\nst.b32 [%d], 0;"), "{ptx}");
}

#[test]
fn a_pointer_that_a_loop_advances_stays_shared_unless_the_loop_loads_it() {
    let with =
        |step: &str| finished(&format!("cvta.shared.u64 %a, s;\nL:\natom.relaxed.gpu.add.u32 %r, [%a], 1;\n{step}"));
    assert!(with("add.s64 %a, %a, 4;").contains("atom.relaxed.gpu.shared.add.u32 %r, [%a$shared], 1;"));
    assert!(with("ld.b64 %a, [%a];").contains("atom.relaxed.gpu.add.u32 %r, [%a], 1;"));
}

#[test]
fn the_address_of_a_shared_static_cannot_be_an_initial_value() {
    let error = finish(".global .align 8 .u64 table[1] = {generic(tidegate_static_0)};").unwrap_err();
    assert!(error.to_string().contains("holds the address"));
}

#[test]
fn only_an_entry_that_asks_about_y_or_z_gets_a_copy_for_launches_along_x() {
    assert!(!finished("mov.u32 %r, %tid.x;").contains("along_x"));
    let ptx = finished("mov.u32 %a, %tid.x;\nmov.u32 %b, %ctaid.y;\nmov.u32 %c, %nctaid.z;");
    assert!(
        ptx.ends_with(".entry k$along_x(\n)\n{\nmov.u32 %a, %tid.x;\nmov.u32 %b, 0;\nmov.u32 %c, 1;\n}\n"),
        "{ptx}"
    );
}

/// The note of an entry that calls `first`, where `first` calls `callee`, and has a frame of 1,000 bytes.
fn stack_need(callee: &str, option: &str) -> Option<usize> {
    let function = |name: &str, body: &str| format!(".func {name}()\n{{\n{body}\n}}\n");
    let first = function("first", &format!(".local .align 8 .b8 depot[1000];\ncall {callee}, ();"));
    let ptx = finish(&format!(
        ".version 7.1\n{first}{}.entry k()\n{{\n{option}\ncall first, ();\n}}",
        function("leaf", "ret;")
    ))
    .unwrap();
    let need = ptx.split_once("// tidegate stack ").map(|(_, rest)| rest.lines().next().unwrap().parse().unwrap());
    assert_eq!(ptx.matches("stacksave").count(), 2 * usize::from(need.is_some()), "{ptx}");
    need
}

#[test]
fn only_a_kernel_that_recurses_is_given_a_stack_and_checks_it() {
    assert_eq!(stack_need("leaf", ""), None);
    let asking = |bytes: usize| stack_need("first", &format!("// tidegate recursion {bytes}")).unwrap();
    assert!((1000 + 2 * 1000..5000).contains(&asking(1000)) && asking(11_000) == asking(1000) + 10_000);
    assert!((asking(13_000)..=asking(16 << 10)).contains(&stack_need("first", "").unwrap()));
}

#[test]
fn what_the_driver_would_refuse_is_refused_by_name() {
    let refusal = |head: &str, body: &str| {
        let ptx = format!(".version 7.1\n.address_size 64\n.const .align 4 .b8 table[65536];\n{head}\n{{\n{body}\n}}");
        finish(&ptx).map_or_else(|error| error.to_string(), |ptx| ptx.lines().next().unwrap().into())
    };
    let taking = |bytes| format!(".entry k(\n.param .u8 a,\n.param .align 8 .b8 b[{bytes}]\n)");
    assert_eq!([4088, 4089].map(|bytes| refusal(&taking(bytes), "")), [".version 7.1", ".version 8.1"]);
    assert!(refusal(&taking(32_760), "").contains("`k` cannot be built for a GPU: its parameters take 32768 bytes"));
    let sharing = |bytes| {
        format!("cvta.shared.u64 %a, tidegate_shared_{bytes}_4_1;\ncvta.shared.u64 %a, tidegate_shared_16_4_2;")
    };
    assert_eq!(refusal(".entry k()", &sharing(49_136)), ".version 7.1");
    assert!(refusal(".entry k()", &sharing(49_140)).contains("49156 bytes of static shared memory"));
    assert!(refusal(".entry k()", ".local .align 4 .b8 depot[614400];").contains("600 KiB of stack"));
    assert!(
        refusal(".const .b8 more[1];\n.entry k()", "ld.const.u8 %a, [more];")
            .contains("`k` cannot be built for a GPU: the crate's")
    );
}

#[test]
fn an_address_with_a_negative_offset_is_written_as_a_sum() {
    assert!(finish(".global .align 8 .u64 before = generic(table)-1;").unwrap().contains("= generic(table)+-1;"));
}

#[test]
fn a_wait_is_dropped_only_if_every_way_to_it_has_another() {
    let waits_left = |lines: &str| {
        let body = lines.replace("WAIT", "griddepcontrol.wait;").replace(" / ", "\n");
        finished(&body).matches("griddepcontrol.wait;").count()
    };
    assert_eq!(waits_left("WAIT / $A: / @%p bra $A; / WAIT"), 1);
    assert_eq!(waits_left("@%p bra $A; / WAIT / bra.uni $B; / $A: / exit; / $B: / WAIT"), 1);
    assert_eq!(waits_left("@%p bra $A; / WAIT / bra.uni $B; / $A: / WAIT / $B: / WAIT"), 2);

    assert_eq!(waits_left("@%p bra $A; / WAIT / $A: / WAIT"), 2);
    assert_eq!(waits_left("@%p WAIT / WAIT"), 2);
    assert_eq!(waits_left("@%p bra $A; / WAIT / $A: / @%q exit; / WAIT"), 2);
    assert_eq!(waits_left("@%p bra A; / WAIT / ret; A: add.s32 %a, %a, 1; / WAIT"), 2);
    assert_eq!(waits_left("bra.uni $C; / $A: / WAIT / $B: / WAIT / ret; / $C: / @%p bra $A; / bra.uni $B;"), 2);
    assert_eq!(waits_left("$T: .branchtargets / $A, / $B; / brx.idx %i, $T; / $A: / WAIT / $B: / WAIT"), 2);
}

#[test]
fn an_entry_is_noted_if_it_or_what_it_calls_reads_the_grids_barrier() {
    let function = |head: &str, body: &str| format!("{head}(\n)\n{{\n{body}\n}}\n");
    let functions = [
        function(".func meet", "mov.u32 %r1, %envreg1;"),
        function(".visible .entry inlined", "mov.u32 %r1, %envreg1;"),
        function(".visible .entry calling", "call.uni meet, ();"),
        function(".visible .entry other", "mov.u32 %r1, %envreg10;"),
    ];
    let ptx = finish(&format!(".version 6.3\n.target sm_75\n.address_size 64\n{}", functions.concat())).unwrap();
    let module = tidegate_ptx::Module::parse(&ptx);
    let noted = module.entries().filter(|entry| entry.note("cooperative").is_some());
    assert_eq!(Vec::from_iter(noted.map(|entry| entry.name())), ["inlined", "calling"]);
}
