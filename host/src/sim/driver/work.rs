//! The simulated device's modules, launches and copies.

use tidegate_device::__private::{MAX_SHARED_BYTES, blocks_per_multiprocessor};

use super::device::Simulated;
use crate::driver::{DriverCall, Function, Launch, Location, Origin, RawModule, Work, WorkCalls};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::sim::executor::Request;
use crate::sim::graph::{Graphs, Node};
use crate::sim::machine::Object;

const MAX_BLOCK_THREADS: u32 = 1024;

impl Simulated {
    /// Queues work, or if its stream is under capture, makes it a node.
    fn submit(&self, kind: DriverCall, origin: Origin, request: Request) -> Result<()> {
        let mut call = self.enter(kind)?;
        let id = call.stream(origin.raw)?;
        let Graphs { captures, built, .. } = &mut call.graphs;
        if let Some(capture) = captures.get_mut(&id) {
            let node = built.get_mut(&capture.graph).and_then(|it| it.add(&capture.last, Node::Work(origin, request)));
            capture.last = node.into_iter().collect();
            return Ok(());
        }
        call.queue_work(id, origin, request).map(|()| call.executor.run_early())
    }
}

impl WorkCalls for Simulated {
    /// Nothing is compiled. PTX is kept only for what it says of its kernels.
    fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        let ptx = str::from_utf8(image).ok().filter(|text| text.contains(".entry")).map(tidegate_ptx::Module::parse);
        let mut call = self.enter(DriverCall::Load)?;
        let module = RawModule(call.charge(Object::Module)?);
        call.modules.insert(module, ptx);
        Ok(module)
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        self.call(DriverCall::Other, |call| call.modules.remove(&module).map(|_| call.refund(Object::Module)))
    }

    unsafe fn load_function(&self, module: RawModule, name: &str, _: Option<usize>) -> Result<Option<Function>> {
        let call = self.enter(DriverCall::Load)?;
        let ptx = call.modules.get(&module).ok_or_else(|| call.invalid())?;
        let entry = ptx.as_ref().map(|ptx| ptx.entries().find(|entry| entry.name() == name));
        if matches!(entry, Some(None)) {
            return Ok(None);
        }
        let entry = entry.flatten().filter(|_| self.machine.options.strict);
        Ok(Some(Function {
            raw: Default::default(),
            name: name.into(),
            parameter_sizes: entry.and_then(|entry| entry.parameter_sizes()),
            max_block_threads: entry.and_then(|entry| entry.max_block_threads()).unwrap_or(MAX_BLOCK_THREADS),
            max_shared_memory: MAX_SHARED_BYTES.saturating_sub(entry.map_or(0, |entry| entry.bytes_in(".shared"))),
            can_overlap: true,
            has_clusters: true,
        }))
    }

    unsafe fn blocks_per_multiprocessor(&self, function: &Function, threads: u32, shared_memory: usize) -> Result<u32> {
        // Only PTX tells of static shared memory before the kernel runs.
        let shared_bytes = MAX_SHARED_BYTES - function.max_shared_memory + shared_memory;
        self.enter(DriverCall::Other).map(|_| blocks_per_multiprocessor(threads as usize, shared_bytes) as u32)
    }

    unsafe fn launch(&self, origin: Origin, launch: &Launch<'_>) -> Result<()> {
        self.submit(DriverCall::Launch, origin, Request::of(Work::Launch(launch))?)
    }

    unsafe fn copy(&self, origin: Origin, from: Location, to: Location, bytes: usize) -> Result<()> {
        self.submit(DriverCall::Copy, origin, Request::Copy { from, to, bytes })
    }

    unsafe fn write_words(&self, origin: Origin, words: &[(DeviceAddress, u32)]) -> Result<()> {
        self.submit(DriverCall::Copy, origin, Request::Words(words.into()))
    }
}
