//! What a link does, with both ends in one process. `peers` starts a second.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use tidegate::__private::{Extent, PageServer};
use tidegate::{
    Buffer, ContextProgress, Device, DeviceAddress, DriverCall, Error, Link, Result, SharedSlice, SimulationOptions,
    Stream,
};

use crate::ends::{End, LEN, assert_bad_message, assert_holds, ends, ends_on, filled, is_gone, is_timeout, shareable};
use crate::support::futures::block_on;
use crate::support::{GIB, GRANULE, LONG, MIB, MOMENT, eventually, on_device, on_simulation};

#[test]
fn a_loan_arrives_after_its_writes_and_comes_back_after_its_reads() {
    on_device(|device| {
        let [producer, consumer] = ends(&device)?;
        let (mut buffer, mut copy) = (shareable(&producer.stream, LEN)?, consumer.stream.alloc(LEN)?);
        for value in 1..4 {
            let stall = producer.stream.stall(LONG)?;
            producer.stream.fill(&mut buffer, value)?;
            let loan = producer.link.lend(&device.stream()?, buffer)?;
            assert!(is_timeout(consumer.link.receive_timeout::<SharedSlice<u32>>(MOMENT)));
            stall.release();

            let (lent, stall) = (consumer.link.receive::<SharedSlice<u32>>()?, consumer.stream.stall(LONG)?);
            consumer.stream.copy(&lent, &mut copy)?;
            drop(lent);
            assert!(is_timeout(loan.wait_timeout(MOMENT)));
            let refused = loan.reclaim().unwrap_err();
            assert!(matches!(refused.error(), Error::OnLoan));
            let loan = refused.into_inner();
            assert_eq!(producer.stream.download(&*loan)?, [value; LEN]);
            stall.release();
            loan.wait()?;
            buffer = loan.reclaim()?;
            assert_eq!(consumer.stream.download(&copy)?, [value; LEN]);
        }
        Ok(())
    });
}

#[test]
fn a_gibibyte_that_is_handed_over_moves_with_its_accounts_and_can_come_back() {
    on_device(|device| {
        let [near, far] = ends(&device)?;
        let (mut buffer, last) = (shareable(&near.stream, GIB / 4)?, GIB / 4 - 1..);
        near.stream.sleep(MOMENT).and_then(|()| near.stream.fill(&mut buffer.view_mut(last.clone())?, 1))?;
        let before = device.driver_calls();
        near.link.hand_over(&near.stream, buffer)?;
        let mut buffer: Buffer<u32> = far.link.receive()?;
        assert_eq!(far.stream.device().memory_stats().live_bytes, GIB);
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::Copy), 0);
        assert_eq!(far.stream.download(&buffer.view(last.clone())?)?, [1]);

        far.stream.fill(&mut buffer.view_mut(last.clone())?, 2)?;
        far.link.hand_over(&far.stream, buffer)?;
        assert_eq!(near.stream.download(&near.link.receive::<Buffer<u32>>()?.view(last)?)?, [2]);
        for device in [near, far].map(|end| end.stream.device().clone()) {
            eventually(|| device.memory_stats().held_bytes == 0);
        }
        Ok(())
    });
}

#[test]
fn the_consumer_reads_layer_three_while_layer_four_is_computed_eagerly_or_in_a_graph() {
    on_device(|device| {
        for is_graph in [false, true] {
            let [producer, consumer] = ends(&device)?;
            let (mut cache, export) = (shareable(&producer.stream, 5 * LEN)?.into_chunks(LEN)?, device.stream()?);
            let (mut recorder, mut stall) = (producer.send_pass(5)?, None);
            let mut compute = |stream: &Stream| {
                cache.iter_mut().enumerate().try_for_each(|(layer, part)| {
                    stall = (layer == 4).then(|| stream.stall(LONG)).transpose()?;
                    stream.fill(part, layer as u32).and_then(|()| recorder.record(layer, stream))
                })
            };
            let graph = is_graph.then(|| producer.stream.capture(&mut compute)).transpose()?;
            match &graph {
                Some((graph, ())) => producer.stream.replay_pass(graph, &mut recorder),
                None => compute(&producer.stream),
            }?;
            let loans =
                cache.drain(3..).map(|part| Ok(producer.link.lend(&export, part)?)).collect::<Result<Vec<_>>>()?;

            let progress: ContextProgress = consumer.link.receive()?;
            progress.wait(3)?;
            consumer.expect_loan(3)?;
            assert!(!progress.query(4)? && is_timeout(progress.wait_on_timeout(4, &consumer.stream, MOMENT)));
            assert!(graph.iter().all(|(graph, ())| matches!(producer.stream.replay(graph), Err(Error::OnLoan))));
            drop(stall);
            block_on(async {
                progress.wait_async(4).await?;
                assert_holds(&consumer.stream, &consumer.link.receive_async::<SharedSlice<u32>>().await?, 4)?;
                loans[0].wait_async().await.and(loans[1].wait_async().await)
            })?;
            graph.iter().try_for_each(|(graph, ())| producer.stream.replay(graph))?;
        }
        Ok(())
    });
}

#[test]
fn a_pass_that_is_sent_midway_has_its_earlier_layers_and_can_be_abandoned() {
    on_device(|device| {
        let ([producer, consumer], (mut recorder, _)) = (ends(&device)?, ContextProgress::pair(&device, 3));
        recorder.record(0, &producer.stream)?;
        producer.link.send_progress(&mut recorder)?;
        let progress: ContextProgress = consumer.link.receive()?;
        // The pass outlives both links.
        drop((producer.link, consumer.link));
        producer.stream.sleep(MOMENT).and_then(|()| recorder.record(1, &producer.stream))?;
        drop(recorder);
        progress.wait(1).and(progress.wait(0))?;
        assert!(matches!(progress.wait(2), Err(Error::Abandoned)));
        Ok(())
    });
}

#[test]
fn dropping_a_link_gives_back_what_was_not_received_and_keeps_what_was() {
    on_device(|device| {
        let [producer, consumer] = ends(&device)?;
        let (first, second) = (producer.lend(1)?, producer.lend(2)?);
        let lent: SharedSlice<u32> = consumer.link.receive()?;
        drop(consumer.link);
        second.wait()?;
        producer.expect_gone()?;
        let refused = producer.link.lend(&producer.stream, second.reclaim()?).unwrap_err();
        assert!(matches!(refused.error(), Error::PeerGone { .. }) && is_timeout(first.wait_timeout(MOMENT)));

        drop((first, refused, producer));
        device.synchronize()?;
        assert_eq!((device.memory_stats().live_bytes, consumer.stream.download(&lent)?), (0, vec![1; LEN]));
        drop(lent);
        for device in [&device, consumer.stream.device()] {
            eventually(|| matches!(device.pinned_pool().stats(), stats if stats.held_bytes == stats.kept_bytes));
        }
        Ok(())
    });
}

#[test]
fn a_thousand_parts_are_lent_with_one_mapping() {
    on_device(|device| {
        let [producer, consumer] = ends(&device)?;
        let mut cache = shareable(&producer.stream, 1000 * LEN)?;
        producer.stream.write_sequence(&mut cache, 0, 1)?;
        let loans = producer.lend_parts(cache, LEN)?;
        let lent = loans.iter().map(|_| consumer.link.receive()).collect::<Result<Vec<SharedSlice<u32>>>>()?;
        assert_eq!(lent[0].address().byte_add(999 * 4 * LEN), lent[999].address());
        assert_eq!(consumer.stream.download(&lent[999])?[1], 999_001);
        drop(lent);
        loans.iter().try_for_each(|loan| loan.wait())
    });
}

#[test]
fn what_cannot_be_sent_is_refused_with_the_cause_and_given_back() {
    on_device(|device| {
        let [End { link, stream }, _far] = ends(&device)?;
        let (mut part, mut captured) = (filled(&stream, 0)?, filled(&stream, 0)?);
        let (_rest, _graph) = (part.split_off(1)?, stream.capture(|stream| stream.fill(&mut captured, 0))?);
        for (buffer, cause) in
            [(stream.alloc(1)?, "Source::Shareable"), (part, "a part cannot"), (captured, "a graph uses it")]
        {
            let (address, refused) = (buffer.address(), link.hand_over(&stream, buffer).unwrap_err());
            assert!(refused.to_string().contains(cause), "{refused}");
            assert_eq!(refused.into_inner().address(), address);
        }
        Ok(())
    });
}

#[test]
fn a_buffer_of_another_type_or_that_does_not_fit_is_an_error_and_is_not_lost() {
    on_simulation(SimulationOptions::new().strict(true), |simulation| {
        let (device, other) = (&simulation.devices()[0], Device::simulated()?);
        let [receiver, sender] = ends_on(device, &other)?;
        sender.hand_over(5)?;
        assert_bad_message(receiver.link.receive::<Buffer<u16>>().unwrap_err(), "have 4 bytes");
        device.set_memory_limit(Some(MIB))?;
        assert!(matches!(receiver.link.receive::<Buffer<u32>>(), Err(Error::OutOfMemory { .. })));
        device.set_memory_limit(Some(GRANULE))?;
        receiver.expect_buffer(5)
    });
}

#[test]
fn a_buffer_on_another_device_is_an_error() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let [sender, receiver] = ends_on(&simulation.devices()[0], &simulation.devices()[1])?;
        let _loan = sender.lend(5)?;
        assert_bad_message(receiver.link.receive::<SharedSlice<u32>>().unwrap_err(), "another device");
        Ok(())
    });
}

#[test]
fn a_message_that_is_cut_short_or_of_another_version_or_program_is_named() {
    on_device(|device| {
        let (mut tap, socket) = UnixStream::pair().unwrap();
        let (_link, mut hello) = (Link::new(&device, socket)?, [0; 64]);
        tap.read_exact(&mut hello).unwrap();
        assert_eq!(hello[..7], *b"TGLK\x04\0\0", "the format has changed, so its version must");
        let unknown = [&hello[..6], &[99], &hello[7..]].concat();
        for (bytes, is_closed, cause) in [
            (&hello[..40], true, "cut short, at 40 of 64"),
            (&hello[..3], false, "cut short, at 3 of 64"),
            (b"TGLK\x01\0", false, "version 1, and this process reads version 4"),
            (b"GET / HTTP/1.1", false, "not from a tidegate link"),
            (&hello, false, "descriptor is missing"),
            (&unknown, false, "kind 99"),
        ] {
            let (mut far, near) = UnixStream::pair().unwrap();
            let link = Link::new(&device, near)?;
            far.write_all(bytes).unwrap();
            let _open = (!is_closed).then_some(far);
            assert_bad_message(link.receive::<Buffer<u8>>().unwrap_err(), cause);
        }
        Ok(())
    });
}

/// The first version, too, reads these six bytes before any others, and names both versions if they differ.
#[test]
fn a_process_of_another_version_is_told_this_one_by_a_link_and_by_a_page_server() {
    on_device(|device| {
        let (first_version, (far, near)) = ([&b"TGLK\x01\0"[..], &[0; 58]].concat(), UnixStream::pair().unwrap());
        (&far).write_all(&first_version).unwrap();
        let _link = Link::new(&device, near)?;

        let handle =
            PageServer::start(&device)?.handle(Extent { start: DeviceAddress::new(1 << 40), bytes: 1 }).encode();
        let name = format!("tidegate-pages-{:016x}", u64::from_le_bytes(handle[8..16].try_into().unwrap()));
        let receiver = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        (&receiver).write_all(&first_version).unwrap();
        for mut socket in [far, receiver] {
            let mut answer = [0; 64];
            socket.read_exact(&mut answer).unwrap();
            assert_eq!(answer[..6], *b"TGLK\x04\0");
        }
        Ok(())
    });
}

#[test]
fn a_fault_of_the_producers_device_ends_the_consumers_waits() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let [producer, consumer] = ends(device)?;
        let mut recorder = producer.send_pass(2)?;
        producer.stream.sleep(LONG).and_then(|()| recorder.record(0, &producer.stream))?;
        let (_loan, progress) = (producer.lend(1)?, consumer.link.receive::<ContextProgress>()?);
        simulation.raise_fault(device)?;
        let outcomes = [progress.wait(0), progress.wait(1), consumer.link.receive::<SharedSlice<u32>>().map(drop)];
        assert!(outcomes.iter().cloned().all(is_gone), "{outcomes:?}");
        Ok(())
    });
}

#[test]
fn a_graph_cannot_write_what_is_borrowed_even_when_the_lender_has_dropped_the_loan_and_the_link() {
    on_device(|device| {
        let [End { link, stream }, consumer] = ends(&device)?;
        let mut buffer = filled(&stream, 1)?;
        let (graph, ()) = stream.capture(|stream| stream.fill(&mut buffer, 2))?;
        drop((link.lend(&stream, buffer)?, link));
        let lent: SharedSlice<u32> = consumer.link.receive()?;
        device.synchronize()?;
        consumer.expect_gone()?;
        std::thread::sleep(MOMENT);
        assert!(matches!(stream.replay(&graph), Err(Error::OnLoan)));
        drop(lent);
        eventually(|| stream.replay(&graph).is_ok());
        Ok(())
    });
}
