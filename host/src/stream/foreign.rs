//! What a device remembers of other libraries' streams.

use std::collections::HashMap;
use std::sync::Arc;

use super::device::Device;
use crate::driver::{RawStream, StreamSerial};
use crate::primitives::Mutex;
use crate::timeline::Queue;

/// For each handle, the latest stream that had it. One that has been seen only under capture has no serial yet.
pub type ForeignQueues = HashMap<RawStream, (Option<StreamSerial>, Arc<Queue>)>;
pub(super) type Visitors = ForeignQueues;

impl Device {
    pub(crate) fn foreign_queues(&self) -> &Mutex<ForeignQueues> {
        &self.0.visitors
    }
}
