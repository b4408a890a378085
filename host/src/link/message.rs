//! The messages of a link, and their bytes.
//!
//! Each is 64 bytes: `TGLK`, the version and the kind as 16-bit numbers, and seven 64-bit numbers, all little-endian.

use bytemuck::{Pod, Zeroable};

use crate::driver::{Access, Extent};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::sync::Threshold;

const MAGIC: [u8; 4] = *b"TGLK";
const VERSION: u16 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    magic: [u8; 4],
    version: u16,
    kind: u16,
    fields: [u64; 7],
}

/// Numbers an allocation, a loan or a pass, among all that its sender has put on one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Serial(pub u64);

/// Some elements of an allocation that has been sent, and when they may be used.
#[derive(Clone, Copy, Debug)]
pub struct Elements {
    pub allocation: Serial,
    pub offset: usize,
    pub bytes: usize,
    pub element_bytes: usize,
    pub ready: Threshold,
}

#[derive(Clone, Copy, Debug)]
pub enum Message {
    // Over a link's socket.
    /// The first. It has the descriptor of the sender's segment and, where the system has them, a pidfd of the sender.
    Hello {
        device: u128,
        pid: u32,
    },
    /// It has the allocation's descriptor. One for reading serves every later loan, and one for writing one `HandOver`.
    Allocation {
        serial: Serial,
        bytes: usize,
        access: Access,
    },
    /// The log or the header has news.
    Wake,

    // In a link's log.
    /// The buffer that follows is whole once this has been reached, and each other that comes before it.
    Needs(Threshold),
    Lend(Serial, Elements),
    Return(Serial),
    HandOver(Elements),
    /// There will be no more loans from this allocation.
    Freed(Serial),
    Pass {
        pass: Serial,
        layers: usize,
    },
    Layer {
        pass: Serial,
        ready: Threshold,
    },
    EndOfPass(Serial),
    /// No buffer or pass will follow, and none will be received.
    Farewell,

    // Over a page server's socket.
    WantPages(Extent),
    /// It has the next page's descriptor.
    Page,
    /// The next page cannot be exported.
    NoPage,
}

pub fn bad(reason: impl Into<String>) -> Error {
    Error::BadMessage { reason: reason.into() }
}

impl Message {
    pub fn has_descriptor(self) -> bool {
        matches!(self, Self::Hello { .. } | Self::Allocation { .. } | Self::Page)
    }

    pub fn encode(self) -> Frame {
        let elements = |Elements { allocation, offset, bytes, element_bytes, ready }, loan| {
            [allocation.0, offset as u64, bytes as u64, element_bytes as u64, ready.counter as u64, ready.value, loan]
        };
        match self {
            Self::Hello { device, pid } => Frame::new(0, &[device as u64, (device >> 64) as u64, pid.into()]),
            Self::Allocation { serial, bytes, access } => {
                Frame::new(1, &[serial.0, bytes as u64, (access == Access::Write).into()])
            }
            Self::Wake => Frame::new(2, &[]),
            Self::Needs(needed) => Frame::new(3, &[needed.counter as u64, needed.value]),
            Self::Lend(loan, lent) => Frame::new(4, &elements(lent, loan.0)),
            Self::Return(loan) => Frame::new(5, &[loan.0]),
            Self::HandOver(moved) => Frame::new(6, &elements(moved, 0)),
            Self::Freed(allocation) => Frame::new(7, &[allocation.0]),
            Self::Pass { pass, layers } => Frame::new(8, &[pass.0, layers as u64]),
            Self::Layer { pass, ready } => Frame::new(9, &[pass.0, ready.counter as u64, ready.value]),
            Self::EndOfPass(pass) => Frame::new(10, &[pass.0]),
            Self::Farewell => Frame::new(11, &[]),
            Self::WantPages(pages) => Frame::new(12, &[pages.start.get(), pages.bytes as u64]),
            Self::Page => Frame::new(13, &[]),
            Self::NoPage => Frame::new(14, &[]),
        }
    }

    pub fn decode(frame: Frame) -> Result<Self> {
        frame.check_header()?;
        let [a, b, c, d, e, f, g] = frame.fields.map(u64::from_le);
        let threshold = |counter, value| Threshold { counter: counter as usize, value };
        let elements = Elements {
            allocation: Serial(a),
            offset: b as usize,
            bytes: c as usize,
            element_bytes: d as usize,
            ready: threshold(e, f),
        };
        Ok(match u16::from_le(frame.kind) {
            0 => Self::Hello { device: u128::from(a) | u128::from(b) << 64, pid: c as u32 },
            1 => {
                let access = if c == 0 { Access::Read } else { Access::Write };
                Self::Allocation { serial: Serial(a), bytes: b as usize, access }
            }
            2 => Self::Wake,
            3 => Self::Needs(threshold(a, b)),
            4 => Self::Lend(Serial(g), elements),
            5 => Self::Return(Serial(a)),
            6 => Self::HandOver(elements),
            7 => Self::Freed(Serial(a)),
            8 => Self::Pass { pass: Serial(a), layers: b as usize },
            9 => Self::Layer { pass: Serial(a), ready: threshold(b, c) },
            10 => Self::EndOfPass(Serial(a)),
            11 => Self::Farewell,
            12 => Self::WantPages(Extent { start: DeviceAddress::new(a), bytes: b as usize }),
            13 => Self::Page,
            14 => Self::NoPage,
            kind => return Err(bad(format!("there is no message of kind {kind}"))),
        })
    }
}

impl Frame {
    /// How many bytes `check_header` needs. Another version's message may be of another length.
    pub const HEADER_BYTES: usize = 6;

    fn new(kind: u16, fields: &[u64]) -> Self {
        let fields = std::array::from_fn(|index| fields.get(index).map_or(0, |field| field.to_le()));
        Self { magic: MAGIC, version: VERSION.to_le(), kind: kind.to_le(), fields }
    }

    pub fn check_header(&self) -> Result<()> {
        match (self.magic, u16::from_le(self.version)) {
            (MAGIC, VERSION) => Ok(()),
            (MAGIC, version) => {
                Err(bad(format!("it is of version {version}, and this process reads version {VERSION}")))
            }
            _ => Err(bad("it is not from a tidegate link")),
        }
    }
}
