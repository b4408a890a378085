//! Noticing a device's fault during a wait that would otherwise make no driver call.

use std::convert::Infallible;
use std::time::Duration;

use super::schedule::Line;
use super::task::stepping;
use super::thread::Reactor;
use crate::error::{Error, Result};
use crate::primitives::Instant;

/// How often such a wait checks that the device still works.
pub const HEALTH_PERIOD: Duration = Duration::from_millis(20);

impl Reactor {
    pub fn check_health(&self) -> Result<()> {
        self.0.driver.check_health()
    }

    /// Ends, with the error, only if the device faults.
    pub async fn fault(&self) -> Error {
        let (driver, mut checked_at) = (self.0.driver.clone(), Instant::now());
        let watch = stepping(move || {
            if checked_at.elapsed() >= HEALTH_PERIOD {
                driver.check_health()?;
                checked_at = Instant::now();
            }
            Ok(None::<Infallible>)
        });
        let Err(error) = async { self.run(Some((Line::Health, (0, 0))), watch)?.await }.await;
        error
    }
}
