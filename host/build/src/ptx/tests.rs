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
    assert!(ptx.contains("\n.shared .align 4 .b8 tidegate_static_0[8];") && ptx.starts_with(".version 7.0"), "{ptx}");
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
