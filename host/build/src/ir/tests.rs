use super::finish;

/// What becomes of a kernel with this body, beside `rest`.
fn finished(body: &str, rest: &str) -> crate::Result<String> {
    finish(&format!("define ptx_kernel void @k(ptr %p) {{\n{body}\n}}\n{rest}"), true).map(|module| module.to_string())
}

/// The fences and atomics of the function that an instruction is replaced by.
fn fenced(instruction: &str) -> Vec<String> {
    let ir = finished(instruction, "").unwrap();
    let lines = ir.split_once("shared:\n").unwrap().1.lines().map(|line| line.trim_start_matches("%found = "));
    let name =
        |line: &str| if line.starts_with("fence") { line.into() } else { line.split(' ').next().unwrap().into() };
    lines.take_while(|line| !line.starts_with("ret")).filter(|line| !line.is_empty()).map(name).collect()
}

#[test]
fn an_atomic_gets_the_fences_of_its_ordering_and_no_others() {
    assert_eq!(fenced("  %a = atomicrmw add ptr %p, i32 1 monotonic, align 4"), ["atomicrmw"]);
    assert_eq!(fenced("  %a = atomicrmw xchg ptr %p, i8 1 acquire, align 1"), ["atomicrmw", "fence acquire"]);
    assert_eq!(fenced("  %a = atomicrmw volatile or ptr %p, i64 1 release, align 8"), ["fence release", "atomicrmw"]);
    assert_eq!(
        fenced("  %a = atomicrmw sub ptr %p, i32 1 seq_cst, align 4"),
        ["fence seq_cst", "atomicrmw", "fence acquire"]
    );
    assert_eq!(
        fenced("  %a = cmpxchg weak ptr %p, i32 1, i32 2 release acquire, align 4"),
        ["fence release", "cmpxchg", "fence acquire"]
    );
    assert_eq!(fenced("  %a = load atomic ptr, ptr %p acquire, align 8"), ["load", "fence acquire"]);
    assert_eq!(fenced("  store atomic i16 1, ptr %p seq_cst, align 2"), ["fence seq_cst", "store"]);
}

#[test]
fn a_call_keeps_operands_that_have_commas_and_its_place_in_the_source() {
    let address = "ptr getelementptr inbounds (i8, ptr @S, i64 4)";
    let ir = finished(
        &format!("  store atomic i32 %v, {address} release, align 4, !dbg !7, !noalias !9"),
        "@S = internal global i64 0",
    )
    .unwrap();
    assert!(
        ir.contains(&format!("call void @tidegate.store.i32.release.align4({address}, i32 %v), !dbg !7\n")),
        "{ir}"
    );
}

#[test]
fn a_remainder_and_a_wide_conversion_call_the_library() {
    let library = "define double @tidegate_library_frem_double(double %a, double %b) {\n}\n\
                   define i128 @tidegate_library_fptosi_sat_i128_f32(float %a) {\n}";
    let ir = finished("  %r = frem nnan double %a, 3.0\n  %i = call i128 @llvm.fptosi.sat.i128.f32(float %x)", library)
        .unwrap();
    assert!(ir.contains("%r = call double @tidegate_library_frem_double(double %a, double 3.0)"), "{ir}");
    assert!(
        ir.contains("%i = call i128 @tidegate_library_fptosi_sat_i128_f32(")
            && ir.matches("define internal").count() == 2,
        "{ir}"
    );
}

#[test]
fn a_marked_operation_on_pairs_becomes_an_instruction() {
    let marked = |result| {
        format!(
            "  {result} = tail call i32 asm \"// tidegate pair fmul bfloat $0 $1 $2\", \"=r,r,r\"(i32 %x, i32 7) #1\n"
        )
    };
    let ir = finished(&(marked("%r") + &marked("%s")), "").unwrap();
    assert!(ir.contains("%s = call i32 @tidegate_pair_fmul_bfloat(i32 %x, i32 7)\n"), "{ir}");
    assert!(ir.matches("fmul contract <2 x bfloat>").count() == 1 && !ir.contains(" asm "), "{ir}");
}

#[test]
fn only_a_constant_static_that_safe_code_cannot_write_is_moved() {
    let statics = "@A = internal constant i32 1, section \"tidegate_constant\", align 4\n\
                   @B = internal global i32 1, section \"tidegate_constant\", align 4\n\
                   @C = global [3 x i8] c\"@A \", section \"tidegate_constant_mut\", align 1";
    let ir = finished("  call void @k(ptr @A, ptr @B)", statics).unwrap();
    assert!(
        ir.contains("(ptr addrspacecast (ptr addrspace(4) @\"A\" to ptr), ptr @B)") && !ir.contains("section"),
        "{ir}"
    );
    assert!(
        ir.contains("@A = internal addrspace(4) constant i32 1, align 4\n@B = internal global i32 1, align 4\n"),
        "{ir}"
    );
    assert!(ir.contains("@C = addrspace(4) global [3 x i8] c\"@A \", align 1"), "{ir}");
}

#[test]
fn a_kernel_that_reaches_a_mutable_static_cannot_overlap() {
    let can_overlap = |kind: &str| {
        let rest = format!("define internal void @far() {{\n  load i8, ptr @S\n}}\n@S = internal {kind} i8 0");
        finished("  call void @far()\n  call void asm \"// tidegate overlaps\", \"\"()", &rest)
            .unwrap()
            .contains("tidegate overlaps")
    };
    assert!(can_overlap("constant") && !can_overlap("global"));
}

#[test]
fn what_nothing_defines_is_refused_with_the_kernel_that_leads_to_it() {
    let table = "@T = private constant ptr @sinf\ndeclare float @sinf(float)\ndeclare ptr @malloc(i64)";
    assert!(finished("  call ptr @malloc(i64 1)", table).is_ok());
    assert!(
        finished("  load ptr, ptr @T", table)
            .unwrap_err()
            .to_string()
            .contains("`k` cannot be built for a GPU: it uses `sinf`")
    );
}

#[test]
fn a_static_that_holds_a_function_with_an_offset_is_refused() {
    let holding = |what| {
        finished("  load ptr, ptr @T", &format!("@T = private constant ptr getelementptr (i8, ptr @{what}, i64 1)"))
    };
    assert!(
        holding("T").is_ok() && holding("k").unwrap_err().to_string().contains("a function's address with an offset")
    );
}
