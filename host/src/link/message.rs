//! The messages of a link, and their bytes.
//!
//! Each is 64 bytes: `TGLK`, the version and the kind as 16-bit numbers, and seven 64-bit numbers, all little-endian.

use bytemuck::{Pod, Zeroable};

use crate::allocator::ShareableId;
use crate::driver::Extent;
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::sync::Threshold;

const MAGIC: [u8; 4] = *b"TGLK";
const VERSION: u16 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    magic: [u8; 4],
    version: u16,
    kind: u16,
    fields: [u64; 7],
}

/// Numbers a loan or a pass, among those of its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Serial(pub u64);

/// Some elements of an allocation that has been sent, and when they may be used.
#[derive(Clone, Copy, Debug)]
pub struct Elements {
    pub allocation: ShareableId,
    pub offset: usize,
    pub bytes: usize,
    pub element_bytes: usize,
    pub ready: Threshold,
}

#[derive(Clone, Copy, Debug)]
pub enum Message {
    /// The first. It has the descriptor of the sender's words.
    Hello {
        device: u128,
    },
    /// It has the allocation's descriptor.
    Allocation {
        id: ShareableId,
        bytes: usize,
    },
    Freed(ShareableId),
    Lend(Serial, Elements),
    Return(Serial),
    HandOver(Elements),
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
    /// Asks a page server for these pages. It answers with an allocation for each, or with a farewell.
    WantPages(Extent),
}

pub fn bad(reason: impl Into<String>) -> Error {
    Error::BadMessage { reason: reason.into() }
}

impl Message {
    pub fn has_descriptor(self) -> bool {
        matches!(self, Self::Hello { .. } | Self::Allocation { .. })
    }

    pub fn encode(self) -> Frame {
        let elements = |it: Elements, serial| {
            vec![
                it.allocation.0,
                it.offset as u64,
                it.bytes as u64,
                it.element_bytes as u64,
                it.ready.word as u64,
                it.ready.value,
                serial,
            ]
        };
        let (kind, fields) = match self {
            Self::Hello { device } => (0u16, vec![device as u64, (device >> 64) as u64]),
            Self::Allocation { id, bytes } => (1, vec![id.0, bytes as u64]),
            Self::Freed(id) => (2, vec![id.0]),
            Self::Lend(loan, lent) => (3, elements(lent, loan.0)),
            Self::Return(loan) => (4, vec![loan.0]),
            Self::HandOver(moved) => (5, elements(moved, 0)),
            Self::Pass { pass, layers } => (6, vec![pass.0, layers as u64]),
            Self::Layer { pass, ready } => (7, vec![pass.0, ready.word as u64, ready.value]),
            Self::EndOfPass(pass) => (8, vec![pass.0]),
            Self::Farewell => (9, Vec::new()),
            Self::WantPages(pages) => (10, vec![pages.start.get(), pages.bytes as u64]),
        };
        let fields = std::array::from_fn(|index| fields.get(index).map_or(0, |field| field.to_le()));
        Frame { magic: MAGIC, version: VERSION.to_le(), kind: kind.to_le(), fields }
    }

    pub fn decode(frame: Frame) -> Result<Self> {
        frame.check_header()?;
        let [a, b, c, d, e, f, g] = frame.fields.map(u64::from_le);
        let ready = Threshold { word: e as usize, value: f };
        let elements = Elements {
            allocation: ShareableId(a),
            offset: b as usize,
            bytes: c as usize,
            element_bytes: d as usize,
            ready,
        };
        Ok(match u16::from_le(frame.kind) {
            0 => Self::Hello { device: u128::from(a) | u128::from(b) << 64 },
            1 => Self::Allocation { id: ShareableId(a), bytes: b as usize },
            2 => Self::Freed(ShareableId(a)),
            3 => Self::Lend(Serial(g), elements),
            4 => Self::Return(Serial(a)),
            5 => Self::HandOver(elements),
            6 => Self::Pass { pass: Serial(a), layers: b as usize },
            7 => Self::Layer { pass: Serial(a), ready: Threshold { word: b as usize, value: c } },
            8 => Self::EndOfPass(Serial(a)),
            9 => Self::Farewell,
            10 => Self::WantPages(Extent { start: DeviceAddress::new(a), bytes: b as usize }),
            kind => return Err(bad(format!("there is no message of kind {kind}"))),
        })
    }
}

impl Frame {
    /// How many bytes `check_header` needs. Another version's message may be of another length.
    pub const HEADER_BYTES: usize = 6;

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
