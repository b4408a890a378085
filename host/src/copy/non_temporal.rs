//! A copy on the host whose destination only the GPU will read.
//!
//! An ordinary store first reads its line into the cache, where the GPU must then go and find it. Non-temporal stores do
//! neither. `memcpy` uses them only from tens of megabytes up, far more than a chunk of an upload.

/// As `to.copy_from_slice(from)`.
pub fn copy(from: &[u8], to: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has the feature.
        return unsafe { avx::copy(from, to) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::{__m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_stream_si256};

    use bytemuck::{pod_align_to_mut, pod_read_unaligned};

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    const AHEAD: usize = 4 * LINE;

    /// The processor prefetches within each page, so one core reads fastest from several pages at once.
    const PAGES: usize = 4;

    type Group = [[[__m256i; LINE / size_of::<__m256i>()]; PAGE / LINE]; PAGES];

    #[target_feature(enable = "avx")]
    pub fn copy(from: &[u8], to: &mut [u8]) {
        let (head, groups, tail) = pod_align_to_mut::<u8, Group>(to);
        let (from_head, rest) = from.split_at(head.len());
        let (from_groups, from_tail) = rest.as_chunks::<{ size_of::<Group>() }>();
        head.copy_from_slice(from_head);
        for (from, to) in from_groups.iter().zip(groups) {
            stream(from, to);
        }
        // No lock or atomic orders non-temporal stores, and nothing may touch their memory before this.
        _mm_sfence();
        tail.copy_from_slice(from_tail);
    }

    #[target_feature(enable = "avx")]
    fn stream(from: &[u8; size_of::<Group>()], to: &mut Group) {
        for line in 0..PAGE / LINE {
            for (page, to) in to.iter_mut().enumerate() {
                let from = &from[page * PAGE + line * LINE..][..LINE];
                _mm_prefetch::<_MM_HINT_T0>(from.as_ptr().wrapping_add(AHEAD).cast());
                for (from, to) in from.chunks_exact(size_of::<__m256i>()).zip(&mut to[line]) {
                    // SAFETY: a reference is aligned and writable, and the caller fences before it is used again.
                    unsafe { _mm256_stream_si256(to, pod_read_unaligned(from)) };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_is_copied_and_nothing_else() {
        let from: Vec<u8> = (0..70_000u32).map(|index| (index % 251) as u8).collect();
        for length in [0, 1, 31, 32, 16_383, 16_384, 16_385, 16_415, 16_416, 32_768, 69_001] {
            for (source, start) in (0..64).map(|start| (start * 7 % 64, start)) {
                let (from, mut to) = (&from[source..][..length], vec![255; length + 128]);
                let mut expected = to.clone();
                expected[start..][..length].copy_from_slice(from);
                copy(from, &mut to[start..][..length]);
                assert!(to == expected, "{length} bytes from {source} to {start}");
            }
        }
    }
}
