//! Moves a mixture-of-experts model's experts about while it keeps serving.
//!
//! A worker stages each layer's new weights on a stream of its own and announces them with a
//! `CpuGpuEvent`. The main thread takes them in between two steps. The routing table is in
//! host-accessible memory, in two halves: kernels read one while the worker's CPU rewrites the other.
//!
//!     cargo run --release [--features cuda] --example expert_rebalance

use std::error::Error;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use tidegate::{
    Buffer, CpuGpuEvent, CpuGpuRecorder, Device, HostAccessibleAllocator, HostAccessibleBuffer, Stream, Verification,
};

const LAYERS: usize = 4;
const EXPERTS: usize = 64;
const WEIGHTS_IN_LAYER: usize = 1 << 18;
const REBALANCES: u32 = 5;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
type Table = HostAccessibleBuffer<u32>;

/// Under plan `plan`, expert `e` lives in slot `plan + e`, and a layer's weights all have this value.
fn weight(plan: u32, layer: usize) -> u32 {
    plan * 100 + layer as u32
}

fn write_plan(table: &mut Table, plan: u32) -> tidegate::Result<()> {
    // This waits for the steps that read this half, and not for those that read the other.
    table.write_at(0, &Vec::from_iter(plan..plan + EXPERTS as u32))
}

struct Model {
    stream: Stream,
    weights: Vec<Buffer<u32>>,
    /// The plan that each layer's weights follow.
    weight_plans: [u32; LAYERS],
    table: Table,
    table_plan: u32,
    checks: Vec<Verification>,
}

impl Model {
    /// Stands in for a forward pass: kernels that read the routing table and every layer's weights.
    fn step(&mut self) -> tidegate::Result<()> {
        self.checks.push(self.stream.verify_sequence(&self.table, self.table_plan, 1)?);
        for (layer, weights) in self.weights.iter().enumerate() {
            self.stream.sleep(Duration::from_micros(100))?;
            self.checks.push(self.stream.verify_fill(weights, weight(self.weight_plans[layer], layer))?);
        }
        self.stream.synchronize()
    }
}

struct Worker<'a> {
    staging: &'a Mutex<Buffer<u32>>,
    staged: CpuGpuRecorder,
    taken: CpuGpuEvent,
    idle_tables: Receiver<Table>,
    new_tables: Sender<Table>,
}

impl Worker<'_> {
    fn run(mut self, device: &Device) -> Result<()> {
        let stream = device.thread_stream()?;
        for plan in 1..=REBALANCES {
            for layer in 0..LAYERS {
                stream.upload_into(&vec![weight(plan, layer); WEIGHTS_IN_LAYER], &mut *self.staging.lock().unwrap())?;
                self.staged.record(&stream)?;
                self.taken.wait(&stream)?;
            }
            let mut table = self.idle_tables.recv()?;
            write_plan(&mut table, plan)?;
            self.new_tables.send(table)?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let device = Device::from_env()?;
    let (allocator, stream) = (HostAccessibleAllocator::new(&device)?, device.stream()?);
    println!("{device}, with the routing table in {}", allocator.backend());

    let mut table = allocator.alloc::<u32>(2 * EXPERTS)?;
    let ((retire, idle_tables), (new_tables, tables)) = (mpsc::channel(), mpsc::channel());
    retire.send(table.split_off(EXPERTS)?)?;
    write_plan(&mut table, 0)?;
    let weights = (0..LAYERS)
        .map(|layer| stream.upload(&vec![weight(0, layer); WEIGHTS_IN_LAYER]))
        .collect::<tidegate::Result<_>>()?;
    let staging = Mutex::new(stream.alloc::<u32>(WEIGHTS_IN_LAYER)?);
    let mut model = Model { stream, weights, weight_plans: [0; LAYERS], table, table_plan: 0, checks: Vec::new() };

    let ((staged, mut is_staged), (take, taken)) = (CpuGpuEvent::pair(&device), CpuGpuEvent::pair(&device));
    let worker = Worker { staging: &staging, staged, taken, idle_tables, new_tables };
    let (mut steps, mut layers_taken) = (0, 0);
    thread::scope(|scope| -> Result<()> {
        let worker = scope.spawn(|| worker.run(&device));
        // Moved in, so that an early return drops them and the worker stops waiting.
        let (retire, mut take) = (retire, take);
        while model.table_plan < REBALANCES {
            let worker_has_ended = worker.is_finished();
            model.step()?;
            steps += 1;
            if is_staged.is_recorded() {
                let layer = layers_taken % LAYERS;
                is_staged.wait(&model.stream)?;
                model.stream.copy(&*staging.lock().unwrap(), &mut model.weights[layer])?;
                take.record(&model.stream)?;
                model.weight_plans[layer] += 1;
                layers_taken += 1;
            }
            match tables.try_recv() {
                Ok(table) => {
                    // The worker has gone by the time that the last half is retired.
                    _ = retire.send(std::mem::replace(&mut model.table, table));
                    model.table_plan += 1;
                }
                Err(_) if worker_has_ended => break,
                Err(_) => {}
            }
        }
        worker.join().unwrap()
    })?;

    model.step()?;
    for check in &model.checks {
        assert_eq!(check.wait()?, None, "a step saw a half-written table or layer");
    }
    let checks = model.checks.len();
    println!("{REBALANCES} rebalances of {LAYERS} layers during {steps} steps; all {checks} checks passed");
    Ok(())
}
