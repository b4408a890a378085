//! Views of any kind of buffer, downloads into a slice, and the simulated body of a raw scope.

use std::thread;

use tidegate::{Error, Readable, Result, SimulationOptions, Stream, Writable};

use crate::helpers::{on_simulated_streams, on_streams};
use crate::support::{MIB, MOMENT};

#[test]
fn generic_code_can_view_whatever_it_is_given() {
    fn copy_tail(stream: &Stream, from: &impl Readable<u8>, to: &mut impl Writable<u8>) -> Result<()> {
        stream.copy(&from.view(1..)?, &mut to.view_mut(1..)?)
    }
    on_streams(|_, [stream]| {
        let (from, mut to) = (stream.upload(&[1, 2, 3])?.into_shared(), stream.upload(&[9; 3])?);
        copy_tail(&stream, &from, &mut to)?;
        assert_eq!(stream.download(&to)?, [9, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_view_through_a_mutable_reference_outlives_the_reference() {
    on_streams(|_, [stream]| {
        let mut parts = stream.upload(&[1u8, 2, 3, 4])?.into_chunks(2)?;
        let views = parts.iter_mut().map(|part| part.view(1..)).collect::<Result<Vec<_>>>()?;
        assert_eq!([stream.download(&views[0])?, stream.download(&views[1])?], [[2], [4]]);
        Ok(())
    });
}

#[test]
fn threads_that_write_disjoint_views_at_once_are_all_waited_for() {
    on_streams(|device, [reader]| {
        let streams = (0..4).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
        let mut numbers = reader.alloc::<u32>(7)?;
        for round in 0..200 {
            let views = numbers.view_mut(..)?.into_chunks(2)?;
            thread::scope(|scope| {
                for (mut view, stream) in views.into_iter().zip(&streams) {
                    scope.spawn(move || stream.fill(&mut view, round).unwrap());
                }
            });
            assert_eq!(reader.download(&numbers)?, [round; 7]);
        }
        assert!(matches!(numbers.view_mut(..)?.split_at(8), Err(Error::OutOfBounds { .. })));
        Ok(())
    });
}

#[test]
fn a_download_fills_a_slice_of_the_same_length() {
    on_streams(|_, [stream]| {
        let mut elements = vec![0u32; 5 * MIB];
        let mut numbers = stream.alloc(elements.len())?;
        stream.sleep(MOMENT).and_then(|()| stream.write_sequence(&mut numbers, 1, 1))?;
        stream.download_into(&numbers, &mut elements)?;
        assert_eq!([elements[0], elements[4 * MIB], elements[5 * MIB - 1]], [1, 4 * MIB as u32 + 1, 5 * MIB as u32]);
        assert!(matches!(stream.download_into(&numbers, &mut elements[1..]), Err(Error::LengthMismatch { .. })));
        Ok(())
    });
}

fn double(stream: &Stream, x: &impl Readable<u32>, y: &mut impl Writable<u32>) -> Result<()> {
    stream.borrow_raw(|scope| {
        let (x, y) = (scope.read(x)?, scope.write(y)?);
        scope.simulate(move |memory| {
            memory.write::<u32>(y).iter_mut().zip(memory.read::<u32>(x)).for_each(|(y, x)| *y = 2 * x)
        })
    })
}

#[test]
fn a_raw_scopes_body_runs_in_stream_order_and_in_a_graph() {
    on_simulated_streams(SimulationOptions::new().strict(true), |_, [stream, other]| {
        let (mut x, mut y) = (other.upload(&[1, 2])?, stream.device().alloc_pinned(2)?);
        double(&stream, &x, &mut y)?;
        assert_eq!(y.read()?, [2, 4]);

        let (graph, z) = stream.capture(|stream| {
            let (copy, mut z) = (stream.alloc_copy(&x)?, stream.alloc(2)?);
            double(stream, &copy, &mut z).and_then(|()| stream.alloc_copy(&z))
        })?;
        other.fill(&mut x, 5)?;
        stream.replay(&graph)?;
        assert_eq!(other.download(&z)?, [10, 10]);
        Ok(())
    });
}

#[test]
fn a_body_that_writes_what_was_borrowed_for_reading_or_takes_it_twice_faults_the_device() {
    for (is_written, cause) in [(false, "borrowed nothing"), (true, "given out already")] {
        on_simulated_streams(SimulationOptions::new(), move |_, [stream]| {
            let mut x = stream.upload(&[1u32])?;
            stream.borrow_raw(|scope| {
                let x = if is_written { scope.write(&mut x) } else { scope.read(&x) }?;
                scope.simulate(move |memory| memory.write::<u32>(x).copy_from_slice(memory.read(x)))
            })?;
            let error = stream.synchronize().unwrap_err();
            assert!(matches!(error, Error::Fault { .. }) && error.to_string().contains(cause), "{error}");
            Ok(())
        });
    }
}
