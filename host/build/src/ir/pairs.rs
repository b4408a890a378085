//! Sums and products of `Pair`s. Rust has no `bfloat`, so they arrive as `asm!`, which the back end could not fuse.

use std::collections::BTreeSet;

use super::instruction::{Instruction, split};
use super::module::Module;

/// Makes each a call to a function of one instruction, which is inlined. If the job `fuses`, the instruction allows that,
/// since ptxas cannot fuse the two `fma`s that a product and a sum of `bf16` become before compute capability 9.0.
pub fn lower(module: &mut Module, fuses: bool) {
    let (mut used, flags) = (BTreeSet::new(), if fuses { " contract" } else { "" });
    module.rewrite(|line| {
        let (_, marker) = line.split_once("\"// tidegate pair ")?;
        let (opcode, element) = marker.split_once(" $")?.0.split_once(' ')?;
        let operands = split(marker.split_once("\"(")?.1, ')').next()?;
        let instruction = Instruction::parse(line, &["call ", "tail call "])?;
        used.insert((opcode.to_owned(), element.to_owned()));
        Some(instruction.call("i32", &format!("tidegate_pair_{opcode}_{element}"), &[operands]))
    });
    for (opcode, element) in used {
        module.add(&format!(
            "define internal i32 @tidegate_pair_{opcode}_{element}(i32 %a, i32 %b) alwaysinline {{\n\
             %left = bitcast i32 %a to <2 x {element}>\n\
             %right = bitcast i32 %b to <2 x {element}>\n\
             %pair = {opcode}{flags} <2 x {element}> %left, %right\n\
             %bits = bitcast <2 x {element}> %pair to i32\n\
             ret i32 %bits\n\
             }}"
        ));
    }
}
