//! What compiled code needs of a library, which a GPU lacks. `tidegate-build` makes the calls that LLVM would not.

/// LLVM compares slices of bytes by calling this.
#[unsafe(no_mangle)]
unsafe extern "C" fn memcmp(left: *const u8, right: *const u8, len: usize) -> i32 {
    // SAFETY: the caller gives `len` readable bytes at each. Volatile, or LLVM would make this call itself.
    let byte = |of: *const u8, index| i32::from(unsafe { of.add(index).read_volatile() });
    (0..len).map(|index| byte(left, index) - byte(right, index)).find(|&difference| difference != 0).unwrap_or(0)
}

/// `%`, which LLVM would compute from a rounded quotient.
#[unsafe(no_mangle)]
extern "C" fn tidegate_library_frem_float(x: f32, y: f32) -> f32 {
    libm::fmodf(x, y)
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_library_frem_double(x: f64, y: f64) -> f64 {
    libm::fmod(x, y)
}

/// `x as u128`, in two halves. Every step is exact.
#[unsafe(no_mangle)]
extern "C" fn tidegate_library_fptoui_sat_i128_f64(x: f64) -> u128 {
    const HALF: f64 = (1u128 << 64) as f64;
    let high = (x / HALF) as u64;
    u128::from(high) << 64 | u128::from((x - high as f64 * HALF) as u64) | if x >= HALF * HALF { u128::MAX } else { 0 }
}

/// `x as i128`.
#[unsafe(no_mangle)]
extern "C" fn tidegate_library_fptosi_sat_i128_f64(x: f64) -> i128 {
    let magnitude = tidegate_library_fptoui_sat_i128_f64(x.abs());
    if x < 0.0 { 0i128.saturating_sub_unsigned(magnitude) } else { 0i128.saturating_add_unsigned(magnitude) }
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_library_fptoui_sat_i128_f32(x: f32) -> u128 {
    tidegate_library_fptoui_sat_i128_f64(x.into())
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_library_fptosi_sat_i128_f32(x: f32) -> i128 {
    tidegate_library_fptosi_sat_i128_f64(x.into())
}
