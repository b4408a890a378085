//! Passes a recorder's layers on to the other process.

use std::fmt;
use std::sync::Arc;

use super::counter::LAST_PART;
use super::outbox::Outbox;
use crate::error::Result;
use crate::link::transport::message::{LogMessage, Serial};
use crate::sync::{Listener, ProgressRecorder, Threshold};
use crate::timeline::{Mark, Queue};

pub fn send(outbox: &Arc<Outbox>, recorder: &mut ProgressRecorder) -> Result<()> {
    let ((device, layers), pass) = (recorder.shape(), outbox.next_serial());
    outbox.device.context().check_same(device.id())?;
    outbox.send(LogMessage::Pass { pass, layers })?;
    recorder.add_listener(Box::new(PassSender { outbox: outbox.clone(), pass, layers_left: layers }));
    Ok(())
}

struct PassSender {
    outbox: Arc<Outbox>,
    pass: Serial,
    layers_left: usize,
}

impl PassSender {
    fn promise(&self, mark: &Arc<Mark>, queue: Option<&Queue>) -> Result<Threshold> {
        // A layer that lies too far into its graph to be counted is promised with the whole of its tick.
        let is_too_late = mark.is_partial() && mark.rank().1 >= LAST_PART;
        match if is_too_late { mark.point().mark()? } else { Some(mark.clone()) } {
            Some(mark) => self.outbox.promise((mark.point(), mark.rank()), queue, || Ok(mark)),
            None => Ok(Threshold::REACHED),
        }
    }
}

impl Listener for PassSender {
    fn note_layer(&mut self, mark: &Arc<Mark>, queue: Option<&Queue>) {
        if self.outbox.failure().is_none() {
            match self.promise(mark, queue) {
                Ok(ready) => self.outbox.notify(LogMessage::Layer(self.pass, ready)),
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
            self.outbox.notify(LogMessage::EndOfPass(self.pass));
        }
    }
}

impl fmt::Debug for PassSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PassSender").field(&self.pass).finish()
    }
}
