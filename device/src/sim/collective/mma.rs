//! A warp's matrix product. Each lane stores its elements, and the last to arrive multiplies.

use crate::float::Half;

/// One warp's matrices. A lane may store its next elements while another has yet to load its sums.
#[derive(Clone, Default)]
pub struct Matrices {
    a: [[f32; 16]; 16],
    b: [[f32; 8]; 16],
    product: [[f32; 8]; 16],
}

impl Matrices {
    #[inline(always)]
    pub fn store<T: Half>(&mut self, lane: u32, a: [T; 8], b: [T; 4]) {
        let (g, t) = place(lane);
        for (i, element) in a.into_iter().enumerate() {
            self.a[g + i / 2 % 2 * 8][t + i / 4 * 8 + i % 2] = element.widen();
        }
        for (i, element) in b.into_iter().enumerate() {
            self.b[t + i / 2 * 8 + i % 2][g] = element.widen();
        }
    }

    pub fn multiply(&mut self) {
        for (row, product) in self.a.iter().zip(&mut self.product) {
            let terms = row.iter().zip(&self.b);
            *product = terms.fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|column| sums[column] + a * b[column]));
        }
    }

    #[inline(always)]
    pub fn load(&self, lane: u32, c: [f32; 4]) -> [f32; 4] {
        let (g, t) = place(lane);
        std::array::from_fn(|i| c[i] + self.product[g + i / 2 * 8][t + i % 2])
    }
}

/// The `g` and `t` of [`mma`](crate::mma).
#[inline(always)]
fn place(lane: u32) -> (usize, usize) {
    (lane as usize / 4 % 8, lane as usize % 4 * 2)
}
