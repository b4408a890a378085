//! A graph that is being captured. Its nodes are recorded, and go to the driver when it ends.

use std::any::Any;
use std::panic::Location as Caller;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::captured::{CapturedGraph, Graph, ReplayCheck};
use super::edges::{Clock, Edges};
use super::lengths::{FollowingNode, Reach};
use super::library::Scopes;
use super::node::{Action, LibraryWork, Node, Relocate, Visibility};
use super::temporaries::{GraphPool, Placement, Temporaries};
use crate::allocator::GroupUses;
use crate::buffer::in_graphs::{GraphUse, LayerIndex, Usage};
use crate::buffer::temporary::{Placer, Temporary};
use crate::buffer::{Operand, Operands};
use crate::driver::{EventKind, Launch, Location, ProcessLocal, RawGraph, RawNode, RawStream, Work};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::stream::Stream;

pub struct Capture {
    stream: Stream,
    graph: ProcessLocal<Graph>,
    recorded: Vec<(Node, Action)>,
    temporaries: Arc<Mutex<Temporaries>>,
    scopes: Scopes,
    /// Its memory groups stay awake until it ends, since the driver looks at the memory that a node names.
    groups: GroupUses,
    /// Why it can never be finished.
    spoiled: Option<Error>,
}

impl Capture {
    pub fn begin(stream: &Stream, pool: &GraphPool) -> Result<Self> {
        let graph = ProcessLocal::new(Graph::empty(stream.device().context())?);
        let temporaries = Temporaries::new(stream, graph.id, pool);
        let (recorded, scopes, mut groups) = (Vec::new(), Scopes::default(), GroupUses::default());
        temporaries.group().map_or(Ok(()), |group| groups.add(&group))?;
        Ok(Self { stream: stream.clone(), graph, recorded, temporaries, scopes, groups, spoiled: None })
    }

    pub fn placer(&self) -> Arc<dyn Placer> {
        self.temporaries.clone()
    }

    /// Fails unless `stream` can add to it.
    pub fn check(&self, stream: &Stream) -> Result<()> {
        self.raw().and_then(|_| self.temporaries.lock().check_stream(stream))
    }

    /// Fails if any of `operands` is another capture's temporary, is asleep, or is not ours to give to a graph.
    pub fn check_operands<S>(&mut self, operands: &impl Operands<S>) -> Result<()> {
        operands.try_each(|operand| self.admit(operand))?;
        operands.try_each(|operand| operand.region.temporary.map_or(Ok(()), |it| self.temporaries.lock().check(it)))
    }

    fn admit(&mut self, Operand { region, access }: Operand<'_>) -> Result<()> {
        if region.is_tracked() {
            region.tracker.check_capturable(access)?;
        }
        region.tracker.group().map_or(Ok(()), |group| self.groups.add(&group))
    }

    fn raw(&self) -> Result<RawGraph> {
        self.spoiled.clone().map_or_else(|| Ok(self.graph.handles.graph.expect("only spoiling takes it")), Err)
    }

    pub fn keep(&mut self, needed: impl Any + Send + Sync) {
        self.graph.handles.needed.push(Box::new(needed));
    }

    /// What every replay is to check of the memory at `subject`. It is made `new` if there is no such check yet.
    pub fn replay_check<C: ReplayCheck>(&mut self, subject: DeviceAddress, new: impl FnOnce() -> C) -> &mut C {
        let check: &mut dyn Any = &mut **self.graph.checks.entry(subject).or_insert_with(|| Box::new(new()));
        check.downcast_mut().expect("a subject has one kind of check")
    }

    /// # Safety
    /// `action` must touch only `operands`, as they say, and they must have passed `check_operands`.
    pub unsafe fn add_work<S>(
        &mut self,
        name: &str,
        caller: &'static Caller<'static>,
        operands: &impl Operands<S>,
        early: Option<&[Operand<'_>]>,
        visibility: Visibility,
        action: Action,
    ) -> Result<()> {
        let follows_lengths = matches!(&action, Action::Launch(_, launch) if launch.follows_lengths());
        self.outside_scopes(|capture| {
            let (mut accesses, mut temporaries) = (Vec::new(), capture.temporaries.lock());
            // The edges must hold for any length.
            let mut note = |Operand { region, access }: Operand<'_>| {
                let greatest = region.followed().filter(|_| follows_lengths).map(|memory| memory.range());
                let extent = greatest.unwrap_or_else(|| temporaries.note_use(region));
                (extent.bytes > 0).then(|| accesses.push((extent, access))).is_some()
            };
            operands.each(|operand| _ = note(operand));
            // Nothing is known of who writes memory that is not tracked.
            let early = early.filter(|early| early.iter().all(|read| read.region.is_tracked()));
            let early_reads = early.map(|early| early.iter().copied().map(note).filter(|&is_noted| is_noted).count());
            drop(temporaries);
            capture.note_uses(operands, follows_lengths);
            capture.push(Node { name: name.into(), caller, accesses, early_reads, visibility }, action);
        })
    }

    pub fn add_layer(&mut self, layer: usize, caller: &'static Caller<'static>) -> Result<()> {
        let layers = if self.graph.layers.is_empty() { layer..layer } else { self.graph.layers.clone() };
        if layer != layers.end {
            return Err(Error::LayerOutOfOrder { layer, expected: layers.end });
        }
        let event = self.graph.context.events().take(EventKind::Plain)?;
        self.outside_scopes(|capture| {
            capture.push(opaque(format!("layer {layer}"), caller), Action::Record(event.raw))
        })?;
        self.keep(event);
        self.graph.layers = layers.start..layer + 1;
        Ok(())
    }

    /// Returns the stream that the scope is to lend.
    pub fn enter_scope(&mut self, caller: &'static Caller<'static>) -> Result<RawStream> {
        let lent = self.scopes.stream(&self.graph.context)?;
        if self.scopes.open.is_empty() {
            self.begin_library_work()?;
        }
        self.scopes.open.push(caller);
        Ok(lent)
    }

    /// Gives `region` a real address, for a scope to lend.
    pub fn lend(&mut self, operand: Operand<'_>) -> Result<()> {
        self.admit(operand)?;
        let Some(temporary) = operand.region.temporary else { return Ok(()) };
        let mut temporaries = self.temporaries.lock();
        temporaries.check(temporary).and_then(|()| temporaries.fix(temporary, false))
    }

    /// It ends a node even inside another scope, so that the temporaries which it had can be reused there.
    pub fn leave_scope(&mut self, operands: &[Operand<'_>]) -> Result<()> {
        self.note_uses(&operands, false);
        let ended = self.end_library_work();
        self.scopes.open.pop();
        ended.and_then(|()| self.resume_library_work())
    }

    pub fn finish(mut self, caller: &'static Caller<'static>) -> Result<CapturedGraph> {
        self.check(&self.stream)?;
        let (raw, context, temporaries) = (self.raw()?, self.graph.context.clone(), self.temporaries.clone());
        let (mut temporaries, recorded) = (temporaries.lock(), std::mem::take(&mut self.recorded));
        // Another thread may ask for an address at any moment.
        temporaries.failure.replace(Temporary::refusal()).map_or(Ok(()), Err)?;
        let (placement, nodes, actions) = Placement::of(&mut temporaries, recorded, caller)?;
        self.build(raw, &nodes, actions, &|address| placement.relocate(address))?;
        // SAFETY: the graph is alive.
        self.graph.handles.executable = Some(context.with_room(|| unsafe { context.driver().instantiate(raw) })?);
        self.graph.memory = placement.settle(self.graph.id);
        self.graph.nodes = nodes;
        self.graph.groups = self.groups.groups().cloned().collect();
        Ok(CapturedGraph(self.graph))
    }

    /// Gives the driver the nodes and their edges.
    fn build(&mut self, raw: RawGraph, nodes: &[Node], actions: Vec<Action>, relocate: Relocate<'_>) -> Result<()> {
        let (context, mut edges) = (self.graph.context.clone(), Edges::for_nodes(nodes));
        // The driver's last nodes for each of ours. Only another library's work has more or fewer than one.
        let (driver, mut ends) = (&**context.driver(), Vec::<Vec<RawNode>>::new());
        for (node, action) in nodes.iter().zip(actions) {
            let (ancestry, mut seen) = (edges.ancestry(node, &Clock::default()), FxHashSet::default());
            let after = ancestry.parents.iter().flat_map(|&parent| &ends[parent]).filter(|&&end| seen.insert(end));
            let after: Vec<_> = after.copied().collect();
            let overlaps = edges.add(node, ancestry);
            // SAFETY: whoever recorded the work vouched for it, and the graph keeps its memory.
            let add =
                |origin, work: Work<'_>| context.with_room(|| unsafe { driver.add_work(raw, &after, origin, work) });
            ends.push(match action {
                Action::Launch(origin, mut launch) => {
                    let mut added = Vec::new();
                    launch.relocate(relocate);
                    launch.pass(&mut |&launch| {
                        add(origin, Work::Launch(&Launch { overlaps, ..launch })).map(|node| added.push(node))
                    })?;
                    if launch.follows_lengths() {
                        self.graph.following.get_mut().push(FollowingNode { node: added[0], origin, overlaps, launch });
                    }
                    added
                }
                Action::Copy { origin, from, to, bytes } => {
                    let [from, to] = [from, to].map(|end| Location { address: relocate(end.address), ..end });
                    vec![add(origin, Work::Copy { from, to, bytes })?]
                }
                Action::Record(event) => {
                    // SAFETY: the graph keeps the event.
                    let record = context.with_room(|| unsafe { driver.add_record(raw, &after, event) })?;
                    vec![*self.graph.records.push_mut(record)]
                }
                Action::Library(LibraryWork { first, .. }) if first.is_empty() => after,
                Action::Library(LibraryWork { first, last }) => {
                    for (child, parents) in first {
                        for &parent in after.iter().filter(|parent| !parents.contains(parent)) {
                            // SAFETY: both nodes are of this graph, and the edge is new.
                            context.with_room(|| unsafe { driver.add_edge(raw, parent, child) })?;
                        }
                    }
                    last
                }
            });
        }
        Ok(())
    }

    fn note_uses<S>(&mut self, operands: &impl Operands<S>, follows_lengths: bool) {
        operands.each(|Operand { region, access }| {
            let usage = Usage::new(region.is_tracked().then_some(access), LayerIndex(self.graph.layers.len()));
            region.tracker.add_graph_use(GraphUse { graph: self.graph.id, usage, temporary: None });
            let Some(memory) = region.tracker.growable() else { return };
            let (start, context) = (memory.range().start, self.graph.context.clone());
            let reach = self.replay_check(start, || Reach { memory, fixed_bytes: 0, peer: None });
            if !(follows_lengths && region.follows_length) {
                reach.fixed_bytes = reach.fixed_bytes.max(region.extent.end().bytes_from(start));
            } else if region.place.device != context.info().id {
                reach.peer = Some(context);
            }
        });
    }

    fn push(&mut self, node: Node, action: Action) {
        let mut temporaries = self.temporaries.lock();
        temporaries.begin_node(node.visibility);
        temporaries.end_node();
        self.recorded.push((node, action));
    }

    /// Our own node inside a scope cuts the other library's work in two.
    fn outside_scopes(&mut self, add: impl FnOnce(&mut Self)) -> Result<()> {
        if !self.scopes.open.is_empty() {
            self.end_library_work()?;
        }
        add(self);
        self.resume_library_work()
    }

    fn begin_library_work(&mut self) -> Result<()> {
        let raw = self.raw()?;
        self.scopes.begin(&self.graph.context, raw)?;
        self.temporaries.lock().begin_node(Visibility::Opaque);
        Ok(())
    }

    /// After a failure, a scope's work would run at once, and be missing from the graph.
    fn resume_library_work(&mut self) -> Result<()> {
        let outcome = if self.scopes.open.is_empty() { Ok(()) } else { self.begin_library_work() };
        outcome.inspect_err(|error| self.spoiled = Some(error.clone()))
    }

    fn end_library_work(&mut self) -> Result<()> {
        let raw = self.raw()?;
        let ended = self.scopes.end(&self.graph.context).inspect_err(|_| self.graph.handles.graph = None);
        let work = ended.and_then(|()| self.scopes.new_work(&self.graph.context, raw));
        let work = work.inspect_err(|error| self.spoiled = Some(error.clone()))?;
        let caller = self.scopes.open.last().expect("a scope is open");
        self.recorded.push((opaque("borrow_raw".into(), caller), Action::Library(work)));
        self.temporaries.lock().end_node();
        Ok(())
    }
}

fn opaque(name: String, caller: &'static Caller<'static>) -> Node {
    Node { name, caller, accesses: Vec::new(), early_reads: None, visibility: Visibility::Opaque }
}
