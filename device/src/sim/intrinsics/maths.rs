//! Arithmetic that the host has no instruction for.

/// `a * b + c` if an `f32` can hold it, and otherwise whichever of its two neighbours is odd.
pub fn mul_add_to_odd(a: f32, b: f32, c: f32) -> f32 {
    // The product is exact, and so is what the sum loses, by Knuth's two-sum.
    let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + c;
    let of_c = sum - product;
    let lost = (product - (sum - of_c)) + (c - of_c);

    let nearest = sum as f32;
    let (is_even, rest) = (nearest.to_bits().is_multiple_of(2), sum - f64::from(nearest) + lost);
    match is_even {
        true if rest > 0.0 => nearest.next_up(),
        true if rest < 0.0 => nearest.next_down(),
        _ => nearest,
    }
}
