//! What the tests of links share: one end of a link, and buffers whose content shows which they are.

use std::os::unix::net::UnixStream;

use tidegate::{
    AllocOptions, Buffer, ContextProgress, Device, Error, Link, Loan, ProgressRecorder, Readable, Result, SharedSlice,
    Source, Stream,
};

pub const LEN: usize = 1000;

pub fn shareable(stream: &Stream, len: usize) -> Result<Buffer<u32>> {
    stream.alloc_with(len, AllocOptions::new().source(Source::Shareable))
}

pub fn filled(stream: &Stream, value: u32) -> Result<Buffer<u32>> {
    let mut buffer = shareable(stream, LEN)?;
    stream.fill(&mut buffer, value).map(|()| buffer)
}

/// Requires that it is as `filled` leaves it.
#[track_caller]
pub fn assert_holds(stream: &Stream, memory: &impl Readable<u32>, value: u32) -> Result<()> {
    assert!(stream.download(memory)? == [value; LEN], "it does not hold {value}");
    Ok(())
}

pub struct End {
    pub link: Link,
    pub stream: Stream,
}

impl End {
    pub fn new(device: &Device, socket: UnixStream) -> Result<Self> {
        Ok(Self { link: Link::new(device, socket)?, stream: device.stream()? })
    }

    /// Hands over a new buffer that is `filled` with `value`.
    pub fn hand_over(&self, value: u32) -> Result<()> {
        Ok(self.link.hand_over(&self.stream, filled(&self.stream, value)?)?)
    }

    /// Lends a new buffer that is `filled` with `value`.
    pub fn lend(&self, value: u32) -> Result<Loan<u32>> {
        Ok(self.link.lend(&self.stream, filled(&self.stream, value)?)?)
    }

    /// Lends `buffer` in parts of `len`.
    pub fn lend_parts(&self, buffer: Buffer<u32>, len: usize) -> Result<Vec<Loan<u32>>> {
        buffer.into_chunks(len)?.into_iter().map(|part| Ok(self.link.lend(&self.stream, part)?)).collect()
    }

    pub fn send_pass(&self, layers: usize) -> Result<ProgressRecorder> {
        let (mut recorder, _) = ContextProgress::pair(self.stream.device(), layers);
        self.link.send_progress(&mut recorder).map(|()| recorder)
    }

    /// Requires that the next buffer which was handed over holds `value`.
    #[track_caller]
    pub fn expect_buffer(&self, value: u32) -> Result<()> {
        assert_holds(&self.stream, &self.link.receive::<Buffer<u32>>()?, value)
    }

    /// Requires that the next loan holds `value`, and returns it to the lender.
    #[track_caller]
    pub fn expect_loan(&self, value: u32) -> Result<()> {
        assert_holds(&self.stream, &self.link.receive::<SharedSlice<u32>>()?, value)
    }

    /// Requires that `PeerGone` comes in place of the next buffer.
    #[track_caller]
    pub fn expect_gone(&self) -> Result<()> {
        assert!(is_gone(self.link.receive::<Buffer<u32>>()));
        Ok(())
    }
}

pub fn ends_on(near: &Device, far: &Device) -> Result<[End; 2]> {
    let sockets = UnixStream::pair().unwrap();
    Ok([End::new(near, sockets.0)?, End::new(far, sockets.1)?])
}

/// Two simulations share nothing, as two processes would. A card is the same for both.
pub fn other_device(device: &Device) -> Result<Device> {
    if device.id().is_simulated() { Device::simulated() } else { Ok(device.clone()) }
}

pub fn ends(device: &Device) -> Result<[End; 2]> {
    ends_on(device, &other_device(device)?)
}

pub fn is_timeout<T>(outcome: Result<T>) -> bool {
    matches!(outcome, Err(Error::Timeout { .. }))
}

pub fn is_gone<T>(outcome: Result<T>) -> bool {
    matches!(outcome, Err(Error::PeerGone { .. }))
}

#[track_caller]
pub fn assert_bad_message(error: Error, cause: &str) {
    assert!(matches!(error, Error::BadMessage { .. }) && error.to_string().contains(cause), "{error}");
}
