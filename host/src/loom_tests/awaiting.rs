//! That a future is always woken, however its polls, its cancellation and the other threads fall.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use super::{finish, interleave, interleave_within, spawn, word};
use crate::Result;
use crate::primitives::take_deferred;
use crate::wait::{Deadline, Signal, Wait};

#[derive(Default)]
struct Woken(Signal<bool>);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.change(|is_woken| *is_woken = true);
    }
}

/// It polls only when it is woken, so a lost wake-up is a deadlock. A reactor that a poll starts gets a thread.
fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let (woken, mut future, mut reactors) = (Arc::<Woken>::default(), pin!(future), Vec::new());
    loop {
        let polled = future.as_mut().poll(&mut Context::from_waker(&Waker::from(woken.clone())));
        if let Poll::Ready(result) = polled {
            reactors.into_iter().for_each(finish);
            return result;
        }
        reactors.extend(take_deferred().map(|serve| spawn(|| Ok(serve()))));
        woken.0.wait(Deadline::Never, "a wake", || Ok(()), |is_woken| std::mem::take(is_woken).then_some(()))?;
    }
}

#[test]
fn a_change_wakes_the_future_that_waits_for_it() {
    interleave(|_| {
        let signal = Arc::<Signal<Option<u8>>>::default();
        let setter = signal.clone();
        let thread = spawn(move || Ok(setter.change(|value| *value = Some(7))));
        assert_eq!(block_on(signal.until(Wait::Awaited, "a value", None, Option::take))?, 7);
        finish(thread);
        Ok(())
    });
}

#[test]
fn a_task_that_comes_as_the_reactor_leaves_or_behind_a_cancelled_one_is_still_served() {
    interleave_within(2, |device| {
        let stream = device.stream()?;
        let _x = word(&stream, 1)?;
        let mut cancelled = Box::pin(stream.synchronize_async());
        assert!(cancelled.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let serve = take_deferred().expect("the first task starts a reactor");
        let reactor = spawn(|| Ok(serve()));
        drop(cancelled);
        let y = word(&stream, 2)?;
        assert_eq!(block_on(stream.download_async(&y))?, [2]);
        finish(reactor);
        Ok(())
    });
}
