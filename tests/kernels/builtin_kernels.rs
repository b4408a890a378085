//! tidegate's own kernels.

use std::fmt::Debug;
use std::time::Duration;

use tidegate::{Pod, Result, Scalar, Stream};

use crate::helpers::on_stream;
use crate::support::{GIB, LONG, MIB, MOMENT, on_device, on_gpu};

const LENGTHS: [usize; 9] = [0, 1, 2, 7, 15, 16, 17, 100, 4099];
const MARGIN: usize = 20;

/// Every length at every alignment within 16 bytes.
fn ranges<T>() -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..(16 / size_of::<T>()).max(2)).flat_map(|start| LENGTHS.map(|len| start..start + len))
}

fn check_fill<T: Pod + PartialEq + Debug>(stream: &Stream, value: T) -> Result<()> {
    for range in ranges::<T>() {
        let mut expected = vec![T::zeroed(); range.end + MARGIN];
        let mut buffer = stream.alloc_zeroed(expected.len())?;
        stream.fill(&mut buffer.view_mut(range.clone())?, value)?;
        expected[range.clone()].fill(value);
        assert_eq!(stream.download(&buffer)?, expected, "{range:?}");
    }
    Ok(())
}

#[test]
fn fill_is_right_at_any_length_alignment_and_element_size() {
    on_stream(|stream| {
        check_fill(&stream, 0xa7u8)?;
        check_fill(&stream, 0x1234u16)?;
        check_fill(&stream, -1.5f32)?;
        check_fill(&stream, 0x0102_0304_0506_0708u64)?;
        check_fill(&stream, [1u32, 2, 3, 4])?;
        check_fill(&stream, [1u8, 2, 3])?;
        check_fill(&stream, [1u16, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11])
    });
}

#[test]
fn fill_keeps_its_pattern_in_step_on_an_element_that_is_not_aligned_to_its_size() {
    on_stream(|stream| {
        let mut bytes = stream.alloc_zeroed::<u8>(403)?;
        stream.fill(&mut bytes.view_mut(3..)?.cast::<[u8; 4]>()?, [1, 2, 3, 4])?;
        assert_eq!(stream.download(&bytes)?, [vec![0; 3], [1, 2, 3, 4].repeat(100)].concat());
        Ok(())
    });
}

fn check_sequence<T: Scalar + PartialEq + Debug>(
    stream: &Stream,
    start: T,
    step: T,
    nth: impl Fn(usize) -> T,
) -> Result<()> {
    for range in ranges::<T>() {
        let mut expected = vec![T::zeroed(); range.end + MARGIN];
        let mut buffer = stream.alloc_zeroed(expected.len())?;
        stream.write_sequence(&mut buffer.view_mut(range.clone())?, start, step)?;
        expected[range.clone()].iter_mut().enumerate().for_each(|(index, element)| *element = nth(index));
        assert_eq!(stream.download(&buffer)?, expected, "{range:?}");
        assert_eq!(stream.verify_sequence(&buffer.view(range.clone())?, start, step)?.wait()?, None, "{range:?}");
    }
    Ok(())
}

#[test]
fn sequences_are_right_at_any_length_and_alignment() {
    on_stream(|stream| {
        check_sequence(&stream, 250u8, 3, |index| (250 + 3 * index) as u8)?;
        check_sequence(&stream, 5i16, -9, |index| (5 - 9 * index as i64) as i16)?;
        check_sequence(&stream, 256i32, -1, |index| 256 - index as i32)?;
        check_sequence(&stream, 1u64 << 40, 1 << 33, |index| (1 << 40) + ((index as u64) << 33))?;
        check_sequence(&stream, 0.5f32, 0.1, |index| 0.5 + index as f32 * 0.1)?;
        check_sequence(&stream, -2.0f64, 0.3, |index| -2.0 + index as f64 * 0.3)
    });
}

#[test]
fn verify_counts_the_wrong_elements_and_finds_the_first() {
    on_stream(|stream| {
        let len = 3 * MIB + 5;
        // In the unaligned head, within one vector, far apart, and in the tail.
        for wrong in [&[0][..], &[64, 65, 66], &[2 * MIB, 777], &[len - 2]] {
            let mut buffer = stream.alloc::<u16>(len)?;
            let mut view = buffer.view_mut(1..)?;
            stream.fill(&mut view, 9)?;
            for &index in wrong {
                stream.fill(&mut view.view_mut(index..=index)?, 8)?;
            }
            let found = stream.verify_fill(&view, 9)?.wait()?.unwrap();
            assert_eq!((found.count, Some(&found.first)), (wrong.len(), wrong.iter().min()));
        }
        let zeros = stream.alloc_zeroed::<f32>(len)?;
        let found = stream.verify_fill(&zeros, -0.0)?.wait()?.unwrap();
        assert_eq!((found.count, found.first), (len, 0));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_reach_past_four_gibibytes() {
    on_gpu(|device| {
        let (stream, len) = (device.stream()?, 4 * GIB + 1001);
        let mut buffer = stream.alloc::<u8>(len)?;
        stream.write_sequence(&mut buffer, 0, 1)?;
        stream.fill(&mut buffer.view_mut(len - 2..)?, 0)?;
        let found = stream.verify_sequence(&buffer, 0, 1)?.wait()?.unwrap();
        assert_eq!((found.count, found.first), (2, len - 2));
        stream.fill(&mut buffer, 3)?;
        assert_eq!(stream.verify_fill(&buffer, 3)?.wait()?, None);
        Ok(())
    });
}

#[test]
fn delays_take_at_least_their_time() {
    on_device(|device| {
        let (stream, delay) = (device.stream()?, Duration::from_millis(20));
        let mut layer = stream.alloc::<u32>(MIB)?;
        let cycles = 20 * device.cycles_per_millisecond()?;
        let mut events = vec![stream.record_timed_event()?];
        stream.sleep(delay)?;
        events.push(stream.record_timed_event()?);
        stream.fake_attention(&mut layer, 7, delay)?;
        events.push(stream.record_timed_event()?);
        // The clock may have sped up since it was calibrated.
        stream.sleep_cycles(4 * cycles)?;
        events.push(stream.record_timed_event()?);

        assert_eq!(stream.verify_fill(&layer, 7)?.wait()?, None);
        stream.synchronize()?;
        for pair in events.windows(2) {
            assert!(pair[1].elapsed_since(&pair[0])? >= delay);
        }
        Ok(())
    });
}

#[test]
fn a_stall_ends_when_it_is_released_or_at_its_bound() {
    on_stream(|stream| {
        let stall = stream.stall(Duration::from_secs(100))?;
        assert!(stream.synchronize_timeout(MOMENT).is_err());
        stall.release();
        stream.synchronize_timeout(LONG)?;

        let _never_released = stream.stall(MOMENT)?;
        stream.synchronize_timeout(LONG)
    });
}
