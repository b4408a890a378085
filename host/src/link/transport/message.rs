//! The messages between two processes, and their bytes.
//!
//! Each is a frame of 64 bytes: `TGLK`, the version as a little-endian 16-bit number, the message as postcard writes it, and
//! zeros. Every version starts with those six bytes, so any two can refuse each other by name.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::sync::Threshold;

const MAGIC: [u8; 4] = *b"TGLK";

/// It must rise with any change to the types here, their order included, or to the layout of the shared memory.
const VERSION: u16 = 4;

pub const FRAME_BYTES: usize = 64;
pub type Frame = [u8; FRAME_BYTES];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SocketMessage {
    /// A link's first. It has the descriptor of the sender's shared memory and, where the system has them, the sender's pidfd.
    Hello { device: u128, pid: u32 },
    /// It has the allocation's descriptor. One that is writable serves one hand-over, and any other serves every later loan.
    Allocation { serial: Serial, bytes: usize, is_writable: bool },
    /// The shared memory has news.
    Wake,
    /// Asks a page server for the pages at these addresses.
    WantPages { start: u64, bytes: usize },
    /// It has the next page's descriptor.
    Page { bytes: usize },
    /// The next page cannot be exported.
    NoPage,
}

impl SocketMessage {
    pub fn has_descriptor(self) -> bool {
        matches!(self, Self::Hello { .. } | Self::Allocation { .. } | Self::Page { .. })
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum LogMessage {
    Buffer(BufferMessage),
    Return {
        loan: Serial,
    },
    Pass {
        pass: Serial,
        layers: usize,
    },
    Layer(Serial, #[serde(with = "ThresholdFields")] Threshold),
    EndOfPass(Serial),
    /// No buffer or pass will follow, and none will be received.
    LinkDropped,
}

/// These keep their order among themselves, but other messages pass them while one waits for its descriptor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum BufferMessage {
    /// Some work on the next buffer. If the sender dies before that buffer is `ready`, it is whole all the same once each of
    /// these has been reached.
    Needs(#[serde(with = "ThresholdFields")] Threshold),
    Sent(SentBuffer),
    /// There will be no more loans from this allocation.
    Freed(Serial),
}

/// Some elements of an allocation that has been sent, and when they may be used.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SentBuffer {
    /// None if it is handed over.
    pub loan: Option<Serial>,
    pub allocation: Serial,
    pub offset: usize,
    pub bytes: usize,
    pub element_bytes: usize,
    #[serde(with = "ThresholdFields")]
    pub ready: Threshold,
}

/// Numbers an allocation, a loan or a pass, among all that its sender has put on one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Serial(pub u64);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Threshold")]
struct ThresholdFields {
    counter: usize,
    value: u64,
}

pub fn bad(reason: impl Into<String>) -> Error {
    Error::BadMessage { reason: reason.into() }
}

pub fn encode(message: impl Serialize) -> Frame {
    let mut frame = [0; FRAME_BYTES];
    postcard::to_slice(&(MAGIC, VERSION.to_le_bytes(), message), &mut frame).expect("sizes and serials are below 2^56");
    frame
}

/// `bytes` is as much of a frame as has come. The version is checked first, since another's frames may have another length.
pub fn decode<M: DeserializeOwned>(bytes: &[u8]) -> Result<M> {
    let header = postcard::take_from_bytes::<([u8; 4], [u8; 2])>(bytes);
    match header.map(|((magic, version), body)| (magic, u16::from_le_bytes(version), body)) {
        Ok((MAGIC, VERSION, body)) if bytes.len() == FRAME_BYTES => {
            postcard::from_bytes(body).map_err(|_| bad(format!("it is no valid message of kind {}", body[0])))
        }
        Ok((MAGIC, VERSION, _)) | Err(_) => {
            Err(bad(format!("it is cut short, at {} of {FRAME_BYTES} bytes", bytes.len())))
        }
        Ok((MAGIC, other, _)) => {
            Err(bad(format!("it is of version {other}, and this process reads version {VERSION}")))
        }
        Ok(_) => Err(bad("it is not from a tidegate link")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_message_fits_in_a_frame() {
        let (serial, bytes) = (Serial((1 << 56) - 1), (1 << 56) - 1);
        let ready = Threshold { counter: 1 << 14, value: u64::MAX };
        let sent =
            SentBuffer { loan: Some(serial), allocation: serial, offset: bytes, bytes, element_bytes: bytes, ready };
        let frame = encode(LogMessage::Buffer(BufferMessage::Sent(sent)));
        assert_eq!(encode(decode::<LogMessage>(&frame).unwrap()), frame);
    }
}
