//! Passes a recorder's layers on to the other process.

use std::fmt;
use std::sync::Arc;

use super::message::{Message, Serial};
use super::outbox::Outbox;
use crate::sync::Listener;
use crate::timeline::{Mark, Queue};

pub struct PassSender {
    pub outbox: Arc<Outbox>,
    pub pass: Serial,
    pub layers_left: usize,
}

impl Listener for PassSender {
    fn note_layer(&mut self, mark: &Arc<Mark>, queue: Option<&Queue>) {
        if self.outbox.failure().is_none() {
            match self.outbox.promise_mark(mark, queue) {
                Ok(ready) => self.outbox.post(Message::Layer { pass: self.pass, ready }),
                Err(error) => self.outbox.fail(error),
            }
            self.layers_left -= 1;
        }
    }
}

impl Drop for PassSender {
    fn drop(&mut self) {
        // A pass is often cut short by a fault, and the peer is then to hear of that, and not that it was abandoned.
        if self.layers_left > 0 {
            self.outbox.check_health();
        }
        if self.outbox.failure().is_none() {
            self.outbox.post(Message::EndOfPass(self.pass));
        }
    }
}

impl fmt::Debug for PassSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PassSender").field(&self.pass).finish()
    }
}
