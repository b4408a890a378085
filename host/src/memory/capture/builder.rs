//! A graph that is being captured.

use std::any::Any;
use std::panic::Location as Caller;

use super::graph::{CapturedGraph, Handles, Node};
use super::order::{Ancestry, Order, Visibility};
use super::temporaries::{GraphPool, Temporaries};
use crate::allocator::ALIGNMENT;
use crate::driver::{
    Access, Driver, EventKind, Extent, Location, Origin, Place, Priority, RawGraph, RawNode, RawStream, Work,
};
use crate::error::{Error, Result};
use crate::memory::access::{Operand, Operands};
use crate::memory::replays::{Replays, Tie};
use crate::memory::span::Span;
use crate::memory::temporary::Stage;
use crate::queue::Queue;
use crate::stream::Stream;
use crate::wait::Deadline;

pub struct Capture {
    stream: Stream,
    graph: CapturedGraph,
    order: Order,
    /// The driver's last nodes for each of ours. Only another library's work has more or fewer than one.
    ends: Vec<Vec<RawNode>>,
    temporaries: Temporaries,
    /// The stream that other libraries are given.
    lent: Option<Queue>,
    /// Where each open `borrow_raw` scope began. While there is any, the driver is capturing the lent stream.
    scopes: Vec<&'static Caller<'static>>,
    /// Why it can never be finished.
    spoiled: Option<Error>,
}

impl Capture {
    pub fn begin(stream: &Stream, pool: &GraphPool) -> Result<Self> {
        let context = stream.device().context().clone();
        let raw = context.with_room(|| context.driver().create_graph())?;
        let (replays, mut handles) = (Replays::new(context.process()), Handles::default());
        handles.graph = Some(raw);
        let temporaries = Temporaries::new(stream, &replays, pool);
        let graph = CapturedGraph { context, replays, nodes: Vec::new(), layers: 0..0, records: Vec::new(), handles };
        let (order, ends, lent, scopes, spoiled) = Default::default();
        Ok(Self { stream: stream.clone(), graph, order, ends, temporaries, lent, scopes, spoiled })
    }

    /// Fails unless `stream` can add to it.
    pub fn check(&self, stream: &Stream) -> Result<()> {
        self.graph.context.process().check()?;
        self.graph.context.check_same(stream.device().id())?;
        self.raw().map(drop)
    }

    fn raw(&self) -> Result<RawGraph> {
        self.spoiled.clone().map_or_else(|| Ok(self.graph.handles.graph.expect("only spoiling takes it")), Err)
    }

    fn stage(&self) -> Stage {
        Stage(self.graph.layers.len())
    }

    pub fn keep(&mut self, needed: impl Any + Send + Sync) {
        self.graph.handles.needed.push(Box::new(needed));
    }

    pub fn allocate(&mut self, stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Span> {
        let temporary = self.temporaries.allocate(stream, bytes, deadline)?;
        let span = Span::temporary(temporary.clone(), bytes, Place::on(stream.device().id()), stream.queue().start());
        // Each replay allocates it afresh, which is as good as a write.
        let mut tie = Tie::new(&self.graph.replays, Some(Access::Write), self.stage());
        tie.own = Some(temporary);
        span.tracker.tie(tie);
        Ok(span)
    }

    /// Finds the place of each temporary among `operands` that no node has used yet.
    pub fn place<S>(&mut self, operands: &impl Operands<S>, visibility: Visibility) -> Result<()> {
        let mut ancestry = None;
        operands.try_each(|Operand { region, access }| {
            let Some(temporary) = region.temporary else { return Ok(()) };
            let Some(bytes) = self.temporaries.fresh_bytes(temporary)? else { return Ok(()) };
            // A node that writes only a part says nothing of those that will write the rest.
            let decides = visibility == Visibility::Opaque || bytes - region.extent.bytes < ALIGNMENT;
            let (order, none) = (&self.order, Ancestry::default());
            let ancestry = ancestry.get_or_insert_with(|| order.ancestry(&accesses(operands), visibility));
            let busy = |run| order.busy(run, if decides { ancestry } else { &none }).collect();
            let may_move = access == Access::Write && !temporary.is_disclosed();
            let stretch = may_move.then(|| self.temporaries.best_fit(bytes, busy)).flatten();
            self.temporaries.place(temporary, stretch, self.stage());
            Ok(())
        })
    }

    /// # Safety
    /// `work` must touch only `operands`, as they say, and they must have been placed.
    pub unsafe fn add_work<S>(
        &mut self,
        operands: &impl Operands<S>,
        visibility: Visibility,
        origin: Origin,
        work: Work<'_>,
    ) -> Result<()> {
        let name = match work {
            Work::Launch(launch) => launch.function.name.clone(),
            Work::Copy { .. } => "copy".into(),
        };
        // SAFETY: the caller vouches for the work, and the ties keep its memory.
        let add = |driver: &dyn Driver, graph, after: &[_]| unsafe { driver.add_work(graph, after, origin, work) };
        self.add(name, origin.caller, &accesses(operands), visibility, add).map(|_| self.tie(operands))
    }

    pub fn add_layer(&mut self, layer: usize, caller: &'static Caller<'static>) -> Result<()> {
        let layers = if self.graph.layers.is_empty() { layer..layer } else { self.graph.layers.clone() };
        if layer != layers.end {
            return Err(Error::LayerOutOfOrder { layer, expected: layers.end });
        }
        let event = self.graph.context.events().take(EventKind::Plain)?;
        // SAFETY: the graph keeps the event.
        let add = |driver: &dyn Driver, graph, after: &[_]| unsafe { driver.add_record(graph, after, event.raw) };
        let node = self.add(format!("layer {layer}"), caller, &[], Visibility::Opaque, add)?;
        self.keep(event);
        self.graph.records.push(node);
        self.graph.layers = layers.start..layer + 1;
        Ok(())
    }

    /// Returns the stream that the scope is to lend.
    pub fn enter_scope(&mut self, caller: &'static Caller<'static>) -> Result<RawStream> {
        let lent = self.lent.take().map_or_else(|| Queue::create(&self.graph.context, Priority::Normal), Ok)?;
        let raw = self.lent.insert(lent).raw();
        if self.scopes.is_empty() {
            self.begin_raw(raw)?;
        }
        self.scopes.push(caller);
        Ok(raw)
    }

    pub fn leave_scope(&mut self, operands: &[Operand<'_>]) -> Result<()> {
        self.tie(operands);
        let outcome = if self.scopes.len() == 1 { self.end_raw() } else { Ok(()) };
        self.scopes.pop();
        outcome
    }

    pub fn finish(mut self, caller: &'static Caller<'static>) -> Result<CapturedGraph> {
        let (raw, context) = (self.raw()?, self.graph.context.clone());
        let survivors = self.temporaries.rehouse_survivors(&self.stream)?;
        for [from, to] in survivors.iter().filter_map(|survivor| survivor.journey()) {
            let at = |extent: Extent| Location { place: Place::on(context.info().id), address: extent.start };
            let work = Work::Copy { from: at(from), to: at(to), bytes: from.bytes };
            let origin = Origin { caller, ..self.stream.queue().origin() };
            // SAFETY: both ends lie in pieces that the graph keeps.
            let add = |driver: &dyn Driver, graph, after: &[_]| unsafe { driver.add_work(graph, after, origin, work) };
            self.add(
                "copy a result".into(),
                caller,
                &[(from, Access::Read), (to, Access::Write)],
                Visibility::Clear,
                add,
            )?;
        }
        // SAFETY: the graph is alive.
        self.graph.handles.executable = Some(context.with_room(|| unsafe { context.driver().instantiate(raw) })?);
        survivors.into_iter().for_each(|survivor| survivor.settle());
        self.temporaries.share();
        Ok(self.graph)
    }

    fn tie<S>(&self, operands: &(impl Operands<S> + ?Sized)) {
        operands.each(|Operand { region, access }| {
            let access = region.is_tracked().then_some(access);
            region.tracker.tie(Tie::new(&self.graph.replays, access, self.stage()));
        });
    }

    fn add(
        &mut self,
        name: String,
        caller: &'static Caller<'static>,
        accesses: &[(Extent, Access)],
        visibility: Visibility,
        add: impl Fn(&dyn Driver, RawGraph, &[RawNode]) -> Result<RawNode>,
    ) -> Result<RawNode> {
        // Our own work inside a scope cuts the other library's in two.
        let interrupted = self.lent.as_ref().filter(|_| !self.scopes.is_empty()).map(Queue::raw);
        interrupted.map_or(Ok(()), |_| self.end_raw())?;
        let (ancestry, context, raw) = (self.order.ancestry(accesses, visibility), &self.graph.context, self.raw()?);
        let added = context.with_room(|| add(&**context.driver(), raw, &self.ends_of(&ancestry, visibility)));
        if let Ok(node) = added {
            self.push(Node { name, caller, parents: ancestry.parents.clone() }, vec![node]);
            self.order.add(ancestry, accesses, visibility);
        }
        if let Some(Err(error)) = interrupted.map(|lent| self.begin_raw(lent)) {
            // The scope's work would now run at once, and be missing from the graph.
            return Err(self.spoiled.insert(error).clone());
        }
        added
    }

    fn push(&mut self, node: Node, ends: Vec<RawNode>) {
        self.graph.nodes.push(node);
        self.ends.push(ends);
    }

    fn ends_of(&self, ancestry: &Ancestry, visibility: Visibility) -> Vec<RawNode> {
        self.order.folded(ancestry, visibility).iter().flat_map(|parent| &self.ends[parent.0]).copied().collect()
    }

    fn begin_raw(&mut self, lent: RawStream) -> Result<()> {
        let (context, raw) = (&self.graph.context, self.raw()?);
        let after = self.ends_of(&self.order.ancestry(&[], Visibility::Opaque), Visibility::Opaque);
        context.events().gate.open(lent);
        // SAFETY: the graph, its nodes and the stream are alive.
        unsafe { context.driver().begin_capture(raw, &after, lent) }.inspect_err(|_| context.events().gate.close(lent))
    }

    fn end_raw(&mut self) -> Result<()> {
        self.raw()?;
        let (context, lent) = (&self.graph.context, self.lent.as_ref().expect("a scope is open").raw());
        // SAFETY: the stream is alive, and under capture.
        let ends = unsafe { context.driver().end_capture(lent) };
        context.events().gate.close(lent);
        let ends = ends.inspect_err(|error| (self.graph.handles.graph, self.spoiled) = (None, Some(error.clone())))?;
        let ancestry = self.order.ancestry(&[], Visibility::Opaque);
        let caller = self.scopes.last().expect("a scope is open");
        self.push(Node { name: "borrow_raw".into(), caller, parents: ancestry.parents.clone() }, ends);
        self.order.add(ancestry, &[], Visibility::Opaque);
        Ok(())
    }
}

/// The bytes that `operands` touch, wherever they are now.
fn accesses<S>(operands: &impl Operands<S>) -> Vec<(Extent, Access)> {
    let mut all = Vec::new();
    operands.each(|operand| all.push((operand.region.up_to_date().extent, operand.access)));
    all.retain(|(extent, _)| extent.bytes > 0);
    all
}
