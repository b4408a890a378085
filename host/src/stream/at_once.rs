//! Work that must run now, although a capture may be open.

use std::ops::Deref;

use super::{Stream, capturing, grouping};
use crate::error::Result;
use crate::timeline::ForeignCapture;

/// A stream whose work runs at once; see [`capturing::suspend`].
#[must_use]
pub struct AtOnce<'a> {
    stream: &'a Stream,
    /// What takes the work while another library is capturing `stream`.
    beside: Option<(Stream, ForeignCapture)>,
    _suspended: (capturing::Switch, grouping::Scope),
}

impl Stream {
    pub(crate) fn at_once(&self) -> Result<AtOnce<'_>> {
        let (context, _suspended) = (self.device().enter()?, capturing::suspend());
        let capture = self.queue().is_driver_captured()?.then(|| context.note_foreign_capture());
        let beside = capture.map(|capture| self.device().stream().map(|stream| (stream, capture))).transpose()?;
        Ok(AtOnce { stream: self, beside, _suspended })
    }
}

impl AtOnce<'_> {
    /// Returns what the work `made`, once the first stream can use it.
    pub fn finish<T>(&self, made: T) -> Result<T> {
        self.beside.iter().try_for_each(|(stream, _)| stream.synchronize()).map(|()| made)
    }
}

impl Deref for AtOnce<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        self.beside.as_ref().map_or(self.stream, |(stream, _)| stream)
    }
}
